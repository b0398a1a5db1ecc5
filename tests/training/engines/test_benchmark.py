"""What `engine="auto"` settles by measurement. The timings are real; only their outcome is set."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, here, mlp
from manyfit.system import timings

WHOLE = X[:64], Y[:64]


@pytest.fixture(autouse=True)
def _nothing_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path / "cache"))


def eager_to_stack():
    return {"steps_to_try_stacking": {kit.backend(): 1}}


def rig(monkeypatch, **outcome):
    """The list gets each timing as it was measured."""
    from manyfit.training.engines import benchmark

    measured, measure = [], benchmark.measure

    def rigged(members, shape):
        measured.append(measure(members, shape))
        return measured[-1]._replace(**outcome)

    monkeypatch.setattr(benchmark, "measure", rigged)
    return measured


@pytest.mark.every_backend
@pytest.mark.usefixtures("compiles")
@pytest.mark.oracle
def test_a_stack_is_taken_only_if_it_was_faster_and_exact_and_is_measured_once(monkeypatch):
    options = {"params": manyfit.grid(lr=[0.1, 0.01]), "epochs": 2}
    alone = here(mlp, *WHOLE, **options)

    def sweep(machine, **outcome):
        with monkeypatch.context() as patch:
            patch.setenv("MANYFIT_CACHE_DIR", os.path.abspath(machine))
            measured = rig(patch, alone=1.0, **outcome)
            trials = here(mlp, *WHOLE, tuning=eager_to_stack(), **options)
        for one, other in zip(trials, alone, strict=True):
            kit.assert_same_history(one.history, other.history)
        return trials, measured

    for machine, outcome in {"slow": (1.9, True), "inexact": (0.1, False)}.items():
        trials, (timing,) = sweep(machine, stacked=outcome[0], is_exact=outcome[1])
        assert timing.alone > 0 < timing.stacked
        assert trials[0].engine_reason.startswith("each batch read once")
        assert [trial.history for trial in trials] == [trial.history for trial in alone]
    for timings_to_take in (1, 0):
        trials, measured = sweep("fast", stacked=0.1, is_exact=True)
        assert len(measured) == timings_to_take
        assert kit.way_of(trials[0]) == "stacked into one program, in a group of 2"


def test_the_benchmark_notices_one_bit(monkeypatch):
    from manyfit.training.engines import benchmark

    class Copycat:
        """Leaves the models as their own steps did, but for so many bits."""

        def __init__(self, all_steps, shape):
            self.run, self.wait = lambda chunks, count: None, lambda: None

        def sync(self):
            bias = models[-1].layers[0].bias
            bias.assign((bias.numpy().view("int32") + bits).view("float32"))

    def build(lr):
        models.append(mlp(lr))
        return models[-1]

    models, measured = [], rig(monkeypatch, stacked=np.inf)
    monkeypatch.setattr(benchmark, "StackedSteps", Copycat)
    for bits in (0, 1):
        models.clear()  # A builder that holds a model is copied.
        monkeypatch.setenv("MANYFIT_CACHE_DIR", os.path.abspath(f"machine-{bits}"))
        here(build, *WHOLE, params=manyfit.grid(lr=[0.1, 0.01]), tuning=eager_to_stack())
        assert measured[-1].is_exact == (bits == 0)


def test_after_the_first_the_longest_trials_start_first(fit):
    def build(units):
        with open("started", "a") as started:
            print(manyfit.current().name, file=started)
        # The first keeps its worker, so that the other's order is the whole order.
        while units == 1 and len(Path("started").read_text().split()) < 6:
            time.sleep(0.01)
        raise manyfit.SkipTrial

    points = [{"units": 1}, *manyfit.grid(units=[(8,), (32, 16)], batch_size=[64, 32])]
    points += [{"units": (8,), "epochs": 9}]
    with pytest.warns(RuntimeWarning, match="None of the 6 trials has trained"):
        trials = fit(build, X, Y, params=points)
    assert [trial.params for trial in trials] == points
    started = [name for name in Path("started").read_text().split() if name != trials[0].name]
    assert started == [trials[n].name for n in (5, 4, 3, 2, 1)]


def test_timings_that_are_damaged_old_or_homeless_are_no_error(tmp_path, monkeypatch):
    for damage in (lambda file: file.write_text("[0.5, "), lambda file: os.utime(file, (0, 0))):
        timings.remember("key", [0.5])
        assert timings.recall("key") == [0.5]
        damage(*tmp_path.rglob("*.json"))
        assert timings.recall("key") is None
    timings.remember("another", [1.0])
    assert len([*tmp_path.rglob("*.json")]) == 1

    Path("file").touch()
    monkeypatch.setenv("MANYFIT_CACHE_DIR", "file")
    timings.remember("key", [0.5])
    assert timings.recall("key") is None
