"""A parameter goes to whoever names it."""

import os
import random
from pathlib import Path

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, assert_matches, mlp, stock

pytestmark = pytest.mark.old_stack


def steps_taken(model):
    return {"steps": int(model.optimizer.iterations.numpy())}


def test_parameters_reach_the_builder_and_fits_own_arguments(fit):
    def after(model):
        return {**steps_taken(model), "rate": float(model.optimizer.learning_rate.numpy())}

    points = manyfit.grid(lr=[0.5], batch_size=np.array([10, 35]), epochs=[1, 3])
    results = fit(mlp, X, Y, params=iter(points), epochs=9, after=after)
    assert [trial.params for trial in results] == points
    assert [trial.metrics["steps"] for trial in results] == [7, 21, 2, 6]
    assert {trial.metrics["rate"] for trial in results} == {0.5}


def test_a_model_per_shop_on_one_copy(fit, tmp_path):
    shop_of_row = np.arange(len(X)) % 2
    results = fit(
        mlp,
        X,
        Y,
        params=manyfit.grid(shop=[0, 1]),
        rows=lambda shop: np.flatnonzero(shop_of_row == shop),
        callbacks=lambda shop: [keras.callbacks.CSVLogger(f"{shop}.csv")],
        validation_split=0.2,
        shuffle=False,
        epochs=2,
    )
    for shop, trial in enumerate(results):
        rows = shop_of_row == shop
        assert_matches(trial, stock(trial, mlp, X[rows], Y[rows], validation_split=0.2, epochs=2))
        assert len((tmp_path / f"{shop}.csv").read_text().split()) == 3


def test_functions_in_place_of_data_run_in_the_worker(fit):
    caller = os.getpid()

    def x(scale):
        assert os.getpid() != caller
        random.random()  # Which must not change the model that is built afterwards.
        return X * scale

    (trial,) = fit(
        mlp,
        x,
        lambda: Y,
        validation_data=lambda scale: (VALIDATION[0] * scale, VALIDATION[1]),
        params=[{"scale": 3.0}],
        shuffle=False,
    )
    validation = (VALIDATION[0] * 3, VALIDATION[1])
    assert_matches(trial, stock(trial, mlp, X * 3, validation_data=validation))


def test_the_builder_gets_values_as_given_and_each_has_its_own_name_and_folder(fit):
    values = [1, 1.0, "1", True, None, np.float32(0.5), (1, 2), len, "a/b", "A/b", "x" * 500]

    def build(value, **others):
        assert others == {"other": 0}
        return mlp()

    def after(model, value):
        return {"seen": repr(value)}

    points = manyfit.grid(value=values, other=[0], epochs=[0])
    results = fit(build, X, Y, params=points, after=after)
    assert [trial.metrics["seen"] for trial in results] == [repr(value) for value in values]
    assert len({trial.name for trial in results}) == len(values)
    assert len({trial.directory.name.lower() for trial in results}) == len(values)
    assert {trial.directory.parent for trial in results} == {results.directory / "trials"}


def test_points_are_compared_on_equal_luck(fit):
    results = fit(mlp, X, Y, params=manyfit.grid(lr=[0.1, 0.01]), repeats=2, seed=5)
    assert [trial.name for trial in results][:2] == ["lr=0.1,repeat=0", "lr=0.1,repeat=1"]
    seeds = [trial.seed for trial in results]
    assert seeds[:2] == seeds[2:]
    assert seeds[0] == 5 != seeds[1]
    assert results[0].history != results[1].history


def test_running_code_knows_its_trial(fit):
    def build(lr):
        here = manyfit.current()
        (here.directory / "note").write_text(f"{here.name} {here.params} {here.devices}")
        return mlp(lr)

    (trial,) = fit(build, X, Y, params=[{"lr": 0.1}])
    assert (trial.directory / "note").read_text() == "lr=0.1 {'lr': 0.1} ('cpu',)"
    assert trial.device == "cpu"
    assert manyfit.current().params is None


def test_callbacks_given_for_all_share_no_state_and_no_file(fit):
    class Count(keras.callbacks.Callback):
        epochs = 0

        def on_epoch_end(self, epoch, logs):
            self.epochs += 1
            logs["count"] = self.epochs

    name = "best.keras" if hasattr(keras, "ops") else "best.h5"
    callbacks = [Count(), keras.callbacks.ModelCheckpoint(name)]
    for where in ({}, {"pool": None, "processes": 0}):
        results = fit(mlp, X, Y, repeats=3, epochs=2, callbacks=callbacks, **where)
        for trial in results:
            assert trial.history["count"] == [1, 2]
            saved = keras.models.load_model(trial.directory / name)
            kit.assert_same_weights(saved, trial.load_model())
    assert not Path(name).exists()


def test_without_processes_it_trains_in_the_caller_and_leaves_its_state_alone():
    seen = []

    def build():
        seen.append(os.getpid())
        return mlp()

    state = random.getstate()
    (trial,) = manyfit.fit(build, X, Y, processes=0, verbose=0, shuffle=False)
    assert seen == [os.getpid()]
    assert random.getstate() == state
    assert_matches(trial, stock(trial, mlp))


def test_without_processes_the_first_error_is_raised_at_once_as_itself():
    built, error = [], KeyError("broken")

    def build(lr):
        built.append(lr)
        raise error

    with pytest.raises(KeyError) as caught:
        manyfit.fit(build, X, Y, params=manyfit.grid(lr=[1, 2]), processes=0, verbose=0)
    assert caught.value is error
    assert built == [1]


def test_a_callback_stays_connected_to_what_it_steers(fit):
    class Freeze(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.optimizer.learning_rate = 0.0

    model, freeze = mlp(), Freeze()
    freeze.optimizer, before = model.optimizer, model.get_weights()
    fit(model, X, Y, callbacks=[freeze])
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


def test_two_loggers_with_one_file_name_keep_two_files(fit):
    loggers = [keras.callbacks.CSVLogger(path) for path in ("a/log.csv", "../b/log.csv")]
    for trial in fit(mlp, X, Y, repeats=2, callbacks=loggers):
        assert sorted(path.parent.name for path in trial.directory.rglob("log.csv")) == ["a", "b"]
