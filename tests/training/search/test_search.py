"""Folds, pruning and budgets, on real workers. tests/search has the logic alone."""

import math
import os
import time

import numpy as np
import psutil
import pytest
from levels import ONES, ZEROS, epochs_of, levels, line

import manyfit
from kit import VALIDATION, X, Y, assert_matches, mlp, stock
from manyfit.training.pruning.asha import AshaPruner
from manyfit.training.run.fit import arguments_of
from manyfit.training.run.run import Run


def test_the_best_is_of_the_point_with_the_best_mean_over_folds_and_repeats(fit):
    def luck(model, level):
        is_first = manyfit.current().name.endswith("repeat=0,fold=0")
        return {"error": 2.0 if level == 2 else 0.0 if is_first else 4.0}

    options = {"folds": 2, "repeats": 2, "after": luck, "monitor": "error"}
    results = fit(line, ONES, ZEROS, params=levels(1, 2), **options)
    figures = [(p.name, p.mean, p.std, p.count) for p in results.summary()]
    assert figures == [("level=2", 2, 0, 4), ("level=1", 3, 2, 4)]
    assert results.best.params == {"level": 2}


def test_no_fold_starts_from_what_another_has_taught_a_compiled_model():
    import keras

    model = line(1.0)
    model.compile(keras.optimizers.SGD(0.25), "mse")  # Each step halves the weight.
    results = manyfit.fit(model, ONES, ZEROS, folds=2, processes=0, verbose=0)
    assert [trial.history for trial in results] == [{"loss": [1.0], "val_loss": [0.25]}] * 2
    assert model.get_weights()[0] == 0.5


def test_each_fold_is_the_model_that_keras_trains_on_its_rows(fit):
    rows = np.argsort(Y, kind="stable")[5:]
    results = fit(mlp, X, Y, folds=2, rows=lambda: rows, epochs=2, shuffle=False, seed=3)
    assert [(trial.name, trial.fold) for trial in results] == [("mlp,fold=0", 0), ("mlp,fold=1", 1)]
    others = results[1].validation_rows
    own = rows[~np.isin(rows, others)]
    held_out = X[others], Y[others]
    assert_matches(
        results[1], stock(results[1], mlp, X[own], Y[own], epochs=2, validation_data=held_out)
    )
    assert results[0].score == results[0].history["val_loss"][-1] != results[1].score


def test_asha_stops_the_losers_and_a_resumed_run_remembers_the_winner(fit):
    def run(*values):
        return fit(
            line, ONES, ZEROS, params=levels(*values), epochs=4, pruner="asha", directory="run"
        )

    winner, *_ = run(1.0)
    again, *losers = results = run(1.0, 3.0, 2.0, float("nan"))
    assert epochs_of(results) == [4, 1, 1, 1]
    assert again.history == winner.history
    assert results.best is again
    assert {(t.status, t.stop_reason, t.error) for t in losers} == {("stopped", "pruned", None)}
    assert losers[0].score == pytest.approx(9, rel=1e-3)
    assert losers[0].load_model().get_weights()[0] == pytest.approx(3, rel=1e-3)
    written = [trial.model_path.stat().st_mtime_ns for trial in results]
    assert [t.model_path.stat().st_mtime_ns for t in run(1.0, 3.0, 2.0, float("nan"))] == written


def test_a_group_is_judged_together():
    """Each is better than the last, so one at a time all would pass."""

    given = arguments_of(line, ONES, ZEROS, epochs=2, pruner="asha", processes=0, verbose=0)
    with Run(given, manyfit.grid(level=[3.0, 2.0, 1.0]), holds=3) as run:
        run.advance(dict.fromkeys(range(3), 0))
        run.advance(dict.fromkeys(range(3)))
    assert epochs_of(run.results()) == [1, 1, 2]


def batches():
    yield from [(ONES, ZEROS)] * 2


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.parametrize("kind", ["auto", "keras", "stream"])
def test_a_rung_stops_a_loser_and_does_not_disturb_a_winner(kind):
    def learner(level):
        import keras

        model = line(level)
        model.compile(keras.optimizers.SGD(0.25), "mse")  # Each step halves the weight.
        return model

    data = {"x": ONES, "y": ZEROS, "batch_size": 4, "engine": kind}
    options = {"x": batches()} if kind == "stream" else data
    winner, loser = manyfit.fit(
        learner, **options, params=levels(1, 2), epochs=3, pruner="asha", processes=0, verbose=0
    )
    assert winner.history["loss"] == pytest.approx([0.625, 0.625 / 16, 0.625 / 256])
    assert (loser.stop_reason, loser.history) == ("pruned", {"loss": [2.5]})
    assert loser.load_model().get_weights()[0] == 0.5


def test_asha_thins_out_a_stacked_group():
    options = {"epochs": 4, "pruner": "asha", "engine": "fused", "processes": 0, "verbose": 0}
    falling = [0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    results = manyfit.fit(line, ONES, ZEROS, params=levels(*falling), **options)
    assert epochs_of(results) == [1, 1, 1, 1, 3, 4]
    assert {trial.engine for trial in results} == {"fused"}
    weights = [trial.load_model().get_weights()[0].item() for trial in results]
    assert weights == pytest.approx(falling, rel=1e-3)


def test_workers_that_share_a_stream_go_on_when_one_is_pruned(fit):
    results = fit(line, batches(), params=levels(1, math.nan, math.nan), epochs=3, pruner="asha")
    assert epochs_of(results) == [3, 1, 1]


class Meddler(AshaPruner):
    """Does something once, while a trial's worker waits at its first rung."""

    def __init__(self, deed):
        super().__init__(manyfit.ASHA())
        self._deeds = [deed]

    def on_epoch(self, planned, logged):
        super().on_epoch(planned, logged)
        if self._deeds:
            self._deeds.pop()(logged)


def meddled_with(pool, deed, **options):
    def tell_pid():
        import keras

        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: logs.update(pid=os.getpid())
        )
        return [note]

    given = arguments_of(
        line, ONES, ZEROS, epochs=3, callbacks=tell_pid, pool=pool, verbose=0, **options
    )
    with Run(given, levels(1), pruner=Meddler(lambda logged: deed(run, logged))) as run:
        run.wait()
    return run.results()[0]


def test_a_stop_that_overtakes_a_prune_reply_ends_the_trial(pool):
    def run_out_of_time(run, logged):
        run.scheduler.ends_at = time.monotonic()

    trial = meddled_with(pool, run_out_of_time, time_budget=600)
    assert (trial.stop_reason, trial.score) == ("time_budget", pytest.approx(1))
    assert trial.history["loss"] == [trial.score]
    assert trial.model_path.exists()


@pytest.mark.soak
def test_a_trial_whose_worker_dies_at_a_rung_goes_on_in_another(pool):
    trial = meddled_with(pool, lambda _, logged: psutil.Process(int(logged.logs["pid"])).kill())
    assert (trial.status, len(trial.history["loss"])) == ("completed", 3)


@pytest.mark.soak
def test_an_interrupt_frees_the_worker_that_awaits_a_prune_reply():
    def interrupt(run, logged):
        raise KeyboardInterrupt

    with manyfit.Pool(1, devices="cpu") as pool:
        with pytest.raises(KeyboardInterrupt):
            meddled_with(pool, interrupt)
        assert pool.submit(abs, -1).result(60) == 1


def test_skipped_points_are_no_failures_unless_none_is_left(fit, recwarn):
    skipped, trained = results = fit(line, ONES, ZEROS, params=manyfit.grid(level=[-1, 1]))
    assert (skipped.status, skipped.stop_reason) == ("stopped", "skipped: -1 is below 0")
    assert results.best is trained
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]
    with pytest.warns(RuntimeWarning, match="None of the 2 trials .* -1 is below 0"):
        results = fit(line, ONES, ZEROS, params=manyfit.grid(level=[-1, -2]))
    with pytest.raises(ValueError, match="No trial is best"):
        _ = results.best


@pytest.mark.filterwarnings("ignore:None of the 3 trials")
def test_a_time_budget_ends_those_that_run_and_those_that_wait(fit):
    def dawdling():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.05))]

    points = manyfit.grid(level=[1, 2, 3])
    results = fit(line, ONES, ZEROS, params=points, epochs=10**6, time_budget=1, callbacks=dawdling)
    assert {(t.status, t.stop_reason, t.error) for t in results} == {
        ("stopped", "time_budget", None)
    }
    assert (results[2].history, results[2].model_path) == ({}, None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"validation_data": VALIDATION}, "`folds` and `validation_data` exclude"),
        ({"validation_data": lambda: VALIDATION}, "`folds` and `validation_data` exclude"),
        ({"validation_split": 0.2}, "`folds` and `validation_split` exclude"),
        ({"x": (batch for batch in [(X, Y)]), "y": None}, "`folds` needs arrays"),
        ({"rows": [0, 1, -70]}, "there are 2"),
        ({"pruner": "hyperband"}, '`pruner` must be "asha"'),
    ],
)
def test_what_does_not_go_with_folds_is_refused_before_training(options, words):
    with pytest.raises(ValueError, match=words):
        manyfit.fit(mlp, **{"x": X, "y": Y, "folds": 3, **options})
