"""The copy of a model must be the same model: it trains to the very same history."""

import contextlib
import random
import sys

import keras
import numpy as np
import pytest
from keras import layers

from manyfit.serialization import Payload, serialize, serialize_model_without_weights

pytestmark = [pytest.mark.every_backend, pytest.mark.old_stack]

KERAS_2 = keras.__version__.startswith("2.")
BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
FACTOR = 3.0
OPTIMIZERS = (sys.modules["tensorflow"].keras if KERAS_2 else keras).optimizers


class Scale(layers.Layer):
    """Not registered, and without `get_config`."""

    def __init__(self, start):
        super().__init__()
        self.start = start

    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

    def call(self, x):
        return x * self.scale * self.start


class Tower(keras.Model):
    def __init__(self, widths):
        super().__init__()
        self.blocks = [layers.Dense(width, "tanh") for width in widths]
        self.heads = {"drop": layers.Dropout(0.3), "out": layers.Dense(1)}

    def call(self, x, training=False):
        for block in self.blocks:
            x = block(x)
        return self.heads["out"](self.heads["drop"](x, training=training))


class Halved(keras.metrics.MeanAbsoluteError):
    def result(self):
        return super().result() / 2


def quartic(y_true, y_pred):
    return (y_true - y_pred) ** 4


def train(model, epochs=2):
    # Here dropout draws from a global generator, which is no part of the model.
    if BACKEND == "torch":
        sys.modules["torch"].manual_seed(0)
    elif KERAS_2:
        sys.modules["tensorflow"].random.set_seed(0)
        model.train_function = None
    return model.fit(X, Y, batch_size=12, epochs=epochs, shuffle=False, verbose=0)


def values(variables):
    variables = variables() if callable(variables) else variables
    return [np.array(v.numpy()).tolist() for v in variables]


def trained_functional():
    offset = 0.5
    shared, frozen = layers.Dense(4, kernel_regularizer="l2"), layers.Dense(4, trainable=False)
    inputs = keras.Input((4,))
    x = layers.Lambda(lambda x: x * FACTOR + offset)(shared(shared(inputs)))
    x = layers.Dropout(0.5)(layers.BatchNormalization()(frozen(x)))
    model = keras.Model(inputs, layers.Dense(1)(Scale(np.float32(2))(x) + inputs))
    optimizer = OPTIMIZERS.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([shared.kernel])
    model.compile(optimizer, quartic, metrics=[Halved(name="halved")])
    train(model, epochs=1)
    return model


def fresh_sequential():
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Reshape((2, 2)),
            layers.GRU(3),
            layers.Dropout(0.5),
            layers.Dense(1),
        ]
    )
    schedule = OPTIMIZERS.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(OPTIMIZERS.SGD(schedule, momentum=0.9), "mse")
    return model


def subclassed():
    model = Tower([5, 3])
    model(X)
    model.compile("rmsprop", "mae")
    return model


@pytest.mark.parametrize(
    "make", [trained_functional, pytest.param(fresh_sequential, marks=pytest.mark.soak), subclassed]
)
def test_a_copy_trains_exactly_like_its_original_and_comes_back(pool, make):
    original = make()
    history = pool.apply(train, (original,))
    copy = history.model

    assert history.history == train(original).history
    assert type(copy) is type(original)
    assert values(copy.variables) == values(original.variables)
    assert values(copy.optimizer.variables) == values(original.optimizer.variables)
    assert [v.trainable for v in copy.variables] == [v.trainable for v in original.variables]
    assert train(copy, 1).history == train(original, 1).history


@pytest.mark.parametrize("family", ["layers", "optimizers", "metrics", "losses", "callbacks"])
def test_whatever_keras_can_make_from_a_few_twos_travels(family):
    """Guards against a class, perhaps of a later Keras, that holds something unforeseen."""
    home = OPTIMIZERS if family == "optimizers" else getattr(keras, family)
    made = []
    for kind in [kind for kind in vars(home).values() if isinstance(kind, type)]:
        for arguments in (), (2,), (2, 2), (0.5,):
            with contextlib.suppress(Exception):
                made.append(kind(*arguments))
                break
    assert len(made) > 8
    for original in made:
        copy = serialize(original).open()
        assert type(copy) is type(original)
        assert vars(copy).keys() == vars(original).keys()


def test_an_unbuilt_model_is_built_in_the_worker_only(pool):
    model = keras.Sequential([layers.Dense(3), layers.Dropout(0.1), Scale(2.0), layers.Dense(1)])
    model.compile("sgd", "mse")
    shapes = pool.apply(lambda: [tuple(w.shape) for w in train(model).model.weights])
    assert shapes == [(4, 3), (3,), (), (3, 1), (1,)]
    assert not model.built


def test_a_copy_saves_and_loads_like_any_model(tmp_path):
    inputs = keras.Input((4,))
    dense = layers.Dense(4)
    original = keras.Model(inputs, dense(dense(inputs)))
    copy = serialize(original).open()
    assert copy.get_config() == original.get_config()
    path = tmp_path / ("model.h5" if KERAS_2 else "model.keras")
    copy.save(path)
    np.testing.assert_array_equal(
        keras.models.load_model(path).predict_on_batch(X), original.predict_on_batch(X)
    )


def test_two_models_still_share_their_layer(pool):
    trunk = layers.Dense(2)
    a, b = (keras.Sequential([keras.Input((4,)), trunk, layers.Dense(1)]) for _ in "ab")
    assert pool.apply(lambda: a.layers[0] is b.layers[0] is trunk)


def test_a_layer_does_not_bring_along_every_model_that_uses_it():
    trunk = layers.Dense(2)
    _user = keras.Sequential([keras.Input((4,)), trunk, layers.Dense(50_000)])
    assert sum(map(len, serialize(trunk).frames)) < 50_000


def test_new_layers_do_not_take_the_names_of_those_that_arrived(pool):
    base = layers.Dense(2, name="dense")

    def extend():
        inputs = keras.Input((4,))
        return [layer.name for layer in keras.Model(inputs, layers.Dense(1)(base(inputs))).layers]

    assert pool.apply(extend)[1:] == ["dense", "dense_1"]


def test_a_deep_model_does_not_overflow_the_stack():
    inputs = x = keras.Input((4,))
    for _ in range(150):
        x = layers.ReLU()(x)
    copy = serialize(keras.Model(inputs, x)).open()
    np.testing.assert_array_equal(copy.predict_on_batch(X), np.maximum(X, 0))


def test_serializing_and_opening_draw_no_random_numbers():
    model = fresh_sequential()
    before = random.getstate(), np.random.get_state()[1:3]
    payload = serialize({"model": model})
    payload.open()
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)
    assert payload.holds_keras
    assert not serialize(X).holds_keras


def test_a_model_without_its_weights_is_small_and_takes_them_back(tmp_path):
    model = Tower([300, 300])
    model.compile("adam", quartic)
    train(model, 1)
    model.save_weights(path := str(tmp_path / ("weights" if KERAS_2 else "model.weights.h5")))
    frames = serialize_model_without_weights(model).frames
    assert sum(map(len, frames)) < 150_000  # One of its matrices takes 360,000.

    copy = Payload(frames).open()
    copy.load_weights(path)
    assert values(copy.weights) == values(model.weights)
    assert values(copy.optimizer.variables) == values(model.optimizer.variables)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow's models take strings.")
def test_a_vocabulary_travels_with_its_layer(pool):
    vectorize = layers.TextVectorization()
    vectorize.adapt(["a a a b b c"])
    assert pool.apply(lambda: vectorize(["c a z"]).numpy().tolist()) == [[4, 2, 1]]


@pytest.mark.skipif(KERAS_2, reason="tests/jobs covers TensorFlow's tensors.")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_a_tensor_goes_both_ways(pool, dtype):
    tensor = keras.ops.cast(keras.ops.transpose(keras.ops.array([[0, 1], [2, 3]])), dtype)
    back = pool.apply(lambda: keras.ops.transpose(tensor))
    assert keras.ops.is_tensor(back)
    assert back.dtype == tensor.dtype
    expected = np.array([[0, 1], [2, 3]]).astype("bool" if dtype == "bool" else "int32")
    np.testing.assert_array_equal(
        keras.ops.convert_to_numpy(keras.ops.cast(back, "int32")), expected
    )


@pytest.mark.skipif(BACKEND != "torch", reason="The others place their variables themselves.")
def test_on_pytorch_a_copy_moves_to_the_device_that_keras_has_where_it_arrives(monkeypatch):
    import torch

    payload = serialize(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    backend = keras.Variable._initialize.__globals__
    monkeypatch.setitem(backend, "get_device", lambda: torch.float64)  # `to` takes either.
    assert [weight._value.dtype for weight in payload.open().weights] == [torch.float64] * 2


def test_an_operation_of_tensorflow_travels_by_its_public_name():
    if BACKEND != "tensorflow":
        pytest.skip("only on tensorflow")
    import tensorflow as tf

    for operation in tf.io.decode_jpeg, tf.reduce_mean, tf.compat.v1.reduce_mean:
        assert serialize(operation).open() is operation
