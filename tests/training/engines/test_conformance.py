"""Each engine trains stock Keras's model on each kind of data, with each kind of callback."""

import functools

import keras
import pytest

import kit
import manyfit
from kit import X, Y, mlp

pytestmark = pytest.mark.every_backend

VALIDATION = X[64:], Y[64:]


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index * 16 :][:16], Y[index * 16 :][:16]


class StopInTheSecondEpoch(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = int(self.model.optimizer.iterations) == 6


#: For each implementation of `Batches`: the data that manyfit gets, and that Keras gets.
DATA = {
    "arrays": lambda: [(X[:64], Y[:64])] * 2,
    "stream": lambda: [(Batches(), None), (Batches(), None)],
    "own data set": lambda: [(lambda: Batches(), None), (Batches(), None)],
}
CALLBACKS = {
    "none": list,
    "between epochs": lambda: [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping("loss", min_delta=9, patience=2, restore_best_weights=True),
    ],
    "between batches": lambda: [StopInTheSecondEpoch()],
}


@pytest.mark.oracle
@pytest.mark.parametrize("callbacks", CALLBACKS)
@pytest.mark.parametrize("data", DATA)
def test_every_engine_trains_the_model_that_keras_trains(data, callbacks):
    options = {"epochs": 4, "validation_data": VALIDATION}
    options |= {"batch_size": 16} if data == "arrays" else {}
    can_group = data != "own data set" and callbacks != "between batches"
    names = {"keras": "keras", "auto": "compiled", "fused": "fused" if can_group else "compiled"}
    names |= {"auto": "fused"} if (data, callbacks) == ("stream", "none") else {}

    @functools.cache
    def oracle(seed):
        keras.utils.set_random_seed(seed)
        model = mlp()
        model.fit(
            *DATA[data]()[1], callbacks=CALLBACKS[callbacks](), shuffle=False, verbose=0, **options
        )
        return model

    for engine, name in names.items():
        points = manyfit.grid(lr=[0.1, 0.01])
        given = {"callbacks": CALLBACKS[callbacks](), "engine": engine, "shuffle": False}
        last = kit.here(mlp, *DATA[data]()[0], params=points, **given, **options)[-1]
        assert last.engine == (name if kit.fast_engine() == "compiled" else "keras"), (
            last.engine_reason
        )
        assert last.engine_reason
        kit.assert_matches(last, oracle(last.seed))


ON_A_NEWER_KERAS = {"tuning": {"tested_keras": (3, 0)}, "shuffle": False}


@pytest.mark.usefixtures("compiles")
@pytest.mark.parametrize("data", ["arrays", "stream"])
def test_a_newer_keras_with_the_same_loop_keeps_the_compiled_engine_and_its_result(data):
    options = {"epochs": 2, "validation_data": (X[:32], Y[:32])}
    (trial,) = kit.here(mlp, *DATA[data]()[0], **ON_A_NEWER_KERAS, **options)
    assert trial.engine == "compiled", trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, mlp, *DATA[data]()[1], **options))


@pytest.mark.usefixtures("compiles")
@pytest.mark.parametrize("data", ["arrays", "own data set"])
def test_what_a_newer_keras_adds_to_its_loop_is_not_ignored(monkeypatch, data):
    stock_fit = keras.Model.fit

    @functools.wraps(stock_fit)
    def fit_that_warms_up(model, *given, **named):
        model.optimizer.learning_rate = model.optimizer.learning_rate.numpy() / 4
        return stock_fit(model, *given, **named)

    monkeypatch.setattr(keras.Model, "fit", fit_that_warms_up)
    (trial,) = kit.here(mlp, *DATA[data]()[0], epochs=2, **ON_A_NEWER_KERAS)
    assert trial.engine == "keras"
    assert "is newer than this manyfit" in trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, mlp, *DATA[data]()[1], epochs=2))
