"""The manual's examples, run as a reader would: a page's blocks in one script."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import manyfit

DOCS = Path(__file__).parents[2] / "docs"
#: Each page of the guide, with what must hold at the end of its program.
GUIDE = {
    "index": "results.best.metrics['val_accuracy'] > 0.8",
    "guide/cross-validation": "len(results) == 6 and final.best.params == best.params",
    "guide/tabular": "np.mean((submission[:, 0] - targets[400:]) ** 2) < targets.var() * 0.7",
    "guide/tuners": "model.evaluate(x, y)[1] > 0.8 and study.best_value > 0.8",
    "guide/transfer-learning": "tuned.best.score < heads.best.score and backbone.trainable",
    "guide/images": "len(results) == 2 and results.best.metrics['val_accuracy'] > 0.9",
    "guide/gpus": "final.best.device == ','.join(devices)",
    "guide/multiprocessing": "min(accuracies) > 0.2 and len(results) == 2",
}
NEED_HARDWARE = ["clusters", "several-gpus"]


def code_of(page):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def run(lines, folder):
    (folder / "script.py").write_text("\n".join([*lines, "print('the end')"]), encoding="utf-8")
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "failed" not in done.stdout + done.stderr
    assert done.stdout.endswith("the end\n")


PAGES = sorted(file.relative_to(DOCS).with_suffix("").as_posix() for file in DOCS.rglob("*.md"))
REFERENCE = [page for page in PAGES if code_of(page) and page not in [*GUIDE, *NEED_HARDWARE]]


@pytest.mark.example
@pytest.mark.parametrize("page", GUIDE)
def test_a_program_of_the_guide_runs_as_it_stands(page, tmp_path):
    run([code_of(page), f"assert {GUIDE[page]}"], tmp_path)


@pytest.mark.example
@pytest.mark.parametrize("page", REFERENCE)
def test_a_reference_page_runs_with_the_readers_model_and_data(page, tmp_path):
    shutil.copy(Path(__file__).with_name("given.py"), tmp_path)
    own = f"getattr(given, {page.replace('-', '_')!r}, dict)()"
    with_fewer_points = re.sub(r"(sample\(|n_trials=)\d+", r"\g<1>4", code_of(page))
    lines = ["import given", f"globals().update(given.every_page() | {own})", with_fewer_points]
    run(lines, tmp_path)


def test_every_page_of_the_guide_is_run():
    assert {page for page in PAGES if page.startswith("guide/")} <= GUIDE.keys()


@pytest.mark.parametrize("page", NEED_HARDWARE)
def test_a_page_for_other_hardware_passes_only_arguments_that_exist(page):
    calls = [
        (getattr(manyfit, node.func.attr), {keyword.arg for keyword in node.keywords})
        for node in ast.walk(ast.parse(code_of(page)))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("manyfit.")
    ]
    assert calls
    for function, keywords in calls:
        assert keywords <= inspect.signature(function).parameters.keys()
