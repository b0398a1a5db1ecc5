"""Recurrent layers, attention and embeddings under XLA are what TensorFlow's own kernels make."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import kit

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.usefixtures("compiles"),
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
]
soak = functools.partial(pytest.param, marks=pytest.mark.soak)

#: Tokens, which repeat. A 0 may be masked, also in the middle of a row or in all of it.
X, Y = np.random.default_rng(0).integers(7, size=(20, 5), dtype="int32"), kit.Y[:20]
X[3] = 0
OPTIONS = {"epochs": 2, "batch_size": 5}
here = functools.partial(kit.here, shuffle=False, tuning={"steps_to_replay_for_xla": 0})


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The kind of trace that has taken each call's steps."""
    kit.only_on("tensorflow")
    from manyfit.training.engines import programs, recall, tensorflow

    if not tensorflow.passes.rewriting.are_available():
        pytest.skip("This TensorFlow keeps its own kernels.")

    def run(trace, stock, *given):
        seen.add(type(trace).__name__)
        return stock(trace, *given)

    seen = set()
    for kind in (tensorflow.FormulaTrace, tensorflow.GraphTrace):
        monkeypatch.setattr(kind, "run", functools.partialmethod(run, kind.run))
    for owner in (programs.programs, recall):
        monkeypatch.setattr(owner, "_kept", type(owner._kept)())
    return seen


def reader(body, *, masks=False, dtype="int32", **compile_options):
    def build():
        tokens = keras.Input(X.shape[1:], dtype=dtype)
        features = body(layers.Embedding(7, 3, mask_zero=masks)(tokens))
        model = keras.Model(tokens, layers.Dense(3, "softmax")(features))
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), kit.LOSS, **compile_options)
        return model

    return build


def mean(x):
    return layers.GlobalAveragePooling1D()(x)


def two_ways(x):
    return layers.Bidirectional(layers.GRU(2, dropout=0.3))(
        layers.LSTM(3, return_sequences=True)(x)
    )


def encoder_and_decoder(x):
    _, *state = layers.LSTM(3, return_state=True)(x)
    return mean(layers.LSTM(3, return_sequences=True)(x, initial_state=state))


def attention(x):
    return mean(x + layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x, use_causal_mask=True))


BODIES = {
    "lstm": lambda x: layers.LSTM(3, dropout=0.3)(x),
    "recurrent dropout": lambda x: layers.LSTM(2, recurrent_dropout=0.3)(x),
    "gru": lambda x: layers.GRU(4, reset_after=False, go_backwards=True)(x),
    "simple": lambda x: mean(layers.SimpleRNN(5, return_sequences=True)(x)),
    "cells": lambda x: layers.RNN([layers.LSTMCell(2), layers.GRUCell(3)])(x),
    "one round": lambda x: layers.LSTM(1)(x[:, :1]),
    "two ways": two_ways,
    "encoder and decoder": encoder_and_decoder,
    "attention": attention,
    "mean": mean,
}


@pytest.mark.parametrize("masks", [True, soak(False)])
@pytest.mark.parametrize("name", [name if name == "lstm" else soak(name) for name in BODIES])
def test_the_model_is_the_one_that_keras_trains(programs, name, masks):
    build = reader(BODIES[name], masks=masks)
    (trial,) = here(build, X, Y, **OPTIONS)
    assert programs == {"FormulaTrace"}
    kit.assert_matches(trial, kit.stock(trial, build, X, Y, **OPTIONS))


@pytest.mark.soak
@pytest.mark.parametrize("xla", ["auto", True])
@pytest.mark.parametrize("name", ["simple", "attention", "mean"])
def test_a_group_with_a_last_batch_and_a_validation(name, xla):
    build = reader(BODIES[name], jit_compile=xla)
    options = {"epochs": 2, "batch_size": 8, "validation_data": (X[:11], Y[:11])}
    trial = here(build, X, Y, engine="fused", repeats=2, **options)[-1]
    kit.assert_matches(trial, kit.stock(trial, build, X, Y, **options))


@pytest.mark.parametrize("token", [np.nan, soak(7), soak(-8)])
def test_a_token_out_of_range_raises_as_in_keras(programs, token):
    with pytest.raises(Exception, match=r"is not in \[0, 7\)"):
        here(
            reader(mean, dtype="float32"),
            np.where(X == 4, token, X).astype("float32"),
            Y,
            **OPTIONS,
        )
    assert "FormulaTrace" in programs


@pytest.mark.soak
def test_a_padded_head_does_not_have_a_long_graph_compiled_for_a_short_epoch(programs):
    build = reader(lambda x: layers.Dense(10)(layers.LSTM(3, unroll=True)(ops.tile(x, (1, 6, 1)))))
    kit.here(build, X, Y, batch_size=1)
    assert programs == {"GraphTrace"}


class Halving(layers.Layer):
    """The number of its rounds depends on the data."""

    def call(self, x):
        return ops.while_loop(lambda x: ops.max(x) > 0.01, lambda x: [x / 2], [x])[0]

    def compute_output_shape(self, shape):
        return shape


class Weighing(Halving):
    """Its rounds compute with their number."""

    def call(self, x):
        return ops.fori_loop(0, 3, lambda n, x: ops.sin(x) + ops.cast(n, "float32") * x, x)


@pytest.mark.parametrize("layer", [soak(Halving), soak(Weighing)])
def test_other_loops_keep_the_plain_graph(programs, layer):
    build = reader(lambda x: layer()(mean(x)))
    (trial,) = here(build, X, Y, **OPTIONS)
    assert programs == {"GraphTrace"}
    kit.assert_matches(trial, kit.stock(trial, build, X, Y, **OPTIONS))


@pytest.mark.soak
def test_an_equal_model_takes_the_plain_graph_while_a_program_keeps_it(monkeypatch):
    from manyfit.training.engines.programs import programs
    from manyfit.training.engines.tensorflow.graph_trace import TracedStep

    def of(*given):
        traced.append(weakref.ref((step := stock(*given)).function))
        return step

    traced, stock = [], TracedStep.of
    monkeypatch.setattr(TracedStep, "of", of)
    build = reader(mean, jit_compile=False)
    trial = here(lambda n: build(), X, Y, params=[{"n": n} for n in range(4)], **OPTIONS)[-1]
    assert len(traced) <= 2  # The first trace may import a module of Keras.
    kit.assert_matches(trial, kit.stock(trial, build, X, Y, **OPTIONS))
    programs._kept.clear()
    gc.collect()
    assert not any(step() for step in traced)
