"""Copies the values of variables to the host. Each read of a GPU waits, so many go together."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, keras, to_numpy

#: A bundle takes this much room on the device and on the host, beside the variables.
_MOST_VALUES = 1 << 20
#: The kind of device whose reads cost nothing.
_HOST = "cpu"


def value_of(variable: Any) -> Any:
    if BACKEND == "torch" and isinstance(variable, keras.Variable):
        tensor = variable.value.detach()
        # NumPy's view would end the sharing of a frozen weight's memory, since it could write.
        return keras.ops.convert_to_numpy(tensor.clone() if tensor.is_cpu else tensor)
    if BACKEND == "tensorflow" and type(own := _tensor_of(variable)).__name__ == "ResourceVariable":
        return np.asarray(own.value().numpy())  # Its own `numpy` takes a further operation.
    return to_numpy(variable)


def values_of(variables: Iterable[Any]) -> list[Any]:
    return list(each_value_of(variables))


def each_value_of(variables: Iterable[Any]) -> Iterator[Any]:
    """Yield the values, without holding more than a bundle of them."""
    if BACKEND == "tensorflow":  # There joining takes an operation for each, as reading does.
        yield from map(value_of, variables)
        return
    for bundle in _bundles(variables):
        yield from _read_at_once(bundle) if BACKEND == "jax" else _read_joined(bundle)


def _bundles(variables: Iterable[Any]) -> Iterator[list[Any]]:
    bundle: list[Any] = []
    room = _MOST_VALUES
    for variable in variables:
        size = math.prod(variable.shape)
        if bundle and size > room:
            yield bundle
            bundle, room = [], _MOST_VALUES
        bundle.append(variable)
        room -= size
    if bundle:
        yield bundle


def _tensor_of(variable: Any) -> Any:
    return variable.value if not IS_KERAS_2 and isinstance(variable, keras.Variable) else variable


def _read_at_once(variables: list[Any]) -> list[Any]:
    """Have JAX begin all copies, and only then wait for the first."""
    tensors = [*map(_tensor_of, variables)]
    for tensor in tensors if sys.modules["jax"].default_backend() != _HOST else ():
        if hasattr(tensor, "copy_to_host_async") and tensor.is_fully_addressable:
            tensor.copy_to_host_async()
    return [*map(to_numpy, tensors)]


def _read_joined(variables: list[Any]) -> list[Any]:
    """Have PyTorch join the tensors of each device and type, and read that."""
    torch, tensors = sys.modules["torch"], [*map(_tensor_of, variables)]
    groups: dict[object, list[int]] = {}
    for n, tensor in enumerate(tensors):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type != _HOST:
            groups.setdefault((tensor.device, tensor.dtype), []).append(n)
    values = {}
    for group in (group for group in groups.values() if len(group) > 1):
        rest = to_numpy(torch.cat([tensors[n].detach().reshape(-1) for n in group]))
        for n in group:
            size = tensors[n].numel()
            values[n], rest = rest[:size].reshape(tuple(tensors[n].shape)), rest[size:]
    return [values[n] if n in values else value_of(each) for n, each in enumerate(variables)]
