"""Every engine trains the model that stock Keras trains."""

import keras
import numpy as np
import pytest
from keras import layers

import kit
import manyfit
from kit import VALIDATION, X, Y, assert_matches, classifier, mlp, stock

pytestmark = pytest.mark.every_backend

#: Whole batches only, which halves the compiling.
WHOLE = X[:64], Y[:64]


def regularized(optimizer="adam"):
    penalized = layers.Dense(
        8,
        "tanh",  # Else normalizing cancels the bias, whose gradient is noise that Adam blows up.
        kernel_regularizer=keras.regularizers.L2(0.01),
        activity_regularizer=keras.regularizers.L1(0.01),
        kernel_constraint=keras.constraints.MaxNorm(0.8),
    )
    body = penalized, layers.BatchNormalization(), layers.Dropout(0.3)
    return classifier(*body, optimizer=optimizer)


def scheduled():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    return classifier(optimizer=keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True))


def averaged():
    return classifier(optimizer=keras.optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5))


def accumulated():
    optimizer = keras.optimizers.RMSprop(0.01, clipnorm=0.5, gradient_accumulation_steps=2)
    return classifier(layers.GaussianNoise(0.1), optimizer=optimizer)


def convolutional():
    body = [layers.Reshape((4, 2)), layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(8)]
    return classifier(*body)


def recurrent():
    return classifier(layers.Reshape((4, 2)), layers.GRU(8))


def unbuilt():
    model = keras.Sequential([layers.Dense(8), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    steps = 1 if kit.backend() == "torch" and keras.__version__ < "3.16" else 2
    model.compile("adagrad", kit.LOSS, metrics=["accuracy"], steps_per_execution=steps)
    return model


def further(*values):
    return [pytest.param(value, marks=pytest.mark.oracle) for value in values]


def test_both_engines_match_keras(fit):
    def build():
        return regularized(keras.optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5))

    options = {"epochs": 3, "validation_data": (VALIDATION[0][:32], VALIDATION[1][:32])}
    (fast,) = fit(build, X, Y, shuffle=False, seed=7, **options)
    (slow,) = fit(build, X, Y, shuffle=False, seed=7, engine="keras", **options)
    assert (fast.engine, slow.engine) == (kit.fast_engine(), "keras"), fast.engine_reason
    wanted = stock(fast, build, **options)
    assert_matches(fast, wanted)
    assert_matches(slow, wanted)


@pytest.mark.parametrize(
    "build", further(regularized, scheduled, averaged, accumulated, convolutional, recurrent)
)
def test_the_fast_engine_matches_keras(fit, build):
    options = {"epochs": 3, "validation_data": VALIDATION}
    (trial,) = fit(build, X, Y, shuffle=False, seed=7, **options)
    branches = kit.backend() == "torch" and build is accumulated
    assert trial.engine == ("keras" if branches else kit.fast_engine()), trial.engine_reason
    assert_matches(trial, stock(trial, build, **options))


def test_a_model_that_is_not_built_yet_matches_keras(fit):
    (trial,) = fit(unbuilt, *WHOLE, shuffle=False, epochs=2)
    assert trial.engine == kit.fast_engine(), trial.engine_reason
    assert_matches(trial, stock(trial, unbuilt, *WHOLE, epochs=2))


@pytest.mark.oracle
def test_xla_on_tensorflow_is_honoured_and_recorded(fit):
    kit.only_on("tensorflow")

    def build(xla):
        return classifier(layers.Dropout(0.5), jit_compile=xla)

    trials = fit(build, *WHOLE, params=manyfit.grid(xla=[True, "auto"]), shuffle=False, epochs=2)
    assert [(t.engine, t.jit_compile) for t in trials] == [("compiled", True), ("compiled", False)]
    for trial in trials:
        assert_matches(trial, stock(trial, lambda t=trial: build(t.jit_compile), *WHOLE, epochs=2))


def test_callbacks_that_change_the_rate_stay_on_the_fast_engine(fit):
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 1.5),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.3),
            keras.callbacks.EarlyStopping(patience=3),
        ]

    options = {"epochs": 30, "validation_data": (VALIDATION[0][:32], VALIDATION[1][:32])}
    (trial,) = fit(mlp, *WHOLE, shuffle=False, callbacks=callbacks(), **options)
    assert trial.engine == kit.fast_engine()
    assert len(trial.history["loss"]) < 30
    assert_matches(trial, stock(trial, mlp, *WHOLE, callbacks=callbacks(), **options))


def test_a_callback_may_change_the_model_before_its_first_step_or_have_it_traced_anew(fit):
    class Meddle(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[1].rate = 0.1 + 0.3 * epoch
            if epoch == 2:
                self.model.make_train_function(force=True)

    (trial,) = fit(mlp, *WHOLE, shuffle=False, epochs=3, callbacks=[Meddle()])
    assert trial.engine == kit.fast_engine()
    assert_matches(trial, stock(trial, mlp, *WHOLE, epochs=3, callbacks=[Meddle()]))


@pytest.mark.parametrize(
    "make", [lambda scale: np.linspace(1, scale, 8, dtype="float32"), *further(float)]
)
def test_builders_that_differ_only_in_a_closures_constant_share_no_program(make):
    class Scale(layers.Layer):
        pass

    def build(scale):
        constant, layer = make(scale), Scale()
        layer.call = lambda inputs: inputs * keras.ops.convert_to_tensor(constant)
        return classifier(layer)

    x, y = WHOLE
    points = manyfit.grid(scale=[2.0, 3.0])
    trials = manyfit.fit(build, x, y, params=points, shuffle=False, processes=0, verbose=0)
    assert trials[0].history != trials[1].history
    for trial in trials:
        assert trial.engine == kit.fast_engine()
        wanted = stock(trial, lambda t=trial: build(**t.params), x, y)
        kit.assert_same_history(trial.history, wanted.history.history)


@pytest.mark.usefixtures("compiles")
def test_trials_that_differ_only_in_variables_are_compiled_once():
    from manyfit.training.engines.programs import programs

    def build(lr):
        # No other test has compiled this one.
        return classifier(layers.Dense(13), optimizer=keras.optimizers.Adam(lr))

    x, y, before = *WHOLE, programs.compilations
    points = manyfit.grid(lr=[0.1, 0.01])
    trials = manyfit.fit(
        build, x, y, params=points, repeats=2, shuffle=False, processes=0, verbose=0
    )
    assert programs.compilations - before == 1
    assert len({trial.score for trial in trials}) == 4
    assert_matches(trials[3], stock(trials[3], lambda: build(0.01), x, y))


def test_a_step_that_calls_back_into_python_gets_the_stock_loop(fit):
    kit.only_on("jax", "tensorflow")

    def python_scale(inputs, scale):
        if kit.backend() == "jax":
            import jax

            shape = jax.ShapeDtypeStruct((), "float32")
            return inputs * jax.pure_callback(lambda: np.float32(scale), shape)
        import tensorflow as tf

        return inputs * tf.reshape(tf.numpy_function(lambda: np.float32(scale), [], "float32"), [])

    def build(scale):
        return classifier(layers.Lambda(lambda x: python_scale(x, scale), output_shape=(8,)))

    (trial,) = fit(build, *WHOLE, params=[{"scale": 2.0}], shuffle=False)
    assert trial.engine == "keras"
    assert trial.engine_reason.startswith("the model calls back into Python, in ")
    assert_matches(trial, stock(trial, lambda: build(2.0), *WHOLE))


@pytest.mark.parametrize("engine", ["keras", "compiled"])
def test_on_tensorflow_state_outside_the_model_is_compiled_if_a_variable_holds_it(fit, engine):
    kit.only_on("tensorflow")

    def noise():
        import tensorflow as tf

        return tf.random.normal([8]) if engine == "keras" else keras.random.normal([8])

    def build():
        return classifier(layers.Lambda(lambda x: x + noise(), output_shape=(8,)))

    (trial,) = fit(build, *WHOLE, shuffle=False, epochs=2)
    assert trial.engine == engine
    assert ("has a state of its own, in `" in trial.engine_reason) == (engine == "keras")
    kit.assert_same_history(trial.history, stock(trial, build, *WHOLE, epochs=2).history.history)


class Warming(layers.Layer):
    """Its state is a Python number."""

    def __init__(self, **options):
        super().__init__(**options)
        self.calls = 0

    def call(self, inputs, training=False):
        self.calls += bool(training)
        return inputs * (1 + 0.1 * self.calls)


def torch_module(name, *arguments):
    import torch

    return layers.TorchModuleWrapper(getattr(torch.nn, name)(*arguments))


@pytest.mark.parametrize(
    ("make", "optimizer", "reason"),
    [
        (Warming, {}, "changes `calls`, in `"),
        (lambda: torch_module("BatchNorm1d", 8), {}, "not one of the model's variables"),
        (layers.Identity, {"gradient_accumulation_steps": 2}, "reads a tensor's value"),
        (lambda: torch_module("Dropout", 0.4), {}, None),
        (lambda: layers.Dropout(0.4, seed=3), {}, None),
    ],
    ids=["Python state", "foreign state", "branch", "torch module", "seeded"],
)
@pytest.mark.usefixtures("compiles")
def test_pytorch_replays_only_what_is_proven_and_a_refusal_leaves_no_trace(make, optimizer, reason):
    kit.only_on("torch")

    def build():
        adam = keras.optimizers.Adam(0.01, **optimizer)
        return classifier(layers.Dropout(0.3), make(), optimizer=adam)

    options = {"epochs": 2, "validation_data": VALIDATION}
    (trial,) = manyfit.fit(build, X, Y, shuffle=False, processes=0, verbose=0, **options)
    assert trial.engine == ("keras" if reason else "compiled"), trial.engine_reason
    assert (reason or "many steps") in trial.engine_reason
    kit.assert_same_history(trial.history, stock(trial, build, **options).history.history)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("steps", [(2, 1), (3, 2), (4, 5)])
@pytest.mark.usefixtures("compiles")
def test_dropout_on_pytorch_keeps_its_masks_however_the_epochs_divide_the_data(steps):
    kit.only_on("torch")
    options = {"epochs": 5, "batch_size": 32, "validation_data": VALIDATION, "initial_epoch": 1}
    options |= {"steps_per_epoch": steps[0], "validation_steps": steps[1]}
    (trial,) = manyfit.fit(mlp, X, Y, shuffle=False, processes=0, verbose=0, **options)
    assert trial.engine == "compiled", trial.engine_reason
    assert_matches(trial, stock(trial, mlp, **options))


def test_a_last_batch_of_one_row_is_compiled_too():
    (trial,) = manyfit.fit(mlp, X[:33], Y[:33], shuffle=False, processes=0, verbose=0)
    assert trial.engine == kit.fast_engine(), trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, mlp, X[:33], Y[:33]))


@pytest.mark.usefixtures("compiles")
def test_a_recording_given_up_after_it_has_changed_the_weights_is_undone(monkeypatch):
    kit.only_on("torch")
    from manyfit.training.engines.torch.tape import Tape

    def function(tape, results):
        tape.refuse("too late")

    monkeypatch.setattr(Tape, "script", function)
    monkeypatch.setattr("manyfit.training.engines.recall._key_of", lambda *given: None)
    (trial,) = manyfit.fit(mlp, X, Y, shuffle=False, processes=0, verbose=0, epochs=2)
    assert trial.engine == "keras"
    assert trial.engine_reason.startswith("too late")
    assert_matches(trial, stock(trial, mlp, epochs=2))


@pytest.mark.usefixtures("compiles")
def test_a_large_step_on_pytorch_gets_the_stock_loop():
    kit.only_on("torch")
    (trial,) = kit.here(mlp, X, Y, shuffle=False, tuning={"most_bytes_to_record": 8000})
    assert "too large" in trial.engine_reason
    assert_matches(trial, stock(trial, mlp))


@pytest.mark.usefixtures("compiles")
def test_a_callback_on_pytorch_finds_the_last_gradients():
    kit.only_on("torch")

    class Norm(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["norm"] = float(self.model.weights[0].value.grad.norm())

    options = {"epochs": 2, "validation_data": VALIDATION, "callbacks": [Norm()]}
    (trial,) = manyfit.fit(mlp, X, Y, shuffle=False, processes=0, verbose=0, **options)
    assert trial.engine == "compiled", trial.engine_reason
    assert_matches(trial, stock(trial, mlp, **options))


def test_shuffled_rows_are_the_same_for_every_engine_order_and_number_of_workers(fit):
    points = manyfit.grid(lr=[0.1, 0.01])
    first = fit(mlp, *WHOLE, params=points, epochs=3)
    again = manyfit.fit(
        mlp, *WHOLE, params=points[::-1], epochs=3, engine="keras", processes=0, verbose=0
    )
    for one, other in zip(first, again[::-1], strict=True):
        kit.assert_same_history(one.history, other.history)
    (unshuffled,) = fit(mlp, *WHOLE, params=points[:1], epochs=3, shuffle=False)
    assert unshuffled.history["loss"] != first[0].history["loss"]


def test_a_model_sees_the_keys_of_a_dict_in_the_order_that_keras_gives(fit):
    class Joined(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(3, "softmax")

        def call(self, inputs):
            return self.head(keras.ops.concatenate(list(inputs.values()), axis=-1))

    def build():
        model = Joined()
        model.compile("sgd", kit.LOSS)
        return model

    x, y = {"zip": X[:64, :2], "age": X[:64, 2:]}, Y[:64]
    (trial,) = fit(build, x, y, shuffle=False)
    assert_matches(trial, stock(trial, build, x, y))


@pytest.mark.oracle
def test_told_to_stop_before_an_epoch_it_takes_one_step_as_keras_does(fit):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = True

    (trial,) = fit(mlp, *WHOLE, shuffle=False, epochs=3, callbacks=[Stop()])
    assert_matches(trial, stock(trial, mlp, *WHOLE, epochs=3, callbacks=[Stop()]))
