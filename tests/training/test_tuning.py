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
from manyfit.system.process.usage import usable_cores

WHOLE = X[:64], Y[:64]


@pytest.fixture(autouse=True)
def _nothing_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("manyfit.training.engines.tuning._races", {})


def here(build, *data, **options):
    return manyfit.fit(build, *data, processes=0, verbose=0, **options)


def rig(monkeypatch, name, **outcome):
    """The list gets each race as it was run."""
    from manyfit.training.engines import rehearsal

    races, run = [], getattr(rehearsal, name)

    def rigged(*given):
        races.append(run(*given))
        return races[-1]._replace(**outcome)

    monkeypatch.setattr(rehearsal, name, rigged)
    return races


@pytest.mark.every_backend
@pytest.mark.usefixtures("compiles")
def test_a_stack_is_taken_only_if_it_was_faster_and_exact_and_is_measured_once(monkeypatch):
    from manyfit.training.engines import company, tuning

    options = {"params": manyfit.grid(lr=[0.1, 0.01]), "epochs": 2}
    alone = here(mlp, *WHOLE, **options)
    monkeypatch.setitem(company._STEPS_TO_TRY_STACKING, kit.backend(), 1)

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
    from manyfit.training.engines import company, rehearsal, tuning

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
    monkeypatch.setitem(company._STEPS_TO_TRY_STACKING, kit.backend(), 1)
    monkeypatch.setattr(rehearsal, "Stacked", Copycat)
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


@pytest.mark.skipif(usable_cores() < 2, reason="no core can come free")
def test_the_last_trial_tries_the_free_cores_and_goes_on_from_where_it_was(monkeypatch):
    def build(is_long):
        from manyfit.training.engines import steps, tuning

        steps._LONGEST_STACK, tuning._HEAVY_STEP = 1, 0
        tuning._SECONDS_TO_RESTART, tuning._MARGIN = 0, float("inf")
        if not is_long:
            raise manyfit.SkipTrial
        with open("threads", "a") as threads:
            print(os.environ["OMP_NUM_THREADS"], file=threads)
        return mlp()

    for name in [name for name in os.environ if name.endswith(("_THREADS", "_NPROC"))]:
        monkeypatch.delenv(name)
    options = {"epochs": 12, "validation_data": WHOLE, "shuffle": False}
    points = manyfit.grid(is_long=[False, True])
    trial = manyfit.fit(build, *WHOLE, params=points, devices="cpu", verbose=0, **options)[1]
    first, second = map(int, Path("threads").read_text().split())
    assert second == 2 * first
    options.pop("shuffle")
    kit.assert_matches(trial, kit.stock(trial, mlp, *WHOLE, **options))


@pytest.mark.parametrize(
    ("pace", "known", "steps_left", "wanted"),
    [
        pytest.param(0.1, {}, 1000, 8, id="a heavy step tries them all"),
        pytest.param(0.0005, {}, 200_000, 1, id="a light one tries one"),
        pytest.param(0.1, {}, 400, None, id="too little is left for a try"),
        pytest.param(0.1, {8: 0.05}, 400, 8, id="but not for a known gain"),
        pytest.param(0.1, {8: 0.095}, 10_000, None, id="a gain that may be noise"),
        pytest.param(0.1, {8: 0.2, 1: 0.05}, 1000, 1, id="fewer were faster"),
    ],
)
def test_threads_are_chosen_by_what_is_remembered(monkeypatch, pace, known, steps_left, wanted):
    from types import SimpleNamespace as Stub

    from manyfit.training.engines import tuning

    def choice(threads, pace):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        steps = Stub(fingerprint="one", in_an_epoch=steps_left)
        compiled = Stub(steps=lambda phase: steps)
        engine = Stub(pace=pace, trial=Stub(epochs_ahead=1, attempt=1), compiled=compiled)
        return tuning.better_threads(engine, {1, 2, 8})

    monkeypatch.setattr(tuning, "runs_users_code", lambda trial: False)
    for threads, its_pace in known.items():
        choice(threads, its_pace)
    assert choice(2, pace) == wanted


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
