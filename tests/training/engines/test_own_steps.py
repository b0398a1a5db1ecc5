"""Models that have a `train_step` and no `call`, as GANs and VAEs do."""

import keras
import numpy as np
import pytest

import kit
from kit import X

pytestmark = [pytest.mark.every_backend, pytest.mark.filterwarnings("ignore:The model logs no")]


class Rivals(keras.Model):
    """Two networks, each with its own optimizer. On TensorFlow the first step builds them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (keras.Sequential([keras.layers.Dense(6)]) for _ in range(2))
        self.gap = keras.metrics.Mean(name="gap")
        if kit.backend() != "tensorflow":  # Where Keras would build the model by its `call`.
            self.first(X), self.second(X)
            self.built = True

    def compile(self):
        super().compile()
        self.own_optimizers = [keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.01)]

    def train_step(self, x):
        for net, optimizer in zip((self.first, self.second), self.own_optimizers, strict=True):
            gap = keras.ops.mean(net(x) - x)
            gradients = [gap * keras.ops.ones(weight.shape) for weight in net.trainable_weights]
            optimizer.apply(gradients, net.trainable_weights)
        self.gap.update_state(gap)
        return {"gap": self.gap.result()}


def rivals():
    model = Rivals()
    model.compile()
    return model


def batches():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(X[:64]).batch(32)


@pytest.fixture(autouse=True)
def _steps_are_stateful():
    kit.only_on("tensorflow", "torch")


@pytest.mark.parametrize("x", [lambda: X[:64], batches], ids=["arrays", "tf.data"])
def test_it_is_saved_loaded_and_resumed(fit, x):
    options = {"shuffle": False, "directory": "run"}
    fit(rivals, x(), epochs=1, **options)
    (trial,) = fit(rivals, x(), epochs=2, **options)
    wanted = kit.stock(trial, rivals, x(), None, epochs=2)
    kit.assert_matches(trial, wanted)
    (kept,) = fit(rivals, x(), epochs=2, **options)
    kit.assert_same_weights(kept.load_model(), wanted)


def test_it_is_trained_in_place(fit):
    model = rivals()
    (trial,) = fit(model, X[:64])
    assert np.any(model.first.get_weights()[1])
    kit.assert_same_weights(model, trial.load_model())


def test_without_a_loss_it_is_told_what_it_could_monitor(fit):
    with pytest.warns(RuntimeWarning, match="logs no 'loss'.* one of: gap"):
        assert fit(rivals, X[:64])[0].status == "completed"
    with pytest.raises(ValueError, match=r"'loss' is no metric.* one of: gap"):
        fit(rivals, X[:64], keep_best=1, epochs=10**6)
