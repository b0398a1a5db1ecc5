"""Products, scans and special convolutions, as rewritten on JAX, compute what its own do."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import kit

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
soak = functools.partial(pytest.param, marks=pytest.mark.soak)


@pytest.fixture(autouse=True)
def _on_jax():
    kit.only_on("jax")


def numbers(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("float32")


def rewritten_kinds(function, *arrays, derives=True):
    """Compare a result and its gradients with JAX's own, and return the actions that gave them."""
    from manyfit.training.engines.jax.passes.reading import listing_of
    from manyfit.training.engines.listings.formula import Step

    def derived(*arrays):
        if not derives:
            return jax.tree.leaves(function(*arrays))
        results, back = jax.vjp(function, *arrays)
        return jax.tree.leaves([results, back(jax.tree.map(lambda r: numbers(*r.shape), results))])

    listing = listing_of(jax.make_jaxpr(derived)(*arrays), 0, rewrites=True)
    step = Step.of(listing, None)
    got = jax.jit(lambda *given: step.formula(jnp.array(step.constants), [], given))(*arrays)
    for own, stock in zip(got, jax.jit(derived)(*arrays), strict=True):
        assert (own.shape, own.dtype) == (stock.shape, stock.dtype)
        np.testing.assert_allclose(own, stock, rtol=1e-4, atol=1e-5)
    actions = (getattr(each.action, "action", each.action) for each in listing.operations)
    return [type(action).__name__ for action in actions]


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 6, 5, 5), (3, 2, 5, 6), {"padding": "same"}),
        soak((1, 7, 6, 1), (11, 9, 1, 8), {"padding": "same"}),
        soak((2, 9, 8, 5), (3, 2, 5, 3), {"dilation_rate": 2}),
        soak((2, 5, 9, 6), (2, 3, 6, 5), {"strides": (1, 2), "padding": "same"}),
        soak((2, 4, 5, 3, 5), (3, 2, 2, 5, 6), {"padding": "same"}),
        soak((12, 40, 40, 8), (3, 3, 8, 8), {}),
    ],
)
def test_convolutions_between_few_channels(shape, kernel, options):
    arrays = np.round(2 * numbers(*shape)) / 64, numbers(*kernel)
    kinds = rewritten_kinds(functools.partial(ops.conv, **options), *arrays)
    assert {"NarrowConvolution", "NarrowKernelGradient"} <= {*kinds}


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((3, 2, 3, 32), (2, 2, 32, 33), {}),
        soak((2, 4, 4, 33), (3, 3, 33, 32), {}),
        soak((2, 1, 2, 32), (3, 3, 32, 32), {}),
        soak((1, 5, 3, 32), (3, 2, 32, 32), {"dilation_rate": 2}),
        soak((2, 2, 3, 2, 32), (2, 2, 2, 32, 32), {}),
    ],
)
def test_convolutions_over_small_images(monkeypatch, shape, kernel, options):
    monkeypatch.setattr("manyfit.training.engines.listings.rewrites.cropped._LEAST_CHANNELS", 0)
    monkeypatch.setattr("manyfit.training.engines.jax.passes.rewriting._WIDE_ONES_PAY_FROM", ())
    convolve = functools.partial(ops.conv, padding="same", **options)
    kinds = rewritten_kinds(convolve, numbers(*shape), numbers(*kernel))
    assert (kinds.count("CroppedConvolution"), kinds.count("CroppedKernelGradient")) == (2, 1)


@pytest.mark.parametrize(
    "formula",
    [
        "bsnh,bnts->btnh",
        soak("btnh,bsnh->bnts"),
        soak("btnh,nhs->bts"),
        soak("bts,h->bhst"),
        soak("bto,bot->b"),
        soak("tsb,s->bt"),
        soak("botn,nsbt->so"),
    ],
)
def test_products(formula):
    sizes = {"b": 3, "t": 7, "s": 9, "n": 2, "h": 5, "o": 1}
    arrays = [numbers(*map(sizes.get, axes)) for axes in formula.partition("-")[0].split(",")]
    arrays[0].flat[1], arrays[1].flat[2] = np.nan, np.inf
    assert "Product" in rewritten_kinds(functools.partial(jnp.einsum, formula), *arrays)


def plain(state, x, kernel, recurrent):
    state = jnp.tanh(x @ kernel + state @ recurrent)
    return state, state


def with_weights_scaled(state, x, kernel, recurrent):
    return plain(state, x, kernel * x.mean(), jnp.sin(recurrent))


def with_a_branch(state, x, kernel, recurrent):
    x = lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x[::-1])
    return plain(state, x, kernel, recurrent)[0], jnp.sort(state) @ recurrent


def with_a_state_replaced(state, x, kernel, recurrent):
    return x @ kernel, [state @ recurrent, x, recurrent, jnp.float32(2)]


def with_a_state_added_to(state, x, kernel, recurrent):
    return state + x @ kernel @ recurrent, state


def with_a_fixed_product(state, x, kernel, recurrent):
    return plain(state + recurrent[:3] @ recurrent, x, kernel, recurrent)


def with_a_scan_inside(state, x, kernel, recurrent):
    step = functools.partial(plain, kernel=recurrent, recurrent=recurrent.T)
    return lax.scan(step, state, jnp.stack([x @ kernel] * 2))


@pytest.mark.parametrize("reverse", [False, soak(True)])
@pytest.mark.parametrize(
    "cell",
    [
        plain,
        with_a_state_replaced,
        soak(with_a_fixed_product),
        *map(soak, [with_weights_scaled, with_a_branch, with_a_state_added_to, with_a_scan_inside]),
    ],
)
def test_scans(cell, reverse):
    def run(state, inputs, *weights):
        return lax.scan(lambda *given: cell(*given, *weights), state, inputs, reverse=reverse)

    arrays = numbers(3, 4), numbers(5, 3, 2), numbers(2, 4), numbers(4, 4)
    assert "Hoisted" in rewritten_kinds(run, *arrays)


def test_a_kernel_as_wide_as_a_texts_embeddings_is_not_copied_for_each_tap():
    arrays = numbers(2, 9, 64, 1), numbers(3, 64, 1, 8)
    assert "NarrowConvolution" not in rewritten_kinds(ops.conv, *arrays, derives=False)


def test_a_scan_that_saves_memory_is_left_alone():
    def run(inputs, kernel):
        return lax.scan(
            lambda state, x: (state * x, ((state * x) @ kernel).max()), inputs[0], inputs
        )

    assert "Hoisted" not in rewritten_kinds(run, numbers(4, 3, 2), numbers(2, 50), derives=False)
    assert "Hoisted" in rewritten_kinds(run, numbers(4, 3, 2), numbers(2, 5), derives=False)


def classifier(body):
    tokens = keras.Input((6,), dtype="int32")
    features = body(layers.Embedding(9, 4, mask_zero=True)(tokens))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(features))
    model.compile("sgd", kit.LOSS)
    return model


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x))
    return layers.GlobalAveragePooling1D()(layers.Dense(4, "gelu")(layers.Dense(7)(x)))


BODIES = {
    "lstm": lambda x: layers.LSTM(5, dropout=0.2, recurrent_dropout=0.2)(x),
    "gru": lambda x: layers.GRU(5)(layers.GRU(3, return_sequences=True, reset_after=False)(x)),
    "both ways": lambda x: layers.Bidirectional(layers.LSTM(3))(x),
    "cells": lambda x: layers.RNN([layers.SimpleRNNCell(3), layers.GRUCell(5)])(x),
    "attention": attention,
}


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("options", [{}, {"engine": "fused", "repeats": 2}])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.usefixtures("compiles")
def test_a_model_of_sequences_is_the_one_that_keras_trains(body, options):
    build, common = functools.partial(classifier, BODIES[body]), {"epochs": 2, "batch_size": 8}
    x, y = np.random.default_rng(0).integers(0, 9, (20, 6), "int32"), kit.Y[:20]
    trial = kit.here(build, x, y, shuffle=False, **common, **options)[-1]
    assert trial.engine != "keras"
    kit.assert_matches(trial, kit.stock(trial, build, x, y, **common))
