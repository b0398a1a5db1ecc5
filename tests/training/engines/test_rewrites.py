"""A rewritten convolution or pooling computes what the backend's own does, and so its gradients."""

import functools
import itertools
import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import kit

pytestmark = pytest.mark.every_backend
soak = functools.partial(pytest.param, marks=pytest.mark.soak)


@pytest.fixture(autouse=True)
def _pytorch_has_no_listing():
    kit.only_on("jax", "tensorflow")


def numbers(*shape, seed=0):
    """Small whole numbers, which tie often, and whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype("float32")


def both_ways(function, *arrays):
    """Return a result and its gradients, by the backend and as rewritten, and what is left over."""
    from manyfit.training.engines.listings.formula import Step

    if kit.backend() == "jax":
        import jax

        from manyfit.training.engines.jax.passes.reading import listing_of

        def derived(*arrays):
            result, back = jax.vjp(function, *arrays)
            return [result, *back(numbers(*result.shape, seed=1))]

        stock, compiled = jax.jit(derived), jax.jit
        listing = listing_of(jax.make_jaxpr(derived)(*arrays), 0, rewrites=True)
        names = [
            op.action.primitive.name for op in listing.operations if hasattr(op.action, "primitive")
        ]
    else:
        import tensorflow as tf

        from manyfit.training.engines.tensorflow.passes.reading import listing_of

        def derived(*arrays):
            result = function(*arrays)
            return [result, *tf.gradients(result, arrays, numbers(*result.shape, seed=1))]

        stock = tf.function(derived, autograph=False).get_concrete_function(
            *map(tf.constant, arrays)
        )
        compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
        listing = listing_of(stock, as_without_xla=True, rewrites=True)
        names = [getattr(op.action, "type", "") for op in listing.operations]
    step, tensors = Step.of(listing, None), [*map(ops.convert_to_tensor, arrays)]
    wanted = stock(*tensors)
    got = compiled(lambda *given: step.formula(ops.array(step.constants), [], given))(*tensors)
    marks = "conv_general", "window", "scatter", "Conv2", "Pool"
    return got[: len(wanted)], wanted, [n for n in names if any(mark in n for mark in marks)]


def assert_rewritten(function, *arrays, entirely=True):
    got, wanted, left = both_ways(function, *arrays)
    assert not (entirely and left)
    for own, stock in zip(got, wanted, strict=True):
        assert (own.shape, own.dtype) == (stock.shape, stock.dtype)
        np.testing.assert_allclose(own, stock, rtol=1e-5, atol=1e-5)
    return left


@pytest.mark.parametrize(
    ("shape", "size", "strides", "padding"),
    [
        ((2, 7, 6, 3), (3, 2), (2, 2), "same"),
        soak((2, 7, 5, 3), 2, 2, "valid"),
        soak((2, 8, 7, 1), 2, 3, "same"),
        soak((1, 6, 6, 2), 5, 1, "same"),
        soak((3, 9, 2), 3, 2, "valid"),
    ],
)
@pytest.mark.parametrize("pool", ["max_pool", soak("average_pool")])
def test_pooling_with_ties(pool, shape, size, strides, padding):
    assert_rewritten(lambda x: getattr(ops, pool)(x, size, strides, padding), numbers(*shape))


@pytest.mark.soak
def test_max_pooling_of_what_is_not_finite():
    x = numbers(4, 6, 6, 2)
    x[x == 2], x[x < 0] = np.inf, -np.inf
    x[0][x[0] == 1] = np.nan
    if kit.backend() != "jax":  # TensorFlow's kernels differ about a window without a number.
        x[:, ::2, ::2] = 0
    assert_rewritten(lambda x: ops.max_pool(x, 2, 2), x)


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 7, 6, 5), (3, 2, 5, 6), {"strides": 2, "padding": "same"}),
        soak((2, 7, 6, 1), (3, 3, 1, 8), {}),
        soak((2, 7, 6, 3), (2, 3, 3, 2), {"padding": "same"}),
        soak((2, 5, 6, 32), (2, 2, 32, 7), {"padding": "same"}),
        soak((2, 7, 6, 5), (1, 1, 5, 6), {"strides": 2}),
        soak((2, 9, 8, 5), (3, 2, 5, 6), {"dilation_rate": 2, "padding": "same"}),
        soak((3, 10, 6), (4, 6, 5), {"strides": 3}),
    ],
)
def test_convolutions(shape, kernel, options):
    assert_rewritten(functools.partial(ops.conv, **options), numbers(*shape), numbers(*kernel))


@pytest.mark.parametrize("channels", [soak(2), 5])
def test_a_batch_in_pieces(monkeypatch, channels):
    from manyfit.training.engines.listings.rewrites import convolutions

    monkeypatch.setattr(convolutions, "_ELEMENTS_OF_A_PIECE", 0)
    monkeypatch.setattr(convolutions, "_LEAST_POSITIONS", 50)
    assert_rewritten(ops.conv, numbers(6, 5, 6, channels), numbers(2, 2, channels, 5))


@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [(2, 2, "same"), soak(3, 2, "valid"), soak(2, 3, "same"), soak(3, 1, "same")],
)
@pytest.mark.parametrize("kind", ["depthwise_conv", soak("conv_transpose")])
def test_depthwise_and_transposed_convolutions(kind, size, strides, padding):
    function = functools.partial(getattr(ops, kind), strides=strides, padding=padding)
    kernel = (size, size, 5, 1) if kind == "depthwise_conv" else (size, size, 6, 5)
    assert_rewritten(function, numbers(2, 5, 6, 5), numbers(*kernel))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "kernel"), [("depthwise_conv", (2, 2, 4, 2)), ("conv", (2, 2, 2, 4))]
)
def test_other_groups_of_channels_are_left_alone(kind, kernel):
    if kind == "conv":
        kit.only_on("jax")  # Keras gives them to XLA in a function of their own.
    arrays = numbers(2, 5, 5, 4), numbers(*kernel)
    assert len(assert_rewritten(getattr(ops, kind), *arrays, entirely=False)) == 3


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(60))
def test_any_convolution_of_jax(seed):
    kit.only_on("jax")
    from jax import lax

    draw = random.Random(seed)
    rank, channels, is_depthwise = draw.choice([1, 2, 2, 3]), draw.choice([1, 3, 5]), seed % 3 == 0

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    places = dict(zip("XYZ", each(5, 6, 7), strict=False))
    sizes = {"N": draw.choice([1, 3, channels]), "C": channels, **places}
    filters = {"I": 1, "O": channels} if is_depthwise else {"I": channels, "O": draw.choice([1, 6])}
    taps = dict(zip(places, each(1, 2, 3), strict=True)) | filters
    layout = ["".join(draw.sample([*axes], rank + 2)) for axes in (sizes, taps, sizes)]
    has_gaps = draw.random() < 0.3
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=each(1) if has_gaps and seed % 2 else each(1, 1, 2, 3),
        padding=[*zip(each(0, 1, 3), each(0, 0, 2), strict=True)],
        lhs_dilation=each(2, 3) if has_gaps else None,
        rhs_dilation=each(1, 1, 2),
        dimension_numbers=tuple(layout),
        feature_group_count=channels if is_depthwise else 1,
    )
    shapes = map(sizes.get, layout[0]), map(taps.get, layout[1])
    assert_rewritten(function, *itertools.starmap(numbers, shapes), entirely=False)


@pytest.mark.soak
@pytest.mark.parametrize("shape", [(2, 3, 7, 6), (2, 3, 4, 5, 4)])
@pytest.mark.parametrize("pool", [ops.max_pool, ops.average_pool])
def test_pooling_with_the_channels_first(pool, shape):
    kit.only_on("jax")
    assert_rewritten(lambda x: pool(x, 3, 2, "same", "channels_first"), numbers(*shape))


X, Y = np.random.default_rng(0).random((20, 7, 7, 1), "float32"), kit.Y[:20]
#: TensorFlow gives so short an epoch no XLA.
TUNING = {"steps_to_replay_for_xla": 0}


def convnet():
    body = [layers.Conv2D(3, 2, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *body, layers.Dense(3, "softmax")])
    model.compile("sgd", kit.LOSS)
    return model


@pytest.fixture
def rewrites(monkeypatch):
    """The kinds of rewritten operation that programs are made of."""
    from manyfit.training.engines import programs, recall
    from manyfit.training.engines.listings.rewrites.primitives import Rewritten

    def call(action, *given):
        seen.add(type(action).__name__.strip("_").removesuffix("PastNan"))
        return stock(action, *given)

    seen, stock = set(), Rewritten.__call__
    monkeypatch.setattr(Rewritten, "__call__", call)
    if kit.backend() == "tensorflow":
        monkeypatch.setattr("manyfit.training.engines.tensorflow.passes.rewriting._PAYS_FROM", ())
    for owner in (programs.programs, recall):
        monkeypatch.setattr(owner, "_kept", type(owner._kept)())
    return seen


@pytest.mark.parametrize("options", [{}, soak({"engine": "fused", "repeats": 2})])
@pytest.mark.parametrize("batch_size", [5, soak(8)])
@pytest.mark.usefixtures("compiles")
def test_a_convnet_is_the_one_that_keras_trains(rewrites, batch_size, options):
    common = {"epochs": 2, "batch_size": batch_size}
    trial = kit.here(convnet, X, Y, shuffle=False, tuning=TUNING, **common, **options)[-1]
    assert rewrites == {"Convolution", "KernelGradient", "MaxPool", "MaxPoolGradient"}
    kit.assert_matches(trial, kit.stock(trial, convnet, X, Y, **common))


@pytest.mark.usefixtures("compiles")
def test_nothing_is_rewritten_on_a_gpu(rewrites, monkeypatch):
    reader = {"jax": "jax.readings", "tensorflow": "tensorflow.passes.rewriting"}[kit.backend()]
    monkeypatch.setattr(f"manyfit.training.engines.{reader}.is_on_a_gpu", lambda: True)
    (trial,) = kit.here(convnet, X, Y, batch_size=5, tuning=TUNING)
    assert (trial.engine, rewrites) == ("compiled", set())
