"""Generated models, optimizers, metrics and arguments of `fit`: every engine matches the oracle."""

import random

import keras
import numpy as np
import pytest
from keras import layers, metrics, optimizers, regularizers

import kit
from kit import VALIDATION, X, Y


class Counting(layers.Layer):
    """Its state changes with every step, and changes its output."""

    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.calls.assign_add(1.0)
        return inputs + 0.01 * self.calls


class TwoSteps(keras.Sequential):
    def train_step(self, *state_and_data):
        first = super().train_step(*state_and_data)
        if keras.backend.backend() == "jax":
            state_and_data = first[1], state_and_data[1]
        return super().train_step(*state_and_data)


class Cooling(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.layers[0].bias.assign(keras.ops.zeros(8))


def sequence(layer):
    return [layers.Reshape((4, 2)), layer, layers.Flatten(), layers.Dense(8)]


#: Each keeps eight features, and takes the fraction that the sweep varies.
BLOCKS = [
    lambda c: [layers.Dropout(c)],
    lambda c: [layers.Dense(8, "gelu", kernel_regularizer=regularizers.L1L2(c / 50, c / 9))],
    lambda c: [layers.BatchNormalization(momentum=1 - c)],
    lambda c: [layers.LayerNormalization(), layers.LeakyReLU(c)],
    lambda c: [layers.GaussianNoise(c)],
    lambda c: [layers.Dense(8, "sigmoid", trainable=False), Counting()],
    lambda c: sequence(layers.Conv1D(2, 2, activation="elu")),
    lambda c: sequence(layers.LSTM(2, dropout=c)),
]
OPTIMIZERS = [
    lambda c: optimizers.SGD(c / 5, momentum=c, nesterov=True),
    lambda c: optimizers.Adam(0.01, beta_1=1 - c, amsgrad=True, epsilon=1e-3),
    lambda c: optimizers.AdamW(c / 20, weight_decay=c, global_clipnorm=c, epsilon=1e-3),
    lambda c: optimizers.RMSprop(optimizers.schedules.CosineDecay(c / 20, 5), epsilon=1e-3),
    lambda c: optimizers.Adagrad(c / 5, use_ema=True, ema_momentum=c),
    lambda c: optimizers.SGD(c / 5, gradient_accumulation_steps=2),
]
ACCUMULATING = OPTIMIZERS[5]
METRICS = [
    dict,
    lambda: {"metrics": ["accuracy"]},
    lambda: {"weighted_metrics": [metrics.SparseTopKCategoricalAccuracy(2)]},
    lambda: {"metrics": [metrics.SparseCategoricalCrossentropy()], "steps_per_execution": 2},
]
ARGUMENTS = [
    {},
    {"validation_split": 0.2, "batch_size": 14},
    {"validation_data": VALIDATION, "validation_freq": 2, "validation_batch_size": 20},
    {"class_weight": {0: 2.0, 2: 0.5}, "batch_size": 35},
    {"sample_weight": np.linspace(0, 2, len(X), dtype="float32"), "initial_epoch": 1},
]
ODDITIES = [None, "train_step", "mixed precision", "per batch"]
AS_IF_LONG = {"steps_to_replay_for_xla": 2, "steps_to_hide_unoptimized": 2}


@pytest.mark.every_backend
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.oracle) for n in range(1, 8))]
)
@pytest.mark.usefixtures("compiles")
def test_every_engine_matches_the_oracle_or_says_why_it_is_keras(seed):
    draw = random.Random(seed)
    blocks, optimizer = draw.sample(BLOCKS, 2), draw.choice(OPTIMIZERS)
    compiling, options = draw.choice(METRICS), {"epochs": 3, **draw.choice(ARGUMENTS)}
    oddity = ODDITIES[seed % len(ODDITIES)]
    options["callbacks"] = [Cooling()] * (oddity == "per batch")

    def build(c=0.3, bias=0.0):
        policy = "mixed_float16" if oddity == "mixed precision" else "float32"
        body = [layers.Dense(8, "tanh", dtype=policy), *(n for b in blocks for n in b(c))]
        kind = TwoSteps if oddity == "train_step" else keras.Sequential
        model = kind([keras.Input((6,)), *body, layers.Dense(3, "softmax")])
        model.layers[-1].bias.assign([bias, 0.0, 0.0])
        chosen = optimizer(c)
        if oddity == "mixed precision":
            chosen = optimizers.LossScaleOptimizer(chosen, initial_scale=2.0**10)
        model.compile(chosen, kit.LOSS, **compiling())
        return model

    def sweep(engine, *others):
        own = {"params": [*others, {"c": 0.3}], "engine": engine, "seed": seed}
        return kit.here(build, X, Y, shuffle=False, tuning=AS_IF_LONG, **own, **options)[-1]

    trials = [sweep("auto")]
    if trials[0].engine != "keras" and oddity != "per batch":
        # Another constant is another program, but on JAX outside a branch.
        others = [{"c": 0.2, "bias": 0.0}] * (kit.backend() == "jax")
        others += [{"c": 0.3, "bias": 0.5}]
        trials.append(sweep("fused", *others))
        assert trials[1].engine == "fused"
    wanted = kit.stock(trials[0], build, **options)
    tolerance = 1e-3 if oddity == "mixed precision" else 2e-5
    # On PyTorch a branch on a tensor runs in Python in every step.
    needs_python = oddity == "mixed precision" or optimizer is ACCUMULATING
    is_stock = kit.backend() == "torch" and needs_python
    for trial in trials:
        assert (trial.engine == "keras") == is_stock, trial.engine_reason
        assert trial.engine_reason
        assert trial.history.keys() == wanted.history.history.keys()
        for name, values in wanted.history.history.items():
            np.testing.assert_allclose(trial.history[name], values, atol=tolerance, err_msg=name)
        for got, weight in zip(trial.load_model().get_weights(), wanted.get_weights(), strict=True):
            np.testing.assert_allclose(got, weight, atol=tolerance)
