"""`manyfit.tune`, with the real KerasTuner and real workers."""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import manyfit
from kit import (
    LOSS,
    VALIDATION,
    X,
    Y,
    assert_same_history,
    assert_same_weights,
    fast_engine,
    only_on,
)
from manyfit.training.compat.keras_api import IS_KERAS_2

kt = pytest.importorskip("keras_tuner")  # The environment for clusters has none.
DATA = {"validation_data": VALIDATION, "shuffle": False}


def build(hp, is_lazy=False):
    import keras

    layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers if is_lazy else [keras.Input((6,)), *layers])
    optimizer = keras.optimizers.Adam(hp.Float("lr", 0.02, 0.5, sampling="log"))
    model.compile(optimizer, LOSS, metrics=["accuracy"])
    return model


def seeded(hp):
    """Trains alike under `tuner.search`, which sets no seed."""
    import keras

    keras.utils.set_random_seed(0)
    return build(hp)


def conditional(hp):
    hp.Fixed("lr", 0.1)
    kind = hp.Choice("kind", ["a", "b"])
    with hp.conditional_scope("kind", ["b"]):
        hp.Int("size", 1, 3)
    if hp.Boolean("fails") and kind == "a":
        raise kt.errors.FailedTrialError("no good")
    return build(hp)


@pytest.fixture
def tune(pool):
    return functools.partial(manyfit.tune, pool=pool, verbose=0)


def values_of(tuner):
    return [trial.hyperparameters.values for trial in tuner.oracle.trials.values()]


def assert_agree(results, tuner):
    (best,) = tuner.oracle.get_best_trials()
    assert results.best.params == tuner.get_best_hyperparameters()[0].values
    assert results.summary()[0].mean == pytest.approx(best.score)
    assert_same_weights(tuner.get_best_models()[0], results.best.load_model())


def assert_same_search(ours, theirs, with_steps=True):
    assert values_of(ours) == values_of(theirs)
    for mine, wanted in zip(
        ours.oracle.trials.values(), theirs.oracle.trials.values(), strict=True
    ):
        assert mine.score == pytest.approx(wanted.score, rel=1e-4)
        assert mine.status == wanted.status
        assert mine.best_step == wanted.best_step or not with_steps
    assert_same_weights(ours.get_best_models()[0], theirs.get_best_models()[0])


@pytest.mark.every_backend_in_soak
def test_the_tuner_ends_as_after_its_own_search(tune, capsys):
    ours, theirs = (
        kt.RandomSearch(seeded, "val_loss", max_trials=2, seed=1, project_name=n) for n in "ab"
    )
    results = tune(ours, X, Y, 16, 4, **DATA)
    assert capsys.readouterr().out == ""
    theirs.search(X, Y, 16, 4, verbose=0, **DATA)
    assert_same_search(ours, theirs)
    assert_agree(results, ours)
    assert {trial.engine for trial in results} == {fast_engine()}
    assert min(trial.best_epoch for trial in results) < 4
    ours.results_summary()
    assert f"Score: {results.best.score}" in capsys.readouterr().out
    assert manyfit.open_run(results.directory).best.params == results.best.params


def test_executions_are_averaged_and_the_best_one_is_kept(tune):
    tuner = kt.BayesianOptimization(
        build, "val_loss", max_trials=3, num_initial_points=1, executions_per_trial=2
    )
    results = tune(tuner, X, Y, epochs=2, **DATA)
    assert [point.count for point in results.summary()] == [2, 2, 2]
    assert results.summary()[0].std > 0
    assert_agree(results, tuner)


def test_a_grid_with_conditions_is_whole_in_parallel_and_after_a_cut(tune):
    class Cut(kt.GridSearch):
        ends, most_at_once = 2, 0

        def on_trial_end(self, trial):
            self.most_at_once = max(self.most_at_once, len(self.oracle.ongoing_trials))
            super().on_trial_end(trial)
            if len(self.oracle.end_order) == self.ends:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(cut := Cut(conditional, "val_loss"), X, Y, **DATA)
    assert cut.most_at_once > 1
    tuner = kt.GridSearch(conditional, "val_loss")
    with pytest.warns(RuntimeWarning, match="1 of 8 trials failed"):
        results = tune(tuner, X, Y, **DATA)
    kinds = [("a", None), ("b", 1), ("b", 2), ("b", 3)]
    found = [((v["kind"], v.get("size")), v["fails"]) for v in values_of(tuner)]
    assert sorted(found, key=repr) == sorted(itertools.product(kinds, [False, True]), key=repr)
    assert [t.status for t in tuner.oracle.trials.values()].count("COMPLETED") == 7
    assert_agree(results, tuner)


def in_a_loop(hp):
    hp.Fixed("lr", 0.1)
    for n in range(hp.Int("layers", 1, 2)):
        hp.Boolean(f"wide_{n}")
    return build(hp)


def test_a_grid_that_grows_has_no_model_twice_even_in_a_second_call(tune):
    for _ in range(2):
        results = tune(kt.GridSearch(in_a_loop, "loss"), X, Y)
        used = [[t.params[f"wide_{n}"] for n in range(t.params["layers"])] for t in results]
        assert sorted(used) == [[0], [0, 0], [0, 1], [1], [1, 0], [1, 1]]


@pytest.mark.soak
def test_a_bayesian_search_takes_a_hyperparameter_that_comes_late(tune):
    def late(hp):
        if (manyfit.current().name or "").startswith("trial=3"):
            hp.Boolean("late")
        return build(hp)

    tuner = kt.BayesianOptimization(late, "loss", max_trials=7, num_initial_points=1)
    assert "late" in tune(tuner, X, Y)[-1].params


@pytest.mark.every_backend_in_soak
def test_tensorboard_gets_the_hyperparameters_on_tensorflow(tune):
    import keras

    only_on("tensorflow")
    board = keras.callbacks.TensorBoard("logs")
    tune(kt.RandomSearch(build, "loss", max_trials=1), X, Y, callbacks=[board])
    assert any(b"_hparams_" in path.read_bytes() for path in Path("logs").rglob("events*"))


@pytest.mark.every_backend_in_soak
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_hyperband_goes_on_from_the_weights_of_the_round_before(tune):
    class Short(kt.oracles.HyperbandOracle):
        def _get_size(self, bracket_num, round_num):
            return 1 + ((bracket_num, round_num) == (2, 0))

    tuner = kt.Hyperband(functools.partial(build, is_lazy=True), "val_loss", 4, factor=2, seed=1)
    tuner.oracle.__class__ = Short
    results = tune(tuner, X, Y, epochs=50, **DATA)
    assert_agree(results, tuner)
    assert all(len(t.history["loss"]) <= t.params["tuner/epochs"] for t in results)
    promoted = next(trial for trial in results if trial.params["tuner/round"] == 2)
    hp = tuner.oracle.trials[promoted.name[len("trial=") :].partition(",")[0]].hyperparameters
    wanted = tuner._try_build(hp).fit(X, Y, initial_epoch=2, epochs=4, verbose=0, **DATA)
    assert_same_history(promoted.history, wanted.history)


class ChoosesArguments(kt.HyperModel):
    def build(self, hp):
        hp.Fixed("lr", 0.1)
        return seeded(hp)

    def fit(self, hp, model, x, y, **kwargs):
        x = x * hp.Choice("scale", [1.0, 0.5])
        history = model.fit(x, y, batch_size=35, epochs=hp.Choice("epochs", [2, 1]), **kwargs)
        return history  # noqa: RET504


class ScoresByItself(ChoosesArguments):
    def fit(self, hp, model, x, y, **kwargs):
        history = model.fit(x, y, epochs=hp.Choice("epochs", [3, 1]), **kwargs)
        return {"val_loss": min(history.history["val_loss"]) + 1}


class HasItsOwnLoop(ChoosesArguments):
    def fit(self, hp, model, x, y, callbacks, **kwargs):
        for epoch in range(hp.Choice("epochs", [3, 1])):
            model.train_on_batch(x, y)
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_end(epoch, {"val_loss": abs(epoch - 1.0)})
        return float(epoch)


@pytest.mark.parametrize(
    ("hypermodel", "is_fast"),
    [
        pytest.param(ChoosesArguments, True, marks=pytest.mark.every_backend_in_soak),
        pytest.param(ScoresByItself, False, marks=pytest.mark.every_backend_in_soak),
        pytest.param(HasItsOwnLoop, False, marks=pytest.mark.soak),
    ],
)
def test_a_hypermodels_own_fit_gives_what_it_gives_in_a_search(hypermodel, is_fast, tune):
    ours, theirs = (kt.GridSearch(hypermodel(), "val_loss", project_name=n) for n in "ab")
    results = tune(ours, X, Y, **DATA)
    theirs.search(X, Y, verbose=0, **DATA)
    assert_same_search(ours, theirs, with_steps=is_fast)  # KerasTuner knows only a History's.
    assert_agree(results, ours)
    assert {trial.engine for trial in results} == {fast_engine() if is_fast else "keras"}
    assert [len(trial.history["val_loss"]) for trial in results] == [
        trial.params["epochs"] for trial in results
    ]


def test_an_own_fit_can_pass_a_generator_on_and_is_told_if_it_does_more(tune):
    class Passes(ChoosesArguments):
        def fit(self, hp, model, data, **kwargs):
            return model.fit(data.take(1) if self.name == "takes" else data, **kwargs)

    def search(name):
        tuner = kt.RandomSearch(Passes(name), "loss", max_trials=1, project_name=name)
        return tune(tuner, iter([(X, Y)]))

    assert search("passes").best.score > 0
    with pytest.raises(ValueError, match="make the data set inside `fit`"):
        search("takes")


def test_it_goes_on_with_the_tuners_own_search_and_with_several_objectives(tune):
    def tuner_for(trials):
        objectives = [kt.Objective("val_loss", "min"), kt.Objective("val_accuracy", "max")]
        return kt.RandomSearch(build, objectives, max_trials=trials, seed=1)

    tuner_for(1).search(X, Y, epochs=30, verbose=0, validation_data=(X, Y))
    results = tune(tuner := tuner_for(2), X, Y, **DATA)
    theirs, ours = results
    assert results.best is theirs
    assert ours.score == pytest.approx(ours.metrics["val_loss"] - ours.metrics["val_accuracy"])
    assert_agree(results, tuner)
    assert [trial.score for trial in tune(tuner_for(2), X, Y, **DATA)] == [theirs.score, ours.score]


def test_failures_are_retried_and_end_the_search_as_the_tuner_says(tune):
    def flaky(hp):
        if manyfit.current().name and "seed=" not in manyfit.current().name:
            raise OSError("bad luck")
        return build(hp)

    tuner = kt.RandomSearch(flaky, "loss", max_trials=1, max_retries_per_trial=1, project_name="a")
    assert [trial.status for trial in tune(tuner, X, Y)] == ["completed"]
    tuner = kt.RandomSearch(build, "loss", max_trials=4, max_model_size=1, project_name="b")
    with pytest.raises(RuntimeError, match=r"(?s)consecutive failures.*max_model_size"):
        tune(tuner, X, Y)
    tuner.max_model_size = None
    with pytest.warns(RuntimeWarning, match="2 of 4 trials failed"):
        assert_agree(tune(tuner, X, Y), tuner)
    tuner = kt.RandomSearch(build, "loss", max_trials=1, max_model_size=1, project_name="c")
    with pytest.raises(kt.errors.FailedTrialError):
        tune(tuner, X, Y)
    with pytest.raises(ValueError, match="overwrite=True"):
        tune(tuner, X, Y)


def test_what_cannot_work_is_refused_by_name():
    class Own(kt.RandomSearch):
        def run_trial(self, trial):
            return 0.0

    tuner = kt.RandomSearch(build, "loss")
    with pytest.raises(TypeError, match="Own overrides `run_trial`"):
        manyfit.tune(Own(build, "loss"), X, Y)
    with pytest.raises(TypeError, match=r"takes a `keras_tuner\.Tuner` first"):
        manyfit.tune(build, X, Y)
    with pytest.raises(TypeError, match="unexpected keyword argument 'folds'"):
        manyfit.tune(tuner, X, Y, folds=3)
    with pytest.raises(ValueError, match="x has 70, y has 3 rows"):
        manyfit.tune(tuner, X, np.zeros(3))
    for models in (build, tuner, tuner.hypermodel):
        with pytest.raises(TypeError, match=r"manyfit.tune\(tuner"):
            manyfit.fit(models, X, Y, processes=0)
    assert not tuner.oracle.trials
    assert not Path("untitled_project/manyfit").exists()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_workers_import_keras_tuner_only_if_they_need_it():
    def use_keras():
        import keras

        return bool(keras) and "keras_tuner" in sys.modules

    with manyfit.Pool(1, devices="cpu") as pool:
        assert not pool.apply(use_keras)


@pytest.mark.old_stack
@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 is not refused.")
def test_keras_2_is_refused_by_name():
    with pytest.raises(ValueError, match="`tune` needs Keras 3"):
        manyfit.tune(kt.RandomSearch(build, "loss", max_trials=1), X, Y)
