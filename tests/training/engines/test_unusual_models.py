"""Models and callbacks that use the corners of Keras: each ends as it does in a plain script."""

import math

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, classifier, mlp

IN_ORDER = {"epochs": 4, "shuffle": False}


def with_buffers():
    import torch

    return classifier(keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8, momentum=0.5)))


def averages_of(model):
    return model.layers[1].module.running_mean.numpy().copy()


@pytest.mark.every_backend
def test_the_buffers_of_a_torch_module_are_resumed_handed_back_and_restored(fit, rebuilt):
    kit.only_on("torch")
    options = {"validation_data": VALIDATION, "batch_size": 70}
    moved = rebuilt(with_buffers, after=2, **IN_ORDER, **options)
    plain = kit.stock(moved, with_buffers, epochs=4, **options)
    kit.assert_same_history(moved.history, plain.history.history)

    own = with_buffers()
    # The loss falls, so with "max" the first epoch is the best.
    best = {"monitor": "loss", "mode": "max", "restore_best_weights": True}
    (trial,) = fit([own], X, Y, **IN_ORDER, **options, **best)
    assert averages_of(own).any()
    assert own.evaluate(*VALIDATION, verbose=0)[0] == pytest.approx(trial.history["val_loss"][0])


def stateful_lstm():
    layers = keras.layers
    recurrent = [layers.Reshape((3, 2)), layers.LSTM(4, stateful=True), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6,), batch_size=35), *recurrent])
    model.compile("adam", kit.LOSS)
    return model


@pytest.mark.old_stack
@pytest.mark.every_backend
def test_a_stateful_recurrent_layer_keeps_its_state_when_rebuilt(rebuilt):
    kit.only_on("tensorflow", "torch")
    moved = rebuilt(stateful_lstm, after=2, batch_size=35, **IN_ORDER)
    kit.assert_matches(moved, kit.stock(moved, stateful_lstm, epochs=4, batch_size=35))


class ByItsSize(keras.layers.Layer):
    def call(self, x):
        return x / x.shape[0]

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.old_stack
@pytest.mark.every_backend
def test_a_graph_knows_the_size_of_batches_that_divide_the_data_evenly(fit):
    kit.only_on("tensorflow")

    def build():
        inputs = keras.Input((6,), batch_size=35)
        model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(ByItsSize()(inputs)))
        model.compile("adam", kit.LOSS, steps_per_execution=2)
        return model

    options = {"batch_size": 35, "epochs": 2, "validation_data": (X, Y)}
    results = fit(build, X, Y, engine="keras", shuffle=False, **options)
    kit.assert_matches(results[0], kit.stock(results[0], build, **options))


@pytest.mark.old_stack
@pytest.mark.every_backend
def test_accuracy_is_that_of_stock_keras_for_labels_in_a_column(fit, pool):
    """Keras tells them from one-hot labels by the shape that its graph knows."""
    y = Y[:, None]
    options = {"epochs": 2, "validation_data": (X, y)}
    results = fit(classifier, X, y, engine="keras", shuffle=False, **options)
    model = kit.stock(results[0], classifier, y=y, **options)
    kit.assert_matches(results[0], model)
    (measured,) = results.evaluate(X, y, pool=pool)
    assert measured["accuracy"] == pytest.approx(model.history.history["val_accuracy"][-1])


def without_input(lr=0.01):
    model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(lr), kit.LOSS)
    return model


@pytest.mark.old_stack
def test_a_sequential_model_needs_no_input(fit, pool, rebuilt):
    (trial,) = fit(without_input, X, Y, epochs=2, shuffle=False)
    kit.assert_matches(trial, kit.stock(trial, without_input, epochs=2))
    kit.assert_same_history(
        rebuilt(without_input, 1, epochs=2, shuffle=False).history, trial.history
    )

    (trial,) = fit(mine := without_input(), X, Y, restore_best_weights=True)
    kit.assert_same_weights(mine, trial.load_model())

    call = {"params": manyfit.grid(lr=[1e-4, 0.05]), "generations": 2, "pool": pool, "verbose": 0}
    evolved = manyfit.evolve(without_input, X, Y, validation_data=VALIDATION, **call)
    assert [len(trial.history["loss"]) for trial in evolved] == [2, 2]


@pytest.mark.old_stack
def test_a_sequential_model_of_built_layers_is_trained_in_place(fit):
    base = classifier(keras.layers.BatchNormalization(), keras.layers.LayerNormalization())
    mine = keras.Sequential(base.layers)
    mine.compile("adam", kit.LOSS)
    (trial,) = fit(mine, X, Y)
    kit.assert_same_weights(mine, trial.load_model())


@pytest.mark.old_stack
@pytest.mark.every_backend
def test_a_model_without_input_is_rebuilt_on_a_data_set_that_ends_in_none(rebuilt):
    kit.only_on("tensorflow")
    import tensorflow as tf

    data = tf.data.Dataset.from_tensors((X, Y, None))
    moved = rebuilt(without_input, 1, data, None, epochs=2)
    kit.assert_matches(moved, kit.stock(moved, without_input, data, None, epochs=2))


@pytest.mark.old_stack
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_more_steps_than_the_data_has_train_no_longer_than_in_keras(fit):
    options = {"batch_size": 14, "steps_per_epoch": 6, "epochs": 3}
    (trial,) = fit(classifier, X, Y, shuffle=False, **options)
    kit.assert_same_weights(trial.load_model(), kit.stock(trial, classifier, **options))


@pytest.mark.old_stack
@pytest.mark.every_backend
@pytest.mark.parametrize("form", ["arrays", "generator", "tf.data"])
def test_an_output_may_go_without_weights(fit, form):
    def build():
        inputs = keras.Input((6,))
        model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
        model.compile("adam", ["mse", "mae"])
        return model

    y, weights = (X[:, :1], X[:, 1:2]), (None, np.abs(X[:, 2]))

    def data():
        if form == "arrays":
            return {"x": X, "y": y, "sample_weight": weights}
        if form == "generator":
            return {"x": ((X, y, weights) for _ in range(9)), "y": None, "steps_per_epoch": 2}
        kit.only_on("tensorflow")
        import tensorflow as tf

        return {"x": tf.data.Dataset.from_tensors((X, y, weights)), "y": None}

    (trial,) = fit(build, engine="keras", shuffle=False, epochs=2, **data())
    kit.assert_matches(trial, kit.stock(trial, build, epochs=2, **data()))


@pytest.mark.old_stack
def test_a_keras_2_model_with_a_symbolic_loss_is_trained_in_place(fit):
    if hasattr(keras, "ops"):
        pytest.skip("Keras 3 has no symbolic losses.")

    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((6,))
        model = keras.Model(inputs, outputs := keras.layers.Dense(6)(inputs))
        model.add_loss(keras.backend.mean((outputs - inputs) ** 2))
        model.add_metric(keras.backend.mean(outputs), name="mean")
        model.compile("adam")
        return model

    (trial,) = fit(build(), X, epochs=2, shuffle=False)
    kit.assert_matches(trial, kit.stock(trial, build, y=None, epochs=2))


class ListedOptimizers(keras.Sequential):
    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        gradients = tape.gradient(loss, [layer.kernel for layer in self.layers])
        for optimizer, gradient, layer in zip(self.own, gradients, self.layers, strict=True):
            optimizer.apply_gradients([(gradient, layer.kernel)])
        return {"loss": loss}


@pytest.mark.old_stack
@pytest.mark.every_backend
def test_optimizers_in_a_list_keep_their_state_when_rebuilt(rebuilt):
    def build():
        dense = keras.layers.Dense
        model = ListedOptimizers([keras.Input((6,)), dense(8), dense(3, "softmax")])
        model.own = [keras.optimizers.Adam(0.05), keras.optimizers.Adam(0.02)]
        model.compile(loss=kit.LOSS)
        return model

    kit.only_on("tensorflow")
    moved = rebuilt(build, after=2, **IN_ORDER)
    kit.assert_same_history(moved.history, kit.stock(moved, build, epochs=4).history.history)


@pytest.mark.old_stack
def test_steps_per_execution_lengthens_an_epoch_also_when_rebuilt(rebuilt):
    def build():
        return classifier(steps_per_execution=2)

    options = {"batch_size": 5, "steps_per_epoch": 3}
    moved = rebuilt(build, after=1, epochs=3, shuffle=False, **options)
    kit.assert_matches(moved, kit.stock(moved, build, epochs=3, **options))


def test_the_epoch_that_a_backup_restored_counts_only_once(pool):
    from manyfit.training.run import run
    from manyfit.training.run.fit import arguments_of

    class Restored(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model._initial_epoch = 1

    options = {"epochs": 4, "engine": "keras", "callbacks": [Restored()], "verbose": 0}
    with run.Run(arguments_of(mlp, X, Y, pool=pool, **options), [{}], holds=1) as held:
        held.advance({0: 2})
        held.advance({0: None})
    assert len(held.results()[0].history["loss"]) == 3


class Averaging(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)


@pytest.mark.every_backend
def test_a_callback_may_take_the_moving_average(fit):
    def build():
        return classifier(optimizer=keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.9))

    kit.only_on("tensorflow", "torch")
    (trial,) = fit(build, X, Y, callbacks=[Averaging()], engine="keras", **IN_ORDER)
    kit.assert_matches(trial, kit.stock(trial, build, epochs=4, callbacks=[Averaging()]))


class Freezing(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[1].trainable = False


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_freezing_a_layer_without_compiling_fails_on_jax_as_it_does_in_keras(fit):
    kit.only_on("jax")
    with pytest.raises(ValueError, match="trainable_variables"):
        classifier().fit(X, Y, epochs=2, callbacks=[Freezing()], verbose=0)
    with pytest.raises(Exception, match="trainable_variables"):
        fit(classifier, X, Y, epochs=2, callbacks=[Freezing()])


class OwnLoops(keras.Sequential):
    def fit(self, *arguments, callbacks=None, **options):
        return super().fit(*arguments, callbacks=[*(callbacks or []), Averaging()], **options)

    def evaluate(self, *arguments, **options):
        return {**super().evaluate(*arguments, **options), "precision": 0.5}


@pytest.mark.old_stack
def test_a_model_may_add_callbacks_in_its_fit_and_metrics_in_its_evaluate(rebuilt):
    def build():
        model = OwnLoops([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
        model.compile("adam", kit.LOSS)
        return model

    options = {"validation_data": VALIDATION}
    moved = rebuilt(build, after=2, monitor="val_precision", **IN_ORDER, **options)
    assert moved.score == 0.5
    kit.assert_matches(moved, kit.stock(moved, build, epochs=4, **options))


@pytest.mark.old_stack
def test_a_models_own_fit_gets_one_epoch_of_data_and_its_callbacks_one_training(fit):
    class Impatient(keras.Sequential):
        def fit(self, x, y=None, callbacks=None, **options):
            assert y is not None or len(x) == math.ceil(len(X) / 32)
            stopping = keras.callbacks.EarlyStopping("age", patience=2, mode="min")
            return super().fit(x, y, callbacks=[*(callbacks or []), stopping], **options)

    def build():
        model = Impatient([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
        model.compile("adam", kit.LOSS)
        return model

    age = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(age=epoch))
    (trial,) = fit(build, X, Y, epochs=9, shuffle=False, callbacks=[age])
    assert trial.history["age"] == [0, 1, 2]
    kit.assert_matches(trial, kit.stock(trial, build, epochs=9, callbacks=[age]))


def test_the_name_of_an_output_does_not_decide_the_direction(fit):
    def build(lr):
        inputs = keras.Input((6,))
        heads = [keras.layers.Dense(3, "softmax", name=name)(inputs) for name in ("error", "dice")]
        model = keras.Model(inputs, heads)
        model.compile(keras.optimizers.Adam(lr), [kit.LOSS] * 2, metrics=[["accuracy"], []])
        return model

    options = {"params": manyfit.grid(lr=[0.0, 0.2]), "epochs": 4}
    for monitor in ("error_accuracy", "dice_loss"):
        assert fit(build, X, [Y, Y], monitor=monitor, **options).best.params["lr"] == 0.2


def test_64_bit_integers_stay_whole_on_jax():
    if not hasattr(keras.config, "x64_mode"):
        pytest.skip("an older Keras")

    def build():
        inputs = keras.Input((1,), dtype="int64")
        high = keras.ops.cast(inputs, "float32") / 2.0**33
        model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(high))
        model.compile("adam", kit.LOSS)
        return model

    kit.only_on("jax")
    import jax

    x = (Y * 2**33).astype(np.int64)[:, None]
    before = jax.config.jax_explicit_x64_dtypes
    keras.config.set_x64_mode("explicit_x64")
    try:
        (trial,) = manyfit.fit(build, x, Y, processes=0, verbose=0, **IN_ORDER)
        kit.assert_matches(trial, kit.stock(trial, build, x, epochs=4))
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)
        keras.config.set_x64_mode("off")
