"""A live table in a terminal, plain lines in a log."""

import io
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

import manyfit
from manyfit.devices import Placement, plan
from manyfit.devices.utilization import Utilization, measuring
from manyfit.display import watching
from manyfit.display.run_state import RunState
from manyfit.display.terminal import Terminal
from manyfit.display.time_breakdown import TimeBreakdown
from manyfit.display.view import view_of
from manyfit.runs import Trial
from manyfit.runs.progress import (
    EpochEnded,
    TimeSpent,
    TrialEnded,
    TrialPostponed,
    TrialRested,
    TrialsAdded,
    TrialStarted,
    WorkerStarted,
)
from manyfit.runs.text import headline

NAME = "style=[/bold]\x07"
ERASE = "\x1b[J"


class Tty(io.StringIO):
    def isatty(self):
        return True


def trial(name, score=0.25, status="completed", **more):
    known = {"params": {}, "seed": 0, "repeat": 0, "directory": Path()}
    return Trial(name=name, status=status, score=score, metrics={"loss": score}, **known, **more)


def use(stream, monkeypatch, columns=120, lines=40):
    for name, value in {"TERM": "xterm", "COLUMNS": columns, "LINES": lines}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "stdout", stream)
    return stream


def wait_for(text, stream):
    while text not in stream.getvalue():
        time.sleep(0.05)


def plain(text):
    return re.sub(r"\x1b\[\d*[A-Za-z]|\r", "", text)


def state_after(total, *timed_events, mode="min"):
    state = RunState(total, SimpleNamespace(monitor="loss", mode=mode), now=0)
    for now, event in timed_events:
        state.update(event, now)
    return state


def output_of(stream, verbose, monkeypatch, *, drawn=""):
    use(stream, monkeypatch)
    with watching(verbose, 2, Path("run"), may_redraw=True) as show:
        show(TrialsAdded({NAME: 2}, [trial("old")]))
        show(TrialStarted(NAME, "gpu:1", epochs=2))
        show(EpochEnded(NAME, 1, {"loss": 0.5, "per_class": [1, 2]}))
        wait_for(drawn, stream)
        show(TrialEnded(trial(NAME)))
    assert sys.stdout is stream
    return stream.getvalue()


@pytest.mark.parametrize(("stream", "verbose"), [(io.StringIO, "auto"), (Tty, 2)])
def test_a_log_gets_plain_lines(stream, verbose, monkeypatch):
    assert output_of(stream(), verbose, monkeypatch).splitlines() == [
        "Training 2 models; the run is kept in run",
        "Kept from an earlier call: 1 trial",
        "style=[/bold]\\x07: epoch 1/2  loss 0.5000",
        "[2/2] style=[/bold]\\x07: completed  loss 0.2500",
    ]


@pytest.mark.timeout(20)
def test_a_terminal_gets_a_table_that_is_redrawn_and_in_which_text_stays_text(monkeypatch):
    output = output_of(Tty(), "auto", monkeypatch, drawn="1/2")
    assert re.search(r"style=\[/bold\]\\x07 +gpu:1 +1/2 +0.5000 +\d+ ms/epoch", output)
    assert "1 of 2 ended" in output
    assert output.endswith(f"{ERASE}[2/2] style=[/bold]\\x07: completed  loss 0.2500\n")
    assert "\x07" not in output


def test_verbose_0_shows_nothing(monkeypatch):
    assert output_of(Tty(), 0, monkeypatch) == ""


@pytest.mark.parametrize(("columns", "lines"), [(200, 60), (80, 24), (40, 14), (12, 5)])
def test_a_thousand_trials_fit_any_terminal(columns, lines, monkeypatch):
    names = [f"model=模型,{'x' * 500},n={n}" for n in range(1000)]
    state = state_after(1000, (0, TrialsAdded(dict.fromkeys(names, 9), [])))
    for n, name in enumerate(names[:600]):
        state.update(TrialStarted(name, "gpu:0", 9), 1)
        state.update(EpochEnded(name, 1, {**dict.fromkeys("abcdefg", 1.0), "loss": 0.5}), 2)
        if n >= 64:
            state.update(TrialEnded(trial(name, score=-n)), 3)
    stream = use(Tty(), monkeypatch, columns, lines)
    terminal, devices = Terminal(), [f"gpu:{n}" for n in range(32)]
    terminal.draw([], view_of(state, devices, {}, 4, terminal.lines))

    shown = plain(stream.getvalue()).split("\n")
    assert len(shown) < lines
    assert max(map(cell_len, shown)) < columns
    assert stream.getvalue().endswith(f"\r\x1b[{len(shown) - 1}A")
    assert shown[-1].startswith("536 of 1000")
    if columns >= 40:
        rows = [line for line in shown if re.search(r"n=\d+ .*1/9 +0.5000", line)]
        assert f"and {64 - len(rows)} more" in shown


@pytest.mark.timeout(20)
def test_a_thousand_failures_do_not_flood_the_terminal(monkeypatch):
    stream = use(Tty(), monkeypatch)
    with watching(1, 1000, Path("run"), may_redraw=True) as show:
        for n in range(1000):
            show(TrialEnded(trial(str(n), status="failed", error="ValueError: no")))
        wait_for("1000 failed", stream)
    assert stream.getvalue().count("ValueError: no") == 20
    assert "Further failures are only counted" in stream.getvalue()


@pytest.mark.timeout(20)
def test_a_population_leaves_the_terminal_to_its_user_between_generations(monkeypatch):
    stream = use(Tty(), monkeypatch)
    with watching(1, 1, Path("run"), may_redraw=True) as show:
        show(TrialsAdded({"a": 0}, []))
        show(TrialStarted("a", "cpu", sys.maxsize))
        show(EpochEnded("a", 7, {"loss": 0.5}))
        wait_for("0.5000", stream)
        for event in (TrialRested("a"), TrialStarted("a", "cpu", 8), TrialRested("a")):
            show(event)
        assert not stream.getvalue().endswith(ERASE)  # A short rest makes no flicker.
        while not stream.getvalue().endswith(ERASE):
            time.sleep(0.05)
        print("[bold]generation", end=" ")
        print(1)
        time.sleep(0.6)
    assert stream.getvalue().endswith(f"{ERASE}[bold]generation 1\n")
    assert re.search(r"a +cpu +7 +0.5000", stream.getvalue())
    assert "left" not in stream.getvalue()


@pytest.mark.timeout(20)
def test_the_devices_of_this_machine_show_their_load_and_memory(machine, monkeypatch):
    machine("tn").hold(0, 3 * 2**30)
    here = [Placement((f"gpu:{n}",), 1, (f"GPU-{str(n) * 8}",)) for n in (0, 1)]
    far = Placement(("gpu:0",), 1, here[0].uuids, host="far", is_remote=True)
    stream = use(Tty(), monkeypatch)
    with watching(1, 1, Path("run"), may_redraw=True, placements=[*here, far]) as show:
        show(TrialStarted("a", "far/gpu:0", 1))
        wait_for("1 running", stream)
    shown = plain(stream.getvalue())
    assert re.search(r"^gpu:0 +(42%|-) +3.0 of 14.8 GiB +0$", shown, re.M)
    assert re.search(r"^gpu:1 +- +- +0$", shown, re.M)
    assert re.search(r"^far/gpu:0 +- +- +1$", shown, re.M)
    assert re.search(r"^cpu +\d+% +[\d.]+ of [\d.]+ GiB", shown, re.M)


def test_a_gpu_that_is_lost_shows_no_load(machine):
    machine("t")
    with measuring({"gpu:0": plan()[0].uuids[0]}) as read:
        assert read()["gpu:0"].total
        machine.fail(0)
        assert read()["gpu:0"] == Utilization()


@pytest.mark.parametrize(("mode", "wanted"), [("min", "bcd"), ("max", "adc")])
def test_the_best_so_far_include_an_earlier_calls_and_no_diverged_one(mode, wanted):
    later = [trial("b", 1.0), trial("nan", float("nan")), trial("c", 2.0), trial("d", 3.0)]
    events = [TrialsAdded({}, [trial("a", 4.0)]), *map(TrialEnded, later)]
    state = state_after(5, *((0, event) for event in events), mode=mode)
    assert "".join(leader.name for leader in state.leaders) == wanted


def test_the_time_left_follows_the_pace_and_early_stops():
    state = state_after(
        3,
        (0, TrialsAdded({"a": 10, "b": 10, "c": 10}, [])),
        (100, WorkerStarted(0, "cpu", 100)),
        (100, TrialStarted("a", "cpu", 10)),
    )
    assert state.seconds_left(100) is None
    for epoch in range(1, 6):
        state.update(EpochEnded("a", epoch, {}), 100 + 2 * epoch)
    assert state.seconds_left(110) == 25 * 2
    state.update(TrialPostponed("a", ""), 110)
    assert state.seconds_left(110) == 25 * 2
    state.update(TrialStarted("a", "cpu", 10), 110)
    state.update(EpochEnded("a", 5, {}), 112)
    state.update(TrialEnded(trial("a")), 112)
    assert state.seconds_left(112) == 2 * 5 * 2


def test_a_member_keeps_its_speed_until_its_next_generation_has_one():
    events = [TrialStarted("a", "cpu", 1), EpochEnded("a", 1, {}), TrialRested("a")]
    state = state_after(1, *enumerate([*events, TrialStarted("a", "cpu", 2)]))
    assert state.running["a"].epoch_seconds == 1
    state.update(EpochEnded("a", 2, {}), 8)
    assert state.running["a"].epoch_seconds == 5


def summary_of(spent, *, start=0, until=100):
    summary = TimeBreakdown(now=0)
    summary.update(WorkerStarted(0, "cpu", start), start)
    summary.update(TrialStarted("a", "cpu", 1, 0), start)
    summary.update(TimeSpent(0, spent), until)
    summary.update(TrialEnded(trial("a")), until)
    return summary.lines(100)


def test_the_summary_has_the_shares_and_advice_on_the_largest():
    shares, first, second = summary_of({"training": 15, "input": 45}, start=10, until=70)
    assert shares == "Took 0:01:40 on 1 worker: start-up 10%, input 45%, training 15%, idle 30%."
    assert first.startswith("  input: ")
    assert second.startswith("  idle: ")


def summary_of_trials(*trials):
    """Of trials that ran in turn, each as its reason for Keras's loop or None, and its seconds."""
    summary, now = TimeBreakdown(now=0), 0
    summary.update(WorkerStarted(0, "cpu", 0), 0)
    for number, (reason, spent) in enumerate(trials):
        name = str(number)
        summary.update(TrialStarted(name, "cpu", 1, 0), now)
        for activity, seconds in spent.items():  # As at the pauses of a trial.
            summary.update(TimeSpent(0, {activity: seconds}, name), now := now + seconds)
        how = {"engine": "keras" if reason else "compiled", "engine_reason": reason or "many steps"}
        summary.update(TrialEnded(trial(name, **how)), now)
    return summary.lines(now)


EAGER = "the model runs eagerly"


def test_the_last_line_says_once_what_kept_trials_on_the_slow_loop():
    spent = {"building": 11, "compiling": 12, "input": 12, "training": 15}
    _, other, last = summary_of_trials((EAGER, spent), (EAGER, spent))
    assert other.startswith("  input: ")
    assert last == (
        "  engine: 2 trials ran Keras's own, slower loop for 54% of the time, "
        "since the model runs eagerly."
    )


def test_the_last_line_has_the_costliest_reason_and_not_the_commonest():
    cheap, costly = (EAGER, {"training": 5}), (f"the layer {NAME} counts", {"training": 45})
    _, last = summary_of_trials(cheap, costly, cheap, cheap, (None, {"training": 40}))
    assert last == (
        "  engine: 4 trials ran Keras's own, slower loop for 60% of the time, "
        r"1 of them since the layer style=[/bold]\x07 counts."
    )


def test_a_slow_loop_that_cost_little_gets_no_line():
    assert len(summary_of_trials(*[(EAGER, {"training": 2})] * 9, (None, {"training": 82}))) == 1
    assert len(summary_of_trials((EAGER, {"training": 9}))) == 1
    assert "engine" not in summary_of_trials((EAGER, {"input": 90, "training": 10}))[-1]
    assert TimeBreakdown(0).lines(1) == []


@pytest.mark.parametrize(
    ("reason", "ending"),
    [
        ('engine="keras" was asked for', ""),
        ("there is no compiled loop for ", "Keras 2"),
        ("on PyTorch there is no compiled loop for ", "mps"),
        ("the model is distributed", ""),
        ("each batch is split over ", "2 hosts"),
        ("the layers are split over ", "2 GPUs"),
        ("the weights are sharded over ", "2 of 4 GPUs"),
    ],
)
def test_a_slow_loop_that_is_wanted_or_inevitable_gets_no_line(reason, ending):
    assert len(summary_of_trials((reason + ending, {"compiling": 50, "training": 50}))) == 1
    sources = Path(manyfit.__file__).parent.glob("training/**/*.py")
    assert any(reason in file.read_text("utf-8") for file in sources), "It has been reworded."


def test_a_graph_error_is_told_by_its_cause():
    error = (
        'Traceback (most recent call last):\n  File "execute.py", line 53, in quick_execute\n'
        "tf.InvalidArgumentError: Graph execution error:\n\n"
        'Detected at node loss defined at (most recent call last):\n  File "losses.py", line 2\n\n'
        "Received a label value of 4\n\t [[{{node loss}}]]\n"
    )
    assert headline(error) == "tf.InvalidArgumentError: Received a label value of 4"


@pytest.mark.parametrize("opening", ["", "Exception encountered when calling layer 'd'.\n\n"])
def test_an_error_in_user_code_is_told_by_its_cause(opening):
    error = (
        f"ValueError: {opening}in user code:\n\n"
        '    File "model.py", line 3, in call  *\n\n    ValueError: Shapes differ\n\n'
        "Call arguments received by layer 'd':\n  • inputs=None\n"
    )
    assert headline(error) == "ValueError: Shapes differ"
