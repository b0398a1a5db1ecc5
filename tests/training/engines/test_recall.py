"""A model is spared tracing only where all that its step can read is equal."""

import contextlib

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
    kit.only_on("jax", "tensorflow", "torch")
    from manyfit.training.batches.chunks import form_of
    from manyfit.training.engines.recall import recall
    from manyfit.training.engines.tracing import TraceRequest

    def reading_of(change, seed=0):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        body = layers.Normalization(mean=1, variance=2), layers.Dropout(0.2), layers.Dense(4)
        model, batch = kit.classifier(*body), (X[:8], Y[:8])
        model._symbolic_build(data_batch=batch)
        change(model)
        request = TraceRequest(model, "train", batch, form_of(batch), form_of(batch))
        return recall(request, lambda request: object())

    def is_traced(change, before=lambda model: None, seed=0):
        plain = [reading_of(before) for _ in range(2)][1]
        return reading_of(change, seed) is not plain

    return is_traced


def test_other_weights_seeds_and_learning_rates_are_not_traced_again(is_traced):
    assert not is_traced(lambda model: None, seed=1)
    assert not is_traced(lambda model: model.weights[0].assign(np.ones((6, 8))))
    assert not is_traced(lambda model: model.optimizer.learning_rate.assign(0.5))


def test_whatever_a_config_would_hide_is_traced(is_traced, monkeypatch):
    changes = [
        lambda model: setattr(model.layers[2], "rate", 0.3),
        lambda model: setattr(model.layers[2], "seed", 3),
        lambda model: setattr(model.layers[3], "activation", keras.activations.relu),
        lambda model: setattr(model.layers[3], "call", lambda inputs: inputs[:, :4]),
        lambda model: setattr(model.weights[0], "trainable", False),
        lambda model: setattr(model.weights[0], "regularizer", keras.regularizers.L2()),
        lambda model: setattr(model.optimizer, "clipnorm", 1.0),
        lambda model: monkeypatch.setattr(keras.src.backend.config, "_EPSILON", 0.1),
        lambda model: monkeypatch.setattr(keras.src.ops, "matmul", keras.ops.dot),
        lambda model: monkeypatch.setattr(layers.Dropout, "call", layers.Identity.call),
    ]
    if kit.backend() != "torch":  # There, a recording that reads such a tensor is not kept.
        changes.append(lambda model: setattr(model.layers[1], "mean", model.layers[1].mean + 1))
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


@pytest.fixture
def trace_of():
    """Record a new model's step on PyTorch. Equal models have been recorded just before."""
    kit.only_on("torch")
    from manyfit.training.batches.chunks import form_of
    from manyfit.training.engines.torch import TorchTrace
    from manyfit.training.engines.tracing import TraceRequest

    def trace_of(change=lambda model: None):
        keras.backend.clear_session(free_memory=False)
        model, batch = kit.mlp(), (X[:8], Y[:8])
        model._symbolic_build(data_batch=batch)
        change(model)
        return TorchTrace(TraceRequest(model, "train", batch, form_of(batch), form_of(batch)), None)

    trace_of()
    return trace_of


def test_a_recalled_recording_watches_what_its_own_model_reads(trace_of):
    def watched(trace):
        return sorted(type(place).__name__ for place in trace._reads._places)

    anew = trace_of(lambda model: setattr(model, "_note", 1))
    first, second = trace_of(), trace_of()
    assert first._recording is second._recording
    assert watched(second) == watched(anew)
    first._model.layers[1].rate = 0.5
    assert second.is_current()
    second._model.layers[1].rate = 0.5
    assert not second.is_current()


def test_a_recording_that_holds_a_tensor_of_its_models_is_not_recalled(trace_of):
    def penalty(factor):
        regularizer = keras.regularizers.L2()
        regularizer.l2 = keras.ops.convert_to_tensor(factor)
        return lambda model: setattr(model.weights[0], "regularizer", regularizer)

    assert trace_of(penalty(0.1)).constants != trace_of(penalty(0.2)).constants


def test_pytorchs_hooks_and_modes_are_not_passed_over(trace_of):
    import torch

    from manyfit.training.engines.tracing import Unsupported

    def is_recalled(change=lambda model: None):
        with contextlib.suppress(Unsupported):
            return trace_of(change)._recording is plain._recording
        return False

    plain = trace_of()
    assert is_recalled()
    assert not is_recalled(lambda model: model.weights[0].value.register_hook(torch.neg))
    assert not is_recalled(lambda model: model.weights[0].value.requires_grad_(False))
    assert not is_recalled(lambda model: model.layers[0].register_forward_hook(lambda *a: None))
    with torch.nn.modules.module.register_module_forward_hook(lambda *a: None):
        assert not is_recalled()
    with torch.autocast("cpu"):
        assert not is_recalled()
