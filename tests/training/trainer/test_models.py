"""Whatever kind of model goes in, a trained one comes back."""

import keras
import numpy as np
import pytest
from keras import layers

import kit
import manyfit
from kit import X, Y, assert_same_history, assert_same_weights, classifier, mlp

pytestmark = [pytest.mark.every_backend, pytest.mark.old_stack]

GAIN = 1.5


def custom_classes():
    """Local, as those of a script or a notebook are: a worker cannot import them."""

    class Shift(layers.Layer):
        def build(self, shape):
            self.shift = self.add_weight(name="shift", shape=shape[-1:], initializer="ones")

        def call(self, inputs):
            return inputs + self.shift

    class NoConfig(keras.Model):
        def __init__(self, settings):
            super().__init__()
            self.head = layers.Dense(settings.classes, "softmax")

        def call(self, inputs):
            return self.head(inputs)

    return Shift, NoConfig


Shift, NoConfig = custom_classes()


class Settings:
    classes = 3


def with_custom_layers():
    return classifier(Shift(), layers.Lambda(lambda x: x * np.float32(GAIN)), layers.Dropout(0.2))


def without_config():
    model = NoConfig(Settings())
    model.compile("adam", kit.LOSS)
    return model


def predictions(model):
    return {"predictions": model.predict(X, verbose=0)}


def test_the_loaded_model_predicts_as_the_trained_one_did(fit):
    results = fit([mlp, with_custom_layers, without_config], X, Y, after=predictions)
    assert [trial.name for trial in results] == ["mlp", "with_custom_layers", "without_config"]
    for trial in results:
        loaded = trial.load_model().predict(X, verbose=0)
        np.testing.assert_allclose(loaded, trial.metrics["predictions"], atol=1e-6)


def test_a_plain_model_opens_without_manyfit(fit):
    (trial,) = fit(mlp, X, Y)
    assert_same_weights(keras.models.load_model(trial.model_path), trial.load_model())


def test_compiled_models_are_trained_in_place(fit):
    def models():
        keras.utils.set_random_seed(3)
        return {"plain": mlp(), "custom": with_custom_layers(), "unbuilt": without_config()}

    mine, twins = models(), models()
    results = fit(mine, X, Y, epochs=2, shuffle=False)
    for trial, model, twin in zip(results, mine.values(), twins.values(), strict=True):
        assert_same_weights(trial.load_model(), model)
        assert model.history.history == trial.history
        assert int(model.optimizer.iterations.numpy()) == 6
        if hasattr(keras, "ops"):  # Keras 2 keeps the state of dropout where nobody can copy it.
            keras.utils.set_random_seed(trial.seed)
            twin.fit(X, Y, epochs=2, shuffle=False, verbose=0)
            assert_same_history(trial.history, twin.history.history)
            assert_same_weights(model, twin)


def test_a_model_in_several_trials_ends_with_the_weights_of_its_best(fit):
    model = mlp(dropout=0.0)
    results = fit(model, X, Y, params=manyfit.grid(epochs=[1, 5, 2]))
    assert results.best is results[1]
    assert_same_weights(model, results[1].load_model())


@pytest.mark.parametrize("in_the_caller", [False, True])
def test_each_trial_gets_its_own_copy_of_a_captured_model(fit, in_the_caller):
    trunk, frozen = (keras.Sequential([keras.Input((8,)), layers.Dense(8)]) for _ in range(2))
    frozen.trainable = False
    before, optimizer = trunk.get_weights(), keras.optimizers.SGD(0.5)

    def build(copy):
        return classifier(trunk, frozen, optimizer=optimizer)

    where = {"pool": None, "processes": 0} if in_the_caller else {}
    first, *others = fit(build, X, Y, params=manyfit.grid(copy=range(3)), **where)
    assert all(trial.history == first.history for trial in others)
    np.testing.assert_array_equal(trunk.get_weights()[0], before[0])
    trained = first.load_model()
    assert not np.allclose(trained.layers[1].get_weights()[0], before[0])
    assert_same_weights(trained.layers[2], frozen)


def test_the_callers_dtype_policy_arrives_and_a_builders_does_not_reach_the_next_trial(fit):
    def build(policy):
        if policy:
            keras.mixed_precision.set_global_policy(policy)
        return mlp()

    def describe(model):
        return {"dtype": model.layers[0].compute_dtype, "layer": model.layers[0].name}

    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        points = manyfit.grid(policy=["float32", "float32", None, None])
        results = fit(build, X[:32], Y[:32], params=points, after=describe)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert [trial.metrics["dtype"] for trial in results] == ["float32"] * 2 + ["bfloat16"] * 2
    assert {trial.metrics["layer"] for trial in results} == {"dense"}
