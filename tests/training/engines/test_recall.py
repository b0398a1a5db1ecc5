"""A model is spared tracing only where all that its step can read is equal."""

import keras
import numpy as np
import pytest
from keras import layers

import kit
from kit import X, Y

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]


@pytest.fixture
def is_traced():
    """Tell whether a model, with a change of some kind, has to be traced after a plain one."""
    kit.only_on("jax", "tensorflow")
    from manyfit.training.batches.chunks import form_of
    from manyfit.training.engines.recall import recall
    from manyfit.training.engines.tracing import TraceRequest

    def reading_of(change):
        keras.utils.set_random_seed(0)
        keras.backend.clear_session(free_memory=False)
        body = layers.Normalization(mean=1, variance=2), layers.Dropout(0.2), layers.Dense(4)
        model, batch = kit.classifier(*body), (X[:8], Y[:8])
        model._symbolic_build(data_batch=batch)
        change(model)
        request = TraceRequest(model, "train", batch, form_of(batch), form_of(batch))
        return recall(request, lambda request: object())

    def is_traced(change, before=lambda model: None):
        plain = [reading_of(before) for _ in range(2)][1]
        return reading_of(change) is not plain

    return is_traced


def test_other_weights_and_another_learning_rate_are_not_traced_again(is_traced):
    assert not is_traced(lambda model: model.weights[0].assign(np.ones((6, 8))))
    assert not is_traced(lambda model: model.optimizer.learning_rate.assign(0.5))


def test_whatever_a_config_would_hide_is_traced(is_traced, monkeypatch):
    changes = [
        lambda model: setattr(model.layers[2], "rate", 0.3),
        lambda model: setattr(model.layers[1], "mean", model.layers[1].mean + 1),
        lambda model: setattr(model.layers[3], "activation", keras.activations.relu),
        lambda model: setattr(model.layers[3], "call", lambda inputs: inputs[:, :4]),
        lambda model: setattr(model.weights[0], "trainable", False),
        lambda model: setattr(model.weights[0], "regularizer", keras.regularizers.L2()),
        lambda model: setattr(model.optimizer, "clipnorm", 1.0),
        lambda model: monkeypatch.setattr(keras.src.backend.config, "_EPSILON", 0.1),
        lambda model: monkeypatch.setattr(keras.src.ops, "matmul", keras.ops.dot),
        lambda model: monkeypatch.setattr(layers.Dropout, "call", layers.Identity.call),
    ]
    for change in changes:
        assert is_traced(change)
        monkeypatch.undo()


def test_a_function_that_keras_has_loaded_is_still_the_users(is_traced):
    from keras.src.utils.python_utils import func_dump, func_load

    loaded = func_load(func_dump(lambda inputs: 2 * inputs))

    def change(model):
        model.layers[3].activation = loaded

    assert is_traced(change, before=change)


def test_nothing_is_recalled_while_keras_has_a_function_of_the_users(is_traced, monkeypatch):
    monkeypatch.setattr(layers.Dropout, "call", lambda self, inputs, training=False: inputs)
    assert is_traced(lambda model: None)
