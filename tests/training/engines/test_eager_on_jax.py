"""A model that Keras runs eagerly on JAX for an image layer is compiled, where that is the same."""

import keras
import numpy as np
import pytest

import kit
from kit import X, Y, here

pytestmark = pytest.mark.usefixtures("compiles")

PICTURES = X[:16, None, :, None] * X[:16, :, None, None], Y[:16]
OPTIONS = {"epochs": 2, "batch_size": 8}


@pytest.fixture(autouse=True)
def _on_jax():
    kit.only_on("jax")


def cropping(*between, **compile_options):
    layers = [keras.layers.RandomCrop(4, 4), keras.layers.GlobalMaxPooling2D(), *between]
    model = keras.Sequential([keras.Input((6, 6, 1)), *layers, keras.layers.Dense(3, "softmax")])
    model.compile("sgd", kit.LOSS, **compile_options)
    return model


class Scale(keras.layers.Layer):
    factor = 1.0

    def call(self, inputs, training=False):
        return inputs * self.next_factor() if training else inputs

    def next_factor(self):
        return self.factor


class Counting(Scale):
    def next_factor(self):
        self.factor = self.factor * 0.9
        return self.factor


class Drawing(Scale):
    def next_factor(self):
        return np.random.uniform()


def test_what_a_callback_changes_counts_as_it_does_eagerly():
    def build():
        return cropping(Scale())

    class Shrink(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.layers[2].factor = 0.5

    options = OPTIONS | {"callbacks": [Shrink()]}
    (trial,) = here(build, *PICTURES, shuffle=False, **options)
    assert trial.engine == "compiled", trial.engine_reason
    wanted = kit.stock(trial, build, *PICTURES, **options)
    assert not wanted.jit_compile
    kit.assert_same_history(trial.history, wanted.history.history)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: cropping(Counting()), "its step changes `factor`"),
        (lambda: cropping(Drawing()), "its step draws a random number in Python"),
        (lambda: cropping(jit_compile=False), "`jit_compile=False`"),
    ],
    ids=["a counter", "a draw", "the user's wish"],
)
def test_it_stays_eager_where_that_matters(build, reason):
    (trial,) = here(build, *PICTURES, shuffle=False, **OPTIONS)
    assert trial.engine == "keras"
    assert reason in trial.engine_reason
    wanted = kit.stock(trial, build, *PICTURES, **OPTIONS)
    kit.assert_same_history(trial.history, wanted.history.history)


def test_it_stays_eager_if_the_compiled_step_gives_another_result():
    class Moody(Scale):
        def call(self, inputs):
            import jax

            is_compiled = isinstance(jax.numpy.add(1, 1), jax.core.Tracer)
            return inputs * (2 if is_compiled else 1)

    (trial,) = here(lambda: cropping(Moody()), *PICTURES, **OPTIONS)
    assert "a compiled step gave another result" in trial.engine_reason
