"""Trials of other widths, rates and last batches run one program, and each is its own model."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers, regularizers

import kit
from kit import VALIDATION, X, Y

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]

#: TensorFlow gives an epoch of three steps no XLA.
here = functools.partial(kit.here, shuffle=False, tuning={"steps_to_replay_for_xla": 2})
OPTIONS = {"epochs": 2, "validation_data": VALIDATION}


@pytest.fixture(autouse=True)
def _pytorch_compiles_nothing():
    kit.only_on("jax", "tensorflow")


@pytest.fixture
def compilations():
    from manyfit.training.engines.programs import programs

    before = programs.compilations
    return lambda: programs.compilations - before


def network(body, optimizer="sgd"):
    model = keras.Sequential([keras.Input((6,)), *body, layers.Dense(3, "softmax")])
    model.compile(optimizer, kit.LOSS, metrics=["accuracy"])
    return model


def regularized(first, second, c):
    """A sigmoid is not 0 in the padding, and an L1 penalty has a gradient there."""
    penalties = {
        "kernel_regularizer": regularizers.L1L2(c / 30, c / 9),
        "activity_regularizer": "l2",
    }
    body = [
        layers.Dense(
            first, "sigmoid", kernel_constraint=keras.constraints.MaxNorm(0.9), **penalties
        ),
        layers.BatchNormalization(momentum=1 - c),
        layers.Dropout(c),
        layers.Dense(second, "softplus"),
        layers.LayerNormalization(),
        layers.Dropout(c),
    ]
    return network(body, optimizers.SGD(0.05, momentum=0.8, global_clipnorm=2 * c))


def test_widths_rates_and_last_batches_share_two_programs(compilations):
    # A width may equal the rows of a batch, the features, the other width, or the padded size.
    sizes = [(9, 20, 0.3), (32, 6, 0.15), (128, 128, 0.4)]
    points = [dict(zip(("first", "second", "c"), each, strict=True)) for each in sizes]
    trials = here(regularized, X, Y, params=points, **OPTIONS)
    assert compilations() == 2
    assert all("padded to share its program" in trial.engine_reason for trial in trials)
    for trial in trials[1:]:
        build = functools.partial(regularized, **trial.params)
        kit.assert_matches(trial, kit.stock(trial, build, **OPTIONS))


class Apply(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, inputs):
        return self.function(inputs)


#: With whether the width can be padded.
ALONG_THE_WIDTH = {
    "maximum": (lambda h: h / ops.max(h - 9, axis=-1, keepdims=True), True),
    "minimum": (lambda h: h * ops.min(h + 2, axis=-1, keepdims=True), True),
    "NaN in the padding": (lambda h: ops.log(ops.square(h)) * h / 9, True),
    "rows against rows": (lambda h: ops.matmul(ops.matmul(h, ops.transpose(h)), h) / 99, True),
    "size as a number": (lambda h: h * h.shape[-1] ** -0.5, True),
    "flip": (lambda h: ops.concatenate([h[:, 1:], h[:, :1]], axis=-1), False),
    "a constant for each unit": (lambda h: h * np.arange(h.shape[-1], dtype="float32"), False),
    "reshaping": (lambda h: ops.reshape(ops.transpose(h), (-1, h.shape[-1])), False),
}


@pytest.mark.oracle
@pytest.mark.parametrize("name", ALONG_THE_WIDTH)
def test_a_layer_of_the_users_sees_no_padding(name):
    function, can_be_padded = ALONG_THE_WIDTH[name]

    def build(width):
        return network([layers.Dense(width, "tanh"), Apply(function)])

    trial = here(build, X, Y, params=[{"width": 5}, {"width": 11}])[1]
    assert ("padded" in trial.engine_reason) == can_be_padded, trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, lambda: build(11)))


def test_each_elementwise_activation_is_padded():
    """A framework's release may compute one by an operation that the padding does not know."""
    others = {"deserialize", "get", "serialize", "threshold"}
    others |= {"glu", "log_softmax", "softmax", "sparsemax"}  # These mix the units.
    names = [name for name in dir(keras.activations) if name[0] != "_" and name not in others]

    def build():
        def all_of_them(h):
            return sum(keras.activations.get(name)(h) for name in names) / len(names)

        return network([layers.Dense(11), Apply(all_of_them)])

    (trial,) = here(build, X, Y)
    assert "padded" in trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, build))


@pytest.mark.soak
@pytest.mark.parametrize("optimizer", ["adafactor", "lamb", "ftrl"])
def test_an_optimizer_that_reduces_over_a_weight_sees_no_padding(optimizer):
    def build():
        return network([layers.Dense(7, "sigmoid"), layers.Dense(5, "softmax")], optimizer)

    (trial,) = here(build, X, Y, epochs=2)
    kit.assert_matches(trial, kit.stock(trial, build, epochs=2))


@pytest.mark.soak
def test_a_stack_holds_members_of_several_widths():
    def build(fraction):
        return network([layers.Dense(int(40 * fraction), "sigmoid"), layers.Dropout(fraction)])

    points = [{"fraction": 0.2}, {"fraction": 0.45}]
    for trial in here(build, X, Y, params=points, engine="fused", **OPTIONS):
        assert trial.engine_reason.startswith("stacked")
        alone = functools.partial(build, **trial.params)
        kit.assert_matches(trial, kit.stock(trial, alone, **OPTIONS))


def test_trials_with_one_seed_draw_their_masks_once(monkeypatch):
    from manyfit.training.engines.listings import draws

    monkeypatch.setattr(draws, "_kept", draws._Kept())
    here(kit.mlp, X, Y, seed=3)
    drawn = len(draws._kept)
    here(kit.mlp, X, Y, seed=3, params=[{"dropout": 0.4}])
    assert len(draws._kept) == drawn > 0
    monkeypatch.setattr(draws, "_MOST_BYTES_KEPT", draws._kept.size)
    (trial,) = here(kit.mlp, X, Y, seed=4, epochs=2)
    assert draws._kept.size <= draws._MOST_BYTES_KEPT
    kit.assert_matches(trial, kit.stock(trial, kit.mlp, epochs=2))


def test_first_weights_are_keras_own_and_a_new_shape_compiles_nothing(caplog):
    kit.only_on("jax")
    import jax

    from manyfit.training.engines.jax.initializers import without_compiling

    def weights(shape):
        names = "GlorotUniform", "HeNormal", "RandomNormal"
        drawn = [getattr(keras.initializers, name)(seed=5)(shape) for name in names]
        return [*drawn, keras.initializers.Zeros()(shape), keras.initializers.Ones()(shape)]

    with without_compiling():
        weights((2, 3))
        with jax.log_compiles():
            got = weights((37, 53))
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        np.testing.assert_array_equal(got, weights((37, 53)))
    assert "Compiling" in caplog.text
