"""On PyTorch the user's Python is recorded where a replay does the same, or leaves no trace."""

import dataclasses
import functools
import inspect
import itertools
import logging
import os
import random
import sys
import time
import types
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import kit
from kit import VALIDATION, X, Y, classifier

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.usefixtures("compiles"),
    pytest.mark.filterwarnings("ignore:.*(a mask attached|Gradients do not exist|copy keyword)"),
]

IMAGES = np.random.default_rng(0).random((48, 8, 8, 3), dtype="float32")
TOKENS = np.random.default_rng(0).integers(9, size=(48, 5))
SCALE = 1.0


@pytest.fixture(autouse=True)
def _on_pytorch():
    kit.only_on("torch")
    global torch
    import torch


class Apply(layers.Layer):
    """Calls a function in training only, and so not while it is built."""

    factor = 1.0

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def call(self, inputs, training=False):
        return self.function(self, inputs) if training else inputs


def record(model, x=X[:16], y=Y[:16], phase="train"):
    from manyfit.training.batches.chunks import form_of
    from manyfit.training.compat.keras_api import build_like_fit
    from manyfit.training.engines.torch import TorchTrace
    from manyfit.training.engines.tracing import TraceRequest

    build_like_fit(model, (x, y))
    model.train(phase == "train")
    form = form_of((x, y))
    return TorchTrace(TraceRequest(model, phase, (x, y), form, form), None)


def refusal_of(model, *batch):
    from manyfit.training.engines.tracing import Unsupported

    with pytest.raises(Unsupported) as refusal:
        record(model, *batch)
    return str(refusal.value)


FUSING = "manyfit.training.engines.torch.recorder.with_fused_adam"


def assert_replays_to_the_bit(build, x=X, y=Y):
    """After a step of Keras's, a recording of one batch takes the steps on two others."""
    x, y = (np.stack(np.split(each[:48], 3)) for each in (x, y))
    weights = []
    for replays in True, False:
        keras.utils.set_random_seed(0)
        model = build()
        model.train_on_batch(x[0], y[0])
        if replays:
            with mock.patch(FUSING, lambda script: script):  # It rounds differently.
                trace = record(model, x[0], y[0])
            trace.run(trace.compile(2), [x[1:], y[1:]], 2)
            assert trace.is_current()
        else:
            for batch in zip(x[1:], y[1:], strict=True):
                model.train_on_batch(*batch)
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)


def stack_of(shape, *body):
    model = keras.Sequential([keras.Input(shape), *body, layers.Dense(3, "softmax")])
    model.compile("adam", kit.LOSS)
    return model


class Patches(layers.Layer):
    def __init__(self):
        super().__init__()
        self.projection, self.positions = layers.Dense(4), layers.Embedding(4, 4)

    def call(self, images):
        patches = ops.image.extract_patches(images, 4)
        patches = ops.reshape(patches, (ops.shape(images)[0], 4, -1))
        return self.projection(patches) + self.positions(ops.expand_dims(ops.arange(4), 0))


class TokensAndPositions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(9, 4), layers.Embedding(5, 4)

    def call(self, x):
        return self.tokens(x) + self.positions(ops.arange(0, ops.shape(x)[-1], 1))


class Transformer(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1)
        self.dense = keras.Sequential([layers.Dense(4, "gelu"), layers.Dropout(0.1)])
        self.norm = layers.LayerNormalization()

    def call(self, x):
        x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        return layers.Add()([x, self.dense(x)])


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x + keras.random.normal(ops.shape(x), seed=self.seeds)


def augmented():
    moves = layers.RandomRotation(0.1), layers.RandomZoom(0.1), layers.RandomTranslation(0.1, 0.1)
    scales = layers.Rescaling(2.0), layers.Normalization(mean=1.0, variance=2.0)
    body = layers.RandomCrop(5, 6), layers.RandomFlip(), *moves, *scales, layers.Conv2D(2, 3)
    return stack_of((8, 8, 3), *body, layers.GlobalAveragePooling2D())


def own_parts():
    class Loss(keras.Loss):
        def call(self, y, predicted):
            return keras.losses.CategoricalCrossentropy()(ops.one_hot(y, 3), predicted) ** 2

    class Metric(keras.metrics.Mean):
        def update_state(self, y, predicted, sample_weight=None):
            super().update_state(ops.max(predicted))

    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1.0 + ops.cast(step, "float32"))

    class Signs(keras.optimizers.Optimizer):
        def update_step(self, gradient, variable, rate):
            self.assign_sub(variable, rate * ops.sign(gradient))

    class Model(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred) + factor * ops.mean(y_pred**2)

    factor = keras.Variable(0.5)
    dense = layers.Dense(
        3,
        lambda x: ops.softmax(2 * x),
        kernel_constraint=lambda w: ops.clip(w, -0.5, 0.5),
        kernel_regularizer=lambda w: 0.01 * ops.sum(w**2),
    )
    model = Model([keras.Input((6,)), layers.Lambda(lambda x: x * SCALE), dense])
    model.compile(Signs(Schedule()), Loss(), metrics=[Metric()])
    return model


def own_module():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.factor = -0.5
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return gradient * context.factor

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(Reversal.apply(x)) + torch.randn_like(x)

    return classifier(layers.TorchModuleWrapper(Block()))


class Rivals(keras.Model):
    """A GAN, whose generator also learns from a teacher."""

    def __init__(self, clears=True):
        super().__init__()
        self.generator, self.critic, self.teacher = (
            keras.Sequential([keras.Input((6,)), layers.Dense(units)]) for units in (6, 1, 6)
        )
        self.teacher.trainable, self.clears, self.built = False, clears, True
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean(name="loss")
        self.first, self.second = keras.optimizers.Adam(0.1), keras.optimizers.SGD(0.1)
        self.compile()
        self.optimizer.build([])

    def learn(self, part, optimizer, loss):
        if self.clears:
            self.zero_grad()
        loss.backward()
        with torch.no_grad():
            optimizer.apply([w.value.grad for w in part.trainable_weights], part.trainable_weights)
        self.tracker.update_state(loss)

    def train_step(self, data):
        real = data[0]
        noise = keras.random.normal(real.shape, seed=self.seeds)
        gap = self.critic(self.generator(noise)) - self.critic(real)
        self.learn(self.critic, self.first, gap.mean())
        fake = self.generator(noise)
        loss = (fake - self.teacher(noise, training=False)) ** 2 - self.critic(fake)
        self.learn(self.generator, self.second, loss.mean())
        return {"loss": self.tracker.result()}


def masked():
    recurrent = layers.Bidirectional(layers.LSTM(2))
    return stack_of((5,), layers.Embedding(9, 4, mask_zero=True), recurrent)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: stack_of((8, 8, 3), Patches(), layers.Flatten()), IMAGES),
        (lambda: stack_of((5,), TokensAndPositions(), Transformer(), layers.Flatten()), TOKENS),
        (lambda: classifier(Sampling()), X),
        (augmented, IMAGES),
        (masked, TOKENS),
        (own_parts, X),
        (own_module, X),
        (Rivals, X),
    ],
    ids=["patches", "transformer", "sampling", "augmented", "masked", "parts", "module", "GAN"],
)
def test_ordinary_code_is_recorded(build, x):
    assert_replays_to_the_bit(build, x)


def test_a_function_that_imports_a_module_of_the_users_reads_it(monkeypatch):
    def function(self, x):
        import own_settings

        return x * own_settings.GAIN

    monkeypatch.setitem(sys.modules, "own_settings", module := types.ModuleType("own_settings"))
    module.GAIN = 1.0
    trace = record(classifier(Apply(function)))
    assert trace.is_current()
    module.GAIN = 2.0
    assert not trace.is_current()


def test_preprocessing_is_recorded_beside_tensorflow():
    pytest.importorskip("tensorflow")
    record(classifier(layers.Rescaling(2.0)))


def test_what_a_step_makes_for_itself_it_may_change():
    @dataclasses.dataclass
    class Parts:
        items: list

    def add(parts, x):
        parts.items.append(x * float(np.random.default_rng(0).random()))

    def function(self, x):
        parts, self.rows = Parts([]), x.shape[0]
        for n in ops.arange(2).tolist():
            add(parts, x + n + keras.random.normal((self.rows, 8), seed=3))
        return sum(parts.items)

    assert_replays_to_the_bit(lambda: classifier(Apply(function)))


def test_an_attribute_that_is_only_written_is_left_for_the_replay_to_write():
    def function(self, x):
        self.last_shape = x.shape
        return x

    layer = Apply(function, last_shape=(16, 8))
    model = classifier(layer)
    whole, short = record(model), record(model, X[:3], Y[:3])
    assert layer.last_shape == (16, 8)
    for trace, rows in (short, 3), (whole, 16):
        trace._reads.repeat_writes()
        assert layer.last_shape == (rows, 8)
        assert whole.is_current()
        assert short.is_current()


def assert_names_the_last_line(reason, function):
    """The fault is in a lambda, or in the line before a function's `return`."""
    lines, first = inspect.getsourcelines(function)
    line = first + max(len(lines) - 2, 0)
    assert f"`{function.__name__}` (test_recorded_python.py, line {line})" in reason


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: x * x.sum().item(), "reads a tensor's value"),
        (lambda self, x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda self, x: x * np.asarray(x.detach()).max(), "reads a tensor's value"),
        (lambda self, x: x * x.tolist()[0][0], "reads a tensor's value"),
        (lambda self, x: x * len(f"{x}"), "reads a tensor's value"),
        (lambda self, x: x * torch.tensor([x.max()]), "reads a tensor's value"),
        (lambda self, x: x * torch.Tensor([x.max()]), "reads a tensor's value"),
        (lambda self, x: x * ops.array([[x.max()]]), "reads a tensor's value"),
        (lambda self, x: x * random.random(), "draws a random number"),
        (lambda self, x: x * random.gauss(0, 1), "draws a random number"),
        (lambda self, x: x * np.random.rand(), "draws a random number"),
        (lambda self, x: x * np.random.default_rng().random(), "draws a random number"),
        (lambda self, x: x * time.time(), "calls `time`"),
        (lambda self, x: x * os.urandom(1)[0], "calls `urandom`"),
        (lambda self, x: x * len(os.environ.get("HOME", "")), "calls `__getitem__` of `os`"),
        (lambda self, x: print("step") or x, "calls `print`"),
        (lambda self, x: self.say("step") or x, "uses `say`"),
        (lambda self, x: np.savetxt("step", [1]) or x, "calls `open`"),
        (lambda self, x: logging.warning("step") or x, "calls `warning` of `logging`"),
    ],
)
def test_a_refusal_names_the_line_and_comes_before_the_effect(function, reason, capsys):
    model = classifier(Apply(function, say=functools.partial(print, flush=True)))
    before = random.getstate(), np.random.get_state()
    said = refusal_of(model)
    assert reason in said
    assert_names_the_last_line(said, function)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    assert not capsys.readouterr().out
    assert not os.path.exists("step")


def counts(self, x):
    self.state += 1
    return x


def counts_in_a_global(self, x):
    global SCALE
    SCALE += 1
    return x


def counts_in_its_class(self, x):
    Apply.factor += 1
    return x


def counts_in_an_object(self, x):
    self.state.calls += 1
    return x


def counts_in_an_item(self, x):
    self.state[0] += 1
    return x


def keeps_a_tensor(self, x):
    self.state = x
    return x


def freezes(self, x):
    self.state.trainable = False
    return x


def dense():
    layer = layers.Dense(2)
    layer.build((1, 2))
    return layer


def drawn(generator):
    return generator.random() == type(generator)(1).random()


@pytest.mark.parametrize(
    ("function", "make", "is_untouched"),
    [
        (counts, int, lambda state: state == 0),
        (counts_in_a_global, int, lambda state: SCALE == 1),
        (counts_in_its_class, int, lambda state: Apply.factor == 1),
        (counts_in_an_object, lambda: types.SimpleNamespace(calls=0), lambda s: s.calls == 0),
        (counts_in_an_item, lambda: {0: 0}, lambda state: state == {0: 0}),
        (counts_in_an_item, lambda: np.zeros(2), lambda state: not state.any()),
        (keeps_a_tensor, int, lambda state: state == 0),
        (freezes, dense, lambda state: state.trainable and state.kernel.value.requires_grad),
        (lambda self, x: self.state.append(1) or x, list, lambda state: state == []),
        (lambda self, x: x * next(self.state), itertools.count, lambda state: next(state) == 0),
        (lambda self, x: x * self.state.random(), lambda: random.Random(1), drawn),
        (lambda self, x: x * self.state.random(), lambda: np.random.RandomState(1), drawn),
        (
            lambda self, x: x * self.state.random(),
            lambda: np.random.default_rng(1),
            lambda state: state.random() == np.random.default_rng(1).random(),
        ),
        (
            lambda self, x: x * torch.rand(1, generator=self.state),
            lambda: torch.Generator(),
            lambda state: torch.equal(state.get_state(), torch.Generator().get_state()),
        ),
        (lambda self, x: x * self.state.add_(1), lambda: torch.zeros(1), lambda state: state == 0),
    ],
)
def test_a_step_that_changes_an_object_is_refused_and_undone(function, make, is_untouched):
    layer = Apply(function, state=make())
    reason = refusal_of(classifier(layer))
    assert is_untouched(layer.state)
    assert_names_the_last_line(reason, function)


def test_a_counter_in_a_closure_or_a_default_is_undone():
    calls = 0

    def function(self, x, seen=[]):  # noqa: B006
        nonlocal calls
        seen.append(calls := calls + 1)
        return x

    assert "changes" in refusal_of(classifier(Apply(function)))
    assert (calls, function.__defaults__) == (0, ([],))


def test_gradients_that_pile_up_from_step_to_step_are_refused():
    model = Rivals(clears=False)
    model.train_on_batch(X[:16], Y[:16])
    assert "zero_grad" in refusal_of(model)


def test_a_weight_that_gets_other_memory_is_refused():
    def function(self, x):
        self.state.kernel.value.data = self.state.kernel.value.data.clamp(-9, 9)
        return x

    assert "changes" in refusal_of(classifier(Apply(function, state=dense())))


def test_a_recording_is_current_until_something_that_it_has_read_changes(monkeypatch):
    options, table, factor = {"gains": [1.0]}, np.ones(8, "float32"), 1.0
    annealed, settings = keras.Variable(1.0), types.SimpleNamespace(beta=1.0, unread=0)

    def function(self, x):
        x = x * SCALE * options["gains"][0] * ops.array(table) * factor * annealed * settings.beta
        return x * self.beta * self.factor * getattr(self, "late", 1.0)

    def change_the_cell():
        nonlocal factor
        factor = 2.0

    layer, dropout = Apply(function, beta=1.0), layers.Dropout(0.5)
    model = classifier(layer, dropout)
    trace = record(model)
    model.fit(X[:16], Y[:16], validation_data=VALIDATION, verbose=0)
    model.optimizer.learning_rate, layer.beta = 0.5, float("1")
    annealed.assign(2.0)
    model.train()
    assert trace.is_current()
    changes = [
        model.eval,
        lambda: setattr(dropout, "rate", 0.1),
        lambda: setattr(layer, "beta", 2.0),
        lambda: setattr(layer, "late", 2.0),
        lambda: monkeypatch.setattr(Apply, "factor", 2.0),
        lambda: setattr(layer, "factor", 3.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        change_the_cell,
        lambda: options["gains"].__setitem__(0, 2.0),
        lambda: table.fill(2.0),
        lambda: setattr(settings, "beta", 2.0),
        lambda: setattr(model.optimizer, "beta_1", 0.5),
        lambda: setattr(model.layers[0], "activation", keras.activations.relu),
        lambda: setattr(model.layers[0], "trainable", False),
        lambda: setattr(layer, "function", lambda self, x: x),
        lambda: layer.register_forward_hook(lambda layer, inputs, output: 2 * output),
        lambda: model.compile(model.optimizer, kit.LOSS, loss_weights=2.0),
    ]
    for number, change in enumerate(changes):
        change()
        assert not trace.is_current(), number
        trace = record(model)
        assert trace.is_current(), number


def test_what_a_callback_keeps_for_itself_leaves_a_recording_current():
    class Annealing(keras.callbacks.Callback):
        def __init__(self):
            self.beta, self.count, self.seen = 1.0, 0, []

    callback = Annealing()
    model = classifier(Apply(lambda self, x: x * callback.beta))
    trace = record(model)
    callback.set_model(model)
    callback.count, model.note = 1, np.random.rand()
    callback.seen.append(1)
    assert trace.is_current()
    callback.beta = 2.0
    assert not trace.is_current()


def test_a_refused_trial_is_the_one_that_keras_trains():
    def function(self, x):
        self.seen.append(1)
        return x * len(self.seen) * self.generator.random()

    def build():
        return classifier(Apply(function, seen=[], generator=np.random.default_rng(0)))

    (trial,) = kit.here(build, X, Y, shuffle=False, epochs=2)
    assert trial.engine == "keras"
    assert trial.history == kit.stock(trial, build, epochs=2).history.history


def test_trials_of_a_stack_follow_a_captured_variable_that_their_callbacks_anneal():
    class Annealing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.anneal()

    def build(decay):
        beta = keras.Variable(1.0, trainable=False)
        model = classifier(Apply(lambda self, x: x * beta))
        model.anneal = lambda: beta.assign(beta * decay)
        return model

    options = {"epochs": 3, "callbacks": [Annealing()]}
    points = [{"decay": 0.5}, {"decay": 0.1}]
    for trial in kit.here(build, X, Y, params=points, shuffle=False, engine="fused", **options):
        assert trial.engine == "fused", trial.engine_reason
        wanted = kit.stock(trial, functools.partial(build, **trial.params), **options)
        kit.assert_same_history(trial.history, wanted.history.history)
