"""What real trials leave in their logs, on the screen, in the report and for TensorBoard."""

import io
import os
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import manyfit
from kit import X, Y, classifier, mlp
from manyfit.display import time_breakdown
from manyfit.display.report.facts import facts_of
from manyfit.runs.overview import Overview


def talkative(lr):
    print(f"building {lr}")
    warnings.warn("mind the gap", stacklevel=1)
    return mlp(lr)


def test_trials_print_to_their_logs_and_each_warning_shows_once(fit, pool, capsys):
    results = fit(
        talkative,
        X,
        Y,
        params=manyfit.grid(lr=[0.1, 0.2, 0.3]),
        after=lambda model, lr: {"bytes": os.write(1, f"after {lr}\n".encode())},
        verbose=2,
    )
    out, err = capsys.readouterr()
    for trial in results:
        lines = (trial.directory / "output.log").read_text().splitlines()
        said = [line for line in lines if line.startswith(("building", "after"))]
        assert said == [f"{when} {trial.params['lr']}" for when in ("building", "after")]
    assert not re.search(r"(building|after) 0\.", out)
    assert re.fullmatch(r".*py:\d+: UserWarning: mind the gap \(first in trial lr=0\.\d\)\n", err)
    assert re.search(r"^Took .* on \d workers?: .*compiling \d+%", out, re.M)
    assert "What a trial printed is in its folder" in out

    pool.map(print, ["task"] * 4, chunksize=1)
    assert capsys.readouterr().out == "task\n" * 4


@pytest.mark.usefixtures("compiles")
def test_the_last_line_counts_the_trials_that_ran_eagerly(monkeypatch, capsys):
    def build(eagerly):
        return classifier(run_eagerly=eagerly)

    monkeypatch.setattr(time_breakdown, "_is_worth_advice", lambda share, took: share > 0)
    manyfit.fit(build, X[:8], Y[:8], params=manyfit.grid(eagerly=[False, True]), processes=0)
    last = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(r"  engine: 1 trial ran Keras's own.* \d+% .* runs eagerly.*", last)


def test_the_live_table_has_the_runs_own_ranking_and_devices(fit, monkeypatch):
    seen = Path("seen").absolute()
    leader = r"best so far +val_accuracy.*\n.*lr=0\.1 "

    class Tty(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if re.search(leader, text):
                seen.touch()
            return super().write(text)

    def after(model, lr):
        patience = time.monotonic() + 60
        while lr == 0.2 and not seen.exists() and time.monotonic() < patience:
            time.sleep(0.05)

    for name, value in {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", screen := Tty())
    ranking = {"monitor": "val_accuracy", "validation_split": 0.2}
    fit(mlp, X, Y, params=manyfit.grid(lr=[0.1, 0.2]), after=after, verbose=1, **ranking)
    assert seen.exists()
    assert re.search(r"^cpu +\d+% +[\d.]+ of [\d.]+ GiB +1", screen.getvalue(), re.M)


def test_the_report_of_an_evolved_run_has_its_lineage(pool):
    options = {"generations": 2, "validation_split": 0.2, "pool": pool, "verbose": 0}
    results = manyfit.evolve(mlp, X, Y, params=manyfit.grid(lr=[1e-6, 0.05]), **options)
    facts = facts_of(Overview.of(results.directory))
    first, second = (each["members"] for each in facts["lineage"]["generations"])
    assert first[1]["fitness"] < first[0]["fitness"]
    assert [list(member["parents"]) for member in second] == [[1], [1]]
    assert [member["fitness"] for member in second] == pytest.approx(
        [t.score for t in results], 1e-4
    )
    assert facts["lineage"]["schedule"][0] == {"epoch": 0, "params": [("lr", "0.05")]}


@pytest.mark.soak  # It imports TensorFlow three times.
def test_tensorboard_reads_one_run_for_each_trial(fit):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_multiplexer")
    tensors = pytest.importorskip("tensorboard.util.tensor_util")
    import keras

    board = keras.callbacks.TensorBoard("logs", write_graph=False)
    results = fit(mlp, X, Y, params=manyfit.grid(lr=[0.01, 0.1]), epochs=2, callbacks=[board])
    runs = reading.EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    assert len(runs.Runs()) == 2
    for trial in results:
        events = runs.Tensors(str(Path(trial.directory.name, "train")), "epoch_loss")
        curve = [tensors.make_ndarray(event.tensor_proto) for event in events]
        np.testing.assert_allclose(curve, trial.history["loss"], rtol=1e-6)
