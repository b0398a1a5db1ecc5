"""What `engine="auto"` settles by measurement. The races are real; only their times are set."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, mlp
from manyfit.system import timings

WHOLE = X[:64], Y[:64]


@pytest.fixture(autouse=True)
def _nothing_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("manyfit.training.engines.tuning._races", {})


def here(build, *data, **options):
    return manyfit.fit(build, *data, processes=0, verbose=0, **options)


def rig(monkeypatch, name, **outcome):
    """The list gets each race as it was run."""
    from manyfit.training.engines import benchmark

    races, run = [], getattr(benchmark, name)

    def rigged(*given):
        races.append(run(*given))
        return races[-1]._replace(**outcome)

    monkeypatch.setattr(benchmark, name, rigged)
    return races


@pytest.mark.every_backend
@pytest.mark.usefixtures("compiles")
def test_a_stack_is_taken_only_if_it_was_faster_and_exact_and_is_measured_once(monkeypatch):
    from manyfit.training.engines import group_size, tuning

    options = {"params": manyfit.grid(lr=[0.1, 0.01]), "epochs": 2}
    alone = here(mlp, *WHOLE, **options)
    monkeypatch.setitem(group_size._STEPS_TO_TRY_STACKING, kit.backend(), 1)

    def sweep(machine, **outcome):
        with monkeypatch.context() as patch:
            patch.setenv("MANYFIT_CACHE_DIR", os.path.abspath(machine))
            tuning._races.clear()
            races = rig(patch, "against_stacking", pace=1.0, **outcome)
            trials = here(mlp, *WHOLE, **options)
        for one, other in zip(trials, alone, strict=True):
            kit.assert_same_history(one.history, other.history)
        return trials, races

    for machine, outcome in {"slow": (1.9, True), "inexact": (0.1, False)}.items():
        trials, (race,) = sweep(machine, rival=outcome[0], is_exact=outcome[1])
        assert race.pace > 0 < race.rival
        assert trials[0].engine_reason.startswith("each batch read once")
        assert [trial.history for trial in trials] == [trial.history for trial in alone]
    for races_to_run in (1, 0):
        trials, races = sweep("fast", rival=0.1, is_exact=True)
        assert len(races) == races_to_run
        assert trials[0].engine_reason == "stacked into one program, in a group of 2"


def test_a_rehearsal_notices_one_bit(monkeypatch):
    from manyfit.training.engines import benchmark, group_size, tuning

    class Copycat:
        """Leaves the members as their own steps did, but for so many bits."""

        def __init__(self, members):
            self.run, self.wait = lambda stack: None, lambda: None

        def sync(self):
            bias = models[-1].layers[0].bias
            bias.assign((bias.numpy().view("int32") + bits).view("float32"))

    def build(lr):
        models.append(mlp(lr))
        return models[-1]

    models, races = [], rig(monkeypatch, "against_stacking", rival=np.inf)
    monkeypatch.setitem(group_size._STEPS_TO_TRY_STACKING, kit.backend(), 1)
    monkeypatch.setattr(benchmark, "Stacked", Copycat)
    monkeypatch.setattr(timings, "recall", lambda key: None)
    for bits in (0, 1):
        models.clear()  # A builder that holds a model is copied.
        tuning._races.clear()
        here(build, *WHOLE, params=manyfit.grid(lr=[0.1, 0.01]))
        assert races[-1].is_exact == (bits == 0)


@pytest.mark.every_backend
def test_keras_takes_over_where_it_was_measured_to_be_faster(monkeypatch):
    kit.only_on("jax", "tensorflow")
    from manyfit.training.engines import steps, tuning

    monkeypatch.setattr(steps, "_LONGEST_STACK", 1)
    monkeypatch.setattr(tuning, "_HEAVY_STEP", 0)
    monkeypatch.setattr(tuning, "_LEAST_LEFT_FOR_KERAS", 0)
    races = rig(monkeypatch, "against_keras", pace=3.0, rival=2.0)
    (trial,) = here(mlp, *WHOLE, epochs=3, shuffle=False)
    assert len(races) == 1
    assert trial.engine == "keras"
    assert trial.engine_reason == "`Model.fit` was measured to be 1.5 times as fast here"
    kit.assert_matches(trial, kit.stock(trial, mlp, *WHOLE, epochs=3))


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
