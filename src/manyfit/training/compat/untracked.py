"""State that training changes, and that Keras counts among no model's variables."""

from __future__ import annotations

from typing import Any

from manyfit.training.compat.keras_api import BACKEND, keras, to_numpy
from manyfit.training.spec import nest


def buffers_of(model: Any) -> list[Any]:
    """Those of wrapped PyTorch modules, such as a batch norm's averages. They are saved."""
    if BACKEND != "torch":
        return []
    wrapper = keras.layers.TorchModuleWrapper
    modules = (layer.module for layer in model._flatten_layers() if isinstance(layer, wrapper))
    return [buffer for module in modules for buffer in module.buffers()]


def state_of(model: Any) -> list[Any]:
    """The buffers, and what stateful recurrent layers carry from one batch to the next."""
    layers = model._flatten_layers()
    carried = [layer.states for layer in layers if isinstance(layer, keras.layers.RNN)]
    return [*buffers_of(model), *nest.leaves(carried)]


def read(state: list[Any]) -> list[Any]:
    return [to_numpy(part) for part in state]


def write(state: list[Any], values: list[Any]) -> None:
    """Unless they do not fit: a member of a population may have another batch size."""
    if [tuple(part.shape) for part in state] != [value.shape for value in values]:
        return
    for part, value in zip(state, values, strict=True):
        if hasattr(part, "assign"):
            part.assign(value)
        else:
            part.copy_(keras.ops.convert_to_tensor(value, value.dtype.name))
