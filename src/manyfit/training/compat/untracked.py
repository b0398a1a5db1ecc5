"""State that training changes, and that Keras counts among no model's variables."""

from __future__ import annotations

from typing import Any

from manyfit.training.compat.keras_api import BACKEND, keras
from manyfit.training.spec import nest


def buffers_of(model: Any) -> list[Any]:
    """Return the saved buffers of wrapped PyTorch modules, such as a batch norm's averages."""
    if BACKEND != "torch":
        return []
    wrapper = keras.layers.TorchModuleWrapper
    modules = (layer.module for layer in model._flatten_layers() if isinstance(layer, wrapper))
    return [buffer for module in modules for buffer in module.buffers()]


def state_of(model: Any) -> list[Any]:
    """Return the buffers, and what stateful recurrent layers carry from one batch to the next."""
    layers = model._flatten_layers()
    carried = [layer.states for layer in layers if isinstance(layer, keras.layers.RNN)]
    return [*buffers_of(model), *nest.leaves(carried)]
