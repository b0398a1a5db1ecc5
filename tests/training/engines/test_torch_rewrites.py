"""What a recorded step on a CPU takes in place of slow operations, against those."""

import numpy as np
import pytest

import kit

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]
soak = pytest.mark.soak


@pytest.fixture(autouse=True)
def torch():
    kit.only_on("torch")
    return pytest.importorskip("torch")


def calls_in_a_step_of(body, x):
    """Return the calls of a model's recorded step, which must leave what Keras's step does."""
    import keras
    import torch

    from manyfit.training.batches.chunks import form_of
    from manyfit.training.engines.torch import TorchTrace
    from manyfit.training.engines.tracing import TraceRequest

    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input(x.shape[1:])
        outputs = keras.layers.Flatten()(body(keras.layers, inputs))
        model = keras.Model(inputs, keras.layers.Dense(1, bias_initializer="ones")(outputs))
        model.compile(keras.optimizers.SGD(0.01), "mse")
        model._symbolic_build(data_batch=batch)
        return model

    batch = x, np.zeros((len(x), 1), "float32")
    model, plain, form = build(), build(), form_of(batch)
    # It is recorded on other values than it is played on.
    trace = TorchTrace(TraceRequest(model, "train", (np.ones_like(x), batch[1]), form, form), None)
    trace.run(trace.compile(2), [np.stack([leaf] * 2) for leaf in batch], 2)
    for _ in range(2):
        plain.train_step(tuple(map(torch.as_tensor, batch)))
    got, wanted = (
        [[v.value.detach(), v.value.grad] for v in each.variables] for each in (model, plain)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5, equal_nan=True)
    return [getattr(item, "__name__", "").partition(".")[0] for item in trace._recording.given]


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype="float32")


def with_states(layers, x, kind):
    first, *states = kind(5, return_state=True, return_sequences=True)(x)
    return layers.concatenate([kind(5)(first, initial_state=states), *states])


#: Each body, and whether it takes PyTorch's own layer.
RECURRENT = {
    "states": (with_states, True),
    "last": (lambda layers, x, kind: kind(1, go_backwards=True)(x), True),
    "both ways": (lambda layers, x, kind: layers.Bidirectional(kind(3))(x), True),
    "relu": (lambda layers, x, kind: kind(3, "relu")(x), False),
    "no bias": (lambda layers, x, kind: kind(3, use_bias=False)(x), False),
    "masked": (lambda layers, x, kind: kind(3)(layers.Masking()(x)), False),
    "short": (lambda layers, x, kind: kind(3)(x[:, :7]), False),
}


@pytest.mark.parametrize(("kind", "sign"), [("LSTM", "mkldnn_rnn_layer"), ("GRU", "unsafe_split")])
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[soak] * (name != "states")) for name in RECURRENT]
)
def test_a_recurrent_layer_trains_as_in_keras(torch, kind, sign, case):
    from keras.src.backend.torch import rnn

    if not hasattr(rnn, f"_fallback_{kind.lower()}") or not torch.backends.mkldnn.is_available():
        pytest.skip("This Keras or this PyTorch leaves nothing to replace.")
    body, is_replaced = RECURRENT[case]
    calls = calls_in_a_step_of(lambda ls, x: body(ls, x, getattr(ls, kind)), noise(3, 9, 2))
    assert (sign in calls) == is_replaced


@soak
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e4])
def test_a_recurrent_layer_passes_on_what_is_not_finite(kind, value):
    x = noise(3, 9, 2)
    x[1, 4, 0] = value
    calls_in_a_step_of(lambda layers, x: getattr(layers, kind)(3)(x), x)


@soak
def test_lstms_that_cannot_be_stacked_train_one_by_one():
    import keras

    import manyfit

    def build(lr=0.01):
        body = keras.layers.Reshape((8, 1)), keras.layers.LSTM(3)
        return kit.classifier(*body, optimizer=keras.optimizers.Adam(lr))

    options = {"epochs": 2, "validation_data": kit.VALIDATION}
    grid = manyfit.grid(lr=[0.02, 0.01])
    trials = kit.here(build, kit.X, kit.Y, params=grid, shuffle=False, engine="fused", **options)
    assert "no stacking" in trials[1].engine_reason
    kit.assert_matches(trials[1], kit.stock(trials[1], build, **options))


def test_attention_needs_few_views():
    calls = calls_in_a_step_of(lambda ls, x: ls.MultiHeadAttention(2, 3)(x, x), noise(3, 5, 5))
    assert "unsqueeze" not in calls[: calls.index("bmm")]


def test_the_transpose_of_overlapping_windows_is_not_taken_for_them(torch):
    from manyfit.training.engines.torch.passes.views import with_short_views
    from manyfit.training.engines.torch.tape import Tape

    windows = torch.arange(5.0).unfold(0, 3, 1)
    with Tape([], [windows], 1 << 20) as tape:
        result = windows.t() * 2
    assert len(with_short_views(tape.script([result])).lines) == 2


@pytest.mark.parametrize(
    "offset", [0, pytest.param(30, marks=soak), pytest.param(np.nan, marks=soak)]
)
def test_batch_normalization_has_its_variance(offset):
    x = noise(7, 15, 15, 3) + np.float32(offset)
    calls = calls_in_a_step_of(lambda ls, x: ls.AveragePooling2D(5)(ls.BatchNormalization()(x)), x)
    assert "variance" in calls


@soak
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_may_have_a_penalty_on_its_gradient(torch, kind):
    import keras

    class Penalized(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                (slope,) = torch.autograd.grad(self.layers[0](x).sum(), x, create_graph=True)
            return super().compute_loss(x, y, y_pred) + slope.square().sum()

    def build():
        layer = getattr(keras.layers, kind)
        body = layer(3, return_sequences=True), layer(2), keras.layers.Dense(1)
        model = Penalized([keras.Input((8, 2)), *body])
        model.compile("sgd", "mse")
        return model

    x, y = noise(12, 8, 2), noise(12, 1)
    options = {"epochs": 2, "batch_size": 4, "validation_data": (x, y)}
    (trial,) = kit.here(build, x, y, shuffle=False, **options)
    assert (trial.engine, trial.engine_reason) == ("compiled", "many steps to a call")
    kit.assert_matches(trial, kit.stock(trial, build, x, y, **options))
