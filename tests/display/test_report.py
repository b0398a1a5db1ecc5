"""The report's facts, and the page in a real browser that has no network."""

import html
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import MARKUP, evolved, overview_of, results_of, trial, trials_at

import manyfit
from manyfit.display.report import page_of
from manyfit.display.report.facts import facts_of
from manyfit.runs.journal import FitCall, Journal, Span, Unfinished
from manyfit.runs.overview import Overview

#: Opens each page in a frame, uses it as a reader would, and writes down what it then shows.
READER = """<!doctype html><pre id="seen"></pre><script>
const read = (page) => {
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const rows = () => all("#ranking tbody tr").map((r) => [...r.cells].map((c) => c.textContent));
  const seen = {
    sections: texts("h2"), rows: rows(), cells: texts(".cell"), text: page.body.innerText,
    curves: all("#curves .curve").length, devices: texts("#timeline .strong"),
    members: all(".member").length, tags: all("main *").map((element) => element.localName),
    background: page.defaultView.getComputedStyle(page.body).backgroundColor,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    broken: all("svg *").filter((e) => /NaN|undefined|Infinity/.test(e.outerHTML)).length,
    fetched: page.defaultView.performance.getEntriesByType("resource").length,
  };
  seen.tags = [...new Set(seen.tags)];
  all("#ranking tbody tr")[1]?.click();
  seen.marked = all("#curves .curve.mark").length;
  all("#ranking th button")[0]?.click();
  seen.reversed = rows();
  for (const filter of all("input")) {
    filter.value = "failed";
    filter.dispatchEvent(new Event("input"));
    seen.filtered = rows();
  }
  return seen;
};
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  const all = Object.fromEntries(frames.map((f) => [f.id, read(f.contentDocument)]));
  document.getElementById("seen").textContent = JSON.stringify(all);
};
</script>"""


def drawn(count):
    chance = random.Random(0)
    return [
        {
            "lr": 10 ** chance.uniform(-4, -1),
            "dropout": chance.uniform(0, 0.5),
            "units": chance.choice([32, 64, 128]),
            "act": chance.choice(["relu", "tanh"]),
            "layers": chance.choice([(64,), (128, 64)]),
        }
        for _ in range(count)
    ]


def live():
    spans = [
        Span("a", "gpu:0,gpu:1", 0, 10, 14, "completed"),
        Span("b", "gpu:0,gpu:1", 0, 12, 15, "cut"),
        Span("b", "gpu:1", 0, 101, 105),
    ]
    calls = [FitCall("host", 1, 10, 15, spans=spans[:2]), FitCall("host", 2, 100, 105, "running")]
    calls[1].spans = spans[2:]
    unfinished = {"b": Unfinished(spans[2], 5, {1: {"val_loss": 2.0}, 2: {"val_loss": 1.5}})}
    return Overview(results_of([trial("a", 1.0)]), Journal(calls, unfinished), unfinished)


def test_the_timeline_joins_calls_and_gives_a_bar_to_each_device_of_a_trial():
    facts = facts_of(live())
    first, second = facts["timeline"]["devices"]
    assert (facts["timeline"]["seconds"], facts["timeline"]["breaks"]) == (10, [5])
    assert (first["name"], first["lanes"], first["busy"], second["busy"]) == ("gpu:0", 2, 0.5, 0.9)
    bars = [(bar["lane"], bar["start"], bar["end"], bar["outcome"]) for bar in second["spans"]]
    assert bars == [(0, 0, 4, "completed"), (1, 2, 5, "cut"), (0, 6, 10, "running")]
    running = facts["trials"][second["spans"][2]["trial"]]
    assert (running["status"], running["curves"]["val_loss"]["y"]) == ("running", [2.0, 1.5])


def test_several_models_are_a_parameter_and_values_are_in_order(tmp_path):
    trials = [
        trial(f"{model},shape=({n})", 1.0, params={"shape": (n,)})
        for model in ("wide", "deep")
        for n in (128, 64)
    ]
    columns = facts_of(overview_of(trials, tmp_path))["parameters"]
    labels = {column["name"]: column["labels"] for column in columns}
    assert labels == {"model": ["deep", "wide"], "shape": ["(64)", "(128)"]}


def test_no_text_of_the_users_becomes_markup(tmp_path):
    page = page_of(overview_of(trials_at(manyfit.grid(text=MARKUP), troubled=0.5), tmp_path))
    assert page.count("</script>") == 2
    assert "<b>" not in page
    assert "<!--" not in page


def in_chromium(pages, folder, *, width=1200, dark=False):
    frames = []
    for name, overview in pages.items():
        (folder / f"{name}.html").write_text(page_of(overview), encoding="utf-8")
        frames.append(f'<iframe id="{name}" src="{name}.html" width="{width}"></iframe>')
    (folder / "reader.html").write_text(READER + "".join(frames))
    command = [
        *(sys.executable, "-m", "benchmarks.offline", "chromium", "--headless", "--disable-gpu"),
        *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
        "--no-sandbox",  # The wrapper's namespace makes any user root.
        "--allow-file-access-from-files",
        "--enable-logging=stderr",
        f"--blink-settings=preferredColorScheme={int(not dark)}",
        f"--user-data-dir={folder / 'profile'}",
        *("--dump-dom", (folder / "reader.html").as_uri()),
    ]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert not re.findall(r"CONSOLE.*source: file:.*", done.stderr)
    seen = json.loads(html.unescape(re.search(r'"seen">(.*?)</pre>', done.stdout, re.DOTALL)[1]))
    for name, page in seen.items():
        assert (page["broken"], page["overflow"], page["fetched"]) == (0, 0, 0), name
        assert not re.search(r"undefined|\bnull\b|\[object", page["text"]), name
    return seen


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def made(trials):
        return overview_of(trials, tmp_path_factory.mktemp("run"))

    folder = tmp_path_factory.mktemp("population")
    return {
        "grid": made(trials_at(manyfit.grid(k1=[16, 32, 64], k2=[3, 5]))),
        "three": made(trials_at(manyfit.grid(units=[32, 64, 128]))),
        "plain": made(trials_at([{}], epochs=1)),
        "huge": made(trials_at(drawn(10_000), epochs=3, troubled=0.2)),
        "markup": made(trials_at(manyfit.grid(text=MARKUP), folds=3, troubled=0.2)),
        "failed": made([trial("a", None, status="failed", error="KeyError: 1")]),
        "empty": Overview(results_of([]), Journal(), {}),
        "live": live(),
        "population": overview_of(evolved(folder), folder),
    }


@pytest.fixture(scope="module")
def seen(runs, tmp_path_factory):
    return in_chromium(runs, tmp_path_factory.mktemp("pages"))


@pytest.mark.browser
def test_a_grid_shows_its_ranking_curves_heat_map_and_timeline(runs, seen):
    page, results = seen["grid"], runs["grid"].results
    assert page["sections"] == ["Ranking", "Learning curves", "Parameters", "Timeline", "Failures"]
    assert [row[1:4] for row in page["rows"]] == [
        [str(t.params["k1"]), str(t.params["k2"]), f"{t.score:.4f}"]
        for t in sorted(results, key=lambda t: t.score)
    ]
    by_rows = sorted(results, key=lambda t: (t.params["k2"], t.params["k1"]))
    assert page["cells"] == [f"{t.score:.4f}" for t in by_rows]
    assert (page["curves"], page["marked"], page["devices"]) == (24, 4, ["gpu:0", "gpu:1"])
    assert page["reversed"] == page["rows"][::-1]


@pytest.mark.browser
def test_ten_thousand_trials_are_paged_binned_and_filtered(seen):
    page = seen["huge"]
    assert (len(page["rows"]), len(page["cells"])) == (12, 64)
    assert 4 * 200 < page["curves"] <= 4 * 300
    assert {row[-1].split(":")[0] for row in page["filtered"]} == {"failed"}
    assert "ValueError: <b>1</b> is no shape." in page["text"]


@pytest.mark.browser
def test_a_run_gets_the_sections_that_it_has_something_for(seen):
    assert len(seen["three"]["cells"]) == 3
    assert "Parameters" not in seen["plain"]["sections"]
    assert seen["failed"]["sections"] == ["Ranking", "Timeline", "Failures"]
    assert seen["empty"]["sections"] == ["Failures"]
    assert seen["live"]["rows"][1][-1] == "running"
    assert seen["population"]["members"] == 80
    assert "The winning schedule" in seen["population"]["text"]


@pytest.mark.browser
def test_parameters_stay_text_and_folds_are_ranked_by_their_mean(runs, seen):
    rows, points = seen["markup"]["rows"], runs["markup"].results.summary()
    assert {row[1] for row in rows} == {
        text if text.isprintable() else repr(text) for text in MARKUP
    }
    assert [row[2] for row in rows] == [f"{point.mean:.4f}" for point in points]
    assert "script" not in seen["markup"]["tags"]


@pytest.mark.browser
def test_the_page_follows_a_dark_and_narrow_screen(runs, seen, tmp_path):
    pages = {name: runs[name] for name in ("markup", "population")}
    dark = in_chromium(pages, tmp_path, width=390, dark=True)

    def brightness(page):
        return max(map(int, re.findall(r"\d+", page["background"])))

    assert brightness(dark["markup"]) < 50 < 200 < brightness(seen["markup"])
