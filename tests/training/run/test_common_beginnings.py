"""Trials that would take the same epochs train them once, and near misses do not."""

import functools
import math
import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import manyfit
from kit import (
    LOSS,
    VALIDATION,
    X,
    Y,
    assert_matches,
    assert_same_history,
    assert_same_weights,
    classifier,
    here,
    mlp,
    stock,
)
from manyfit.training.run import beginnings
from manyfit.training.run.fit import arguments_of
from manyfit.training.spec.order import architecture_of
from manyfit.training.spec.plan import Planner
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

pytestmark = pytest.mark.usefixtures("compiles")
oracle = pytest.mark.oracle

#: Two whole batches, so that one program trains them.
DATA = X[:64], Y[:64]
PLAIN = {"shuffle": False}
VALIDATED = {"validation_data": (VALIDATION[0][:32], VALIDATION[1][:32])}


class Epochs:
    """Counts the epochs that trials really train, in any process and unseen by manyfit."""

    def __init__(self, folder):
        self.folder = folder

    def of(self, build, meanwhile=None):
        """Return a builder whose trials count, and call `meanwhile(name, epoch)` before each."""

        @functools.wraps(build)
        def counting(**params):
            model, name = build(**params), manyfit.current().name
            reset = model.reset_metrics

            # Each epoch begins with this, in both engines.
            @functools.wraps(reset)
            def reset_metrics():
                if (epoch := _epoch_that_begins()) is not None:
                    os.mkdir(self.folder / f"{name} {time.time_ns()}")
                    if meanwhile:
                        meanwhile(name, epoch)
                reset()

            object.__setattr__(model, "reset_metrics", reset_metrics)
            return model

        return counting

    @property
    def by_trial(self):
        return Counter(path.name.split()[0] for path in self.folder.iterdir())

    @property
    def total(self):
        return self.by_trial.total()


def _epoch_that_begins():
    caller = sys._getframe(2)
    while caller.f_code.co_name == "reset_metrics":
        caller = caller.f_back
    if caller.f_code.co_name == "begin_epoch":
        return caller.f_locals["self"].trial.epoch
    return caller.f_locals["epoch"] if caller.f_code.co_name == "fit" else None


@pytest.fixture
def epochs(tmp_path):
    (tmp_path / "epochs").mkdir()
    return Epochs(tmp_path / "epochs")


def plain(unused=None, lr=0.01):
    import keras

    return classifier(optimizer=keras.optimizers.Adam(lr), metrics=())


def shared(results):
    return ["shared with trial" in trial.engine_reason for trial in results]


def assert_as_in_keras(results, build, data=DATA, callbacks=list, **options):
    for trial in results:
        params = dict(trial.params)
        given = {"epochs": params.pop("epochs")} if "epochs" in params else {}
        given |= {"callbacks": callbacks(), **options}
        assert_matches(trial, stock(trial, functools.partial(build, **params), *data, **given))


def assert_same(results, others):
    for trial, other in zip(results, others, strict=True):
        assert (trial.status, trial.stop_reason) == (other.status, other.stop_reason)
        assert_same_history(trial.history, other.history)
        assert_same_history(trial.metrics, other.metrics)
        assert_same_weights(trial.load_model(), other.load_model())


def wait_for(path):
    end = time.monotonic() + 60
    while not Path(path).exists():
        assert time.monotonic() < end, f"{path} never came"
        time.sleep(0.01)


@pytest.mark.every_backend
def test_points_that_differ_in_epochs_train_once_and_leave_a_model_at_each(epochs):
    results = here(epochs.of(mlp), *DATA, params=manyfit.grid(epochs=[2, 4, 3]), **PLAIN)
    assert epochs.by_trial == {"epochs=2": 2, "epochs=4": 2}
    assert results[1].engine_reason.endswith("; epochs 1 to 2 shared with trial epochs=2")
    assert results[2].engine_reason.endswith("; epochs 1 to 3 shared with trial epochs=4")
    assert_as_in_keras(results, mlp)


def test_several_workers_train_each_epoch_once(fit, epochs):
    points = manyfit.grid(lr=[0.01, 0.02], unused=["a", "b"], epochs=[2, 4])
    results = fit(epochs.of(plain), *DATA, params=points, **PLAIN)
    assert epochs.total == 2 * 4
    assert_as_in_keras(results[6:7], plain)
    assert_same(results[:2], results[2:4])
    assert_same(results[4:6], results[6:])


@oracle
def test_keras_as_the_engine_shares_nothing(epochs):
    results = here(epochs.of(plain), *DATA, params=manyfit.grid(epochs=[1, 2]), engine="keras")
    assert (epochs.total, shared(results)) == (3, [False, False])


def test_callbacks_go_on_from_their_state_and_end_each_trial_for_itself(epochs):
    import keras

    def callbacks():
        never_better = {"monitor": "loss", "mode": "max"}
        return [
            keras.callbacks.ReduceLROnPlateau(patience=1, **never_better),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **never_better),
            keras.callbacks.TerminateOnNaN(),
        ]

    points = manyfit.grid(epochs=[2, 6, 9])
    results = here(epochs.of(plain), *DATA, params=points, callbacks=callbacks(), **PLAIN)
    assert epochs.total == 4
    assert_as_in_keras(results, plain, callbacks=callbacks)


def _with_a_hidden_factor(k):
    import keras

    return classifier(keras.layers.Activation(lambda x: x * k), metrics=())


def _with_another_bias(k):
    model = plain()
    model.layers[0].bias.assign(np.full(8, k, "float32"))
    return model


def _with_a_draw(k):
    model = plain()
    np.random.random(k)
    return model


def _with_a_frozen_layer(k):
    model = plain()
    model.layers[k - 1].trainable = False
    model.compile("sgd", LOSS)
    return model


def _with_a_named_metric(k):
    import keras

    return classifier(metrics=[keras.metrics.SparseCategoricalAccuracy(name=f"hits_{k}")])


def _with_an_own_result(k):
    import keras

    class Scaled(keras.metrics.SparseCategoricalAccuracy):
        def result(self):
            return super().result() * k

    return classifier(metrics=[Scaled()])


def _with_a_named_log(k):
    import keras

    class Logging(keras.Sequential):
        def compute_metrics(self, *given, **named):
            return {f"also_{k}": (logs := self.get_metrics_result())["loss"], **logs}

    model = Logging([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", LOSS)
    return model


def _f_score(k):
    import keras

    model = plain()
    model.compile("sgd", "mse", metrics=[keras.metrics.FBetaScore("macro", float(k), name="f")])
    return model


def _scheduled(make):
    import keras

    return lambda k: [keras.callbacks.LearningRateScheduler(make(k))]


def _stopping(k):
    import keras

    return [keras.callbacks.EarlyStopping("loss", patience=k)]


def _own_callback():
    import keras

    return [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None)]


def _logging():
    import keras

    return [keras.callbacks.CSVLogger("log.csv")]


def _asking(epoch):
    return 0.01 * manyfit.current().params["k"]


def _ignoring(k):
    return plain()


NEAR_MISSES = {
    "constant": lambda: {"build": _with_a_hidden_factor},
    "weight": lambda: {"build": _with_another_bias},
    "data": lambda: {"x": lambda k: DATA[0] * k},
    "formula": lambda: {"callbacks": _scheduled(lambda k: lambda epoch: 0.01 / k)},
    "random state": lambda: {"build": _with_a_draw},
    "frozen layer": lambda: {"build": _with_a_frozen_layer},
    "name of a metric": lambda: {"build": _with_a_named_metric},
    "name of a log": lambda: {"build": _with_a_named_log},
    "own result": lambda: {"build": _with_an_own_result},
    "setting of a metric": lambda: {"build": _f_score, "y": np.eye(3, dtype="float32")[DATA[1]]},
    "rows": lambda: {"rows": lambda k: np.arange(32) + k},
    "validation": lambda: {"validation_data": lambda k: (X[k:][:32], Y[k:][:32])},
    "asking schedule": lambda: {"callbacks": _scheduled(lambda k: _asking)},
    "patience": lambda: {"callbacks": _stopping},
    "own callback": lambda: {"callbacks": _own_callback()},
    "file": lambda: {"callbacks": _logging()},
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[oracle] * (n >= 4)) for n, c in enumerate(NEAR_MISSES)]
)
def test_a_near_miss_is_not_shared(case, epochs):
    given = {"build": _ignoring, "x": DATA[0], "y": DATA[1]} | NEAR_MISSES[case]()
    results = here(epochs.of(given.pop("build")), params=manyfit.grid(k=[1, 2, 1]), **given)
    assert {trial.engine for trial in results} == {"compiled"}
    is_provable = case not in ("own result", "asking schedule", "own callback", "file")
    assert (epochs.total, shared(results)) == (3 - is_provable, [False, False, is_provable])


def test_a_schedule_that_plans_by_the_epochs_is_not_shared(epochs):
    import keras

    def build():
        rate = keras.optimizers.schedules.CosineDecay(0.1, 2 * manyfit.current().params["epochs"])
        return plain(lr=rate)

    here(epochs.of(build), *DATA, params=manyfit.grid(epochs=[2, 3]))
    assert epochs.total == 5


@oracle
def test_one_of_keras_s_callbacks_that_acts_in_the_last_epoch_is_not_shared(epochs):
    import keras

    def build():
        return classifier(optimizer=keras.optimizers.SGD(use_ema=True), metrics=())

    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    here(epochs.of(build), *DATA, params=manyfit.grid(epochs=[1, 2]), callbacks=[swap])
    assert epochs.total == 3


def test_trials_that_differ_only_in_their_rows_are_of_one_kind():
    options = arguments_of(plain, *DATA).options
    given = {"options": options, "names_model": False, "serialize": lambda value: value}
    rows = {"rows": lambda part, unused: slice(part, None)}
    planner = Planner([("plain", plain)], 1, None, arguments=rows, **given)
    plan = planner.plan(
        [{"part": 1, "unused": 1}, {"part": 2, "unused": 1}, {"part": 1, "unused": 2}]
    )
    first, other_rows, other_model = map(architecture_of, plan)
    assert first == other_rows != other_model


@oracle
def test_heads_on_a_frozen_part_share_only_where_its_weights_are_equal(epochs):
    import keras

    def build(k):
        frozen = keras.layers.Dense(256, "tanh", trainable=False)
        model = classifier(frozen, metrics=())
        frozen.bias.assign(np.full(256, k / 10, "float32"))
        model.layers[0].trainable = False
        model.compile("adam", LOSS)
        return model

    results = here(epochs.of(build), *DATA, params=manyfit.grid(k=[1, 2], epochs=[1, 2]), **PLAIN)
    assert shared(results) == [False, True, False, True]
    assert_as_in_keras(results[3:], build)


def test_a_formula_and_data_from_a_function_are_shared_where_they_are_equal(epochs):
    callbacks = _scheduled(lambda k: lambda epoch, lr: max(lr * math.exp(-k), 1e-4))
    points, given = manyfit.grid(epochs=[1, 3]), {"callbacks": callbacks(1), **PLAIN}
    results = here(epochs.of(plain), lambda: X[:64].copy(), DATA[1], params=points, **given)
    assert epochs.total == 3
    assert_as_in_keras(results[1:], plain, callbacks=lambda: callbacks(1))


def test_a_trial_that_waits_long_gives_its_worker_to_others(fit, epochs, tmp_path):
    def meanwhile(name, epoch):
        if name.startswith("unused"):
            wait_for(tmp_path / "other")
        (tmp_path / "other").touch()

    points = [{"unused": 0.1}, {"unused": 0.2}, {"lr": 0.02}]
    results = fit(epochs.of(plain, meanwhile), *DATA, params=points, epochs=2)
    assert epochs.total == 4
    assert_same(results[:1], results[1:2])


def _mishap_in_the_second_epoch(folder, mishap):
    def meanwhile(name, epoch):
        if epoch == 1 and not (folder / "happened").exists():
            (folder / "happened").touch()
            time.sleep(0.5)  # For the other trial to begin waiting.
            mishap()

    return meanwhile


def test_a_trial_goes_on_when_the_one_that_it_waits_for_fails(fit, epochs, tmp_path):
    build = epochs.of(plain, _mishap_in_the_second_epoch(tmp_path, lambda: 1 / 0))
    with pytest.warns(match="failed"):
        results = fit(build, *DATA, params=manyfit.grid(unused=[1, 2]), epochs=3, **PLAIN)
    assert sorted(trial.status for trial in results) == ["completed", "failed"]
    assert_as_in_keras([results.best], plain, epochs=3)


@pytest.mark.soak
def test_a_trial_goes_on_when_the_one_that_it_waits_for_dies(fit, epochs, tmp_path):
    build = epochs.of(plain, _mishap_in_the_second_epoch(tmp_path, lambda: os._exit(1)))
    results = fit(build, *DATA, params=manyfit.grid(unused=[1, 2]), epochs=3, **PLAIN)
    assert_as_in_keras(results, plain, epochs=3)


@pytest.mark.soak
def test_against_the_clock_no_trial_waits(fit, epochs, tmp_path):
    def meanwhile(name, epoch):
        (tmp_path / name).touch()
        wait_for(tmp_path / "unused=1")
        wait_for(tmp_path / "unused=2")

    results = fit(
        epochs.of(plain, meanwhile), *DATA, params=manyfit.grid(unused=[1, 2]), timeout=99
    )
    assert [trial.status for trial in results] == ["completed"] * 2


def test_a_pruner_judges_the_epochs_that_a_trial_takes_over(epochs):
    # The first is alone at each rung. Its equal comes after a better one, and has to stop.
    points = [{"lr": 1e-4, "unused": 1}, {"lr": 0.05}, {"lr": 1e-4}, {"lr": 0.05, "unused": 1}]
    pruner = manyfit.ASHA(min_epochs=2)
    results = here(epochs.of(plain), *DATA, params=points, epochs=4, pruner=pruner)
    assert [len(trial.history["loss"]) for trial in results] == [4, 4, 2, 4]
    assert (epochs.total, shared(results)) == (10, [False, False, False, True])
    assert results[2].history["loss"] == results[0].history["loss"][:2]


def test_a_study_that_suggests_a_point_again_hears_its_epochs_again(pool, epochs):
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    given = {"params": lambda trial: {"lr": 0.01}, "n_trials": 4, "epochs": 3, "verbose": 0}
    manyfit.optimize(study, epochs.of(plain), *DATA, pool=pool, **given)
    assert epochs.total == 3
    first, *others = study.trials
    assert len(first.intermediate_values) == 3
    assert [(t.value, t.intermediate_values) for t in others] == 3 * [
        (first.value, first.intermediate_values)
    ]


@oracle
@pytest.mark.parametrize("restores", [False, True])
def test_averages_best_weights_and_after_are_each_trial_s_own(restores):
    import keras

    def build():
        between = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
        return classifier(*between, optimizer=keras.optimizers.Adam(0.1, use_ema=True))

    def after(model):
        own = {"length": manyfit.current().params["epochs"], "seen": len(model.history.epoch)}
        own["last"] = model.get_metrics_result()["loss"]
        return {"draw": np.random.random(), "sum": float(model.predict(X, verbose=0).std()), **own}

    given = {"after": after, "restore_best_weights": restores, **VALIDATED}
    given["params"] = manyfit.grid(epochs=[3, 2, 4] if restores else [3, 2])
    results = here(build, *DATA, **given)
    assert all(shared(results)[1:])
    assert_same(
        results[1:], here(build, *DATA, engine="keras", **given | {"params": given["params"][1:]})
    )


@pytest.mark.soak
def test_each_fold_and_repeat_shares_with_its_own_like(fit, epochs):
    given = {"params": manyfit.grid(epochs=[1, 2]), "folds": 2, "repeats": 2}
    results = fit(epochs.of(plain), *DATA, **given)
    assert epochs.total == 2 * 2 * 2
    assert_same(results[4:], fit(plain, *DATA, epochs=2, folds=2, repeats=2))


@pytest.mark.soak
def test_equal_trials_in_one_group_train_once(epochs):
    points = manyfit.grid(lr=[0.01, 0.02], epochs=[3, 2, 4])
    results = here(epochs.of(plain), *DATA, params=points, engine="fused", **PLAIN)
    assert epochs.total == 2 * 4
    assert_as_in_keras(results[4:], plain)


@pytest.mark.soak
def test_a_later_call_goes_on_from_epochs_that_were_taken_over(epochs):
    given = {"params": manyfit.grid(unused=[1, 2]), "directory": "run", **PLAIN}
    here(plain, *DATA, epochs=2, **given)
    assert_as_in_keras(here(plain, *DATA, epochs=3, **given)[1:], plain, epochs=3)


@pytest.mark.soak
def test_a_trial_whose_files_are_gone_still_gives_its_epochs(epochs):
    points = [{"lr": 1e-4, "epochs": 1}, {"lr": 0.05, "epochs": 1}, {"lr": 1e-4, "epochs": 2}]
    results = here(epochs.of(plain), *DATA, params=points, keep_best=1)
    assert (epochs.total, results[0].model_path) == (3, None)


@pytest.mark.soak
def test_a_model_that_is_trained_in_place_gets_the_epochs_that_its_trial_took_over():
    import keras

    keras.utils.set_random_seed(0)
    first = plain()
    keras.utils.set_random_seed(0)
    second = plain()
    results = here({"first": first, "second": second}, *DATA, epochs=2)
    assert shared(results) == [False, True]
    assert_same_weights(second, first)
    assert (second.history.epoch, int(second.optimizer.iterations)) == ([0, 1], 4)


def test_only_what_is_expected_is_kept_beyond_the_spare_memory(monkeypatch):
    monkeypatch.setattr(beginnings, "_SPARE_BYTES", 250)
    kept = beginnings.Beginnings()
    for name in "abcd":
        snapshot = SerializedSnapshot(1, b"", bytes(100))
        beginning = beginnings.Beginning(name, name, name, (), snapshot, (), is_last=False)
        kept.keep(beginning, lambda each: each.identity == "a")
    assert [name for name in "abcd" if kept.longest(name, 1)] == ["a", "d"]
