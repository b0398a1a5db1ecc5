"""Gives a device to each operation in a step.

`tf.device` places the forward pass only. A tape's gradients are given no device, so all of them
would run on the first GPU, and draw every weight and activation there. But they are named after
the operations that they belong to, so the forward pass leaves its device in its names.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

_DEVICE_IN_NAME = re.compile(r"on_device(\d+)")
#: The size that is taken for a dimension which is not known yet, to compare tensors.
_ASSUMED_SIZE = 32


@contextlib.contextmanager
def on_device(devices: Sequence[str], index: int) -> Iterator[None]:
    """Put the operations made inside on a device. After `place`, their gradients are there too."""
    with tf.device(devices[index]), tf.name_scope(f"on_device{index}"):
        yield


def place(devices: Sequence[str]) -> None:
    """Give a device to each operation of the graph that has just been traced.

    An operation that belongs to no forward pass, such as a regularizer or the clipping of a
    gradient, goes where its largest input is.
    """
    if tf.executing_eagerly():
        return
    graph = tf.compat.v1.get_default_graph()
    indices = {_canonical(device): index for index, device in enumerate(devices)}
    assigned = {op: indices.get(_canonical(device)) for op, device in _captured(graph).items()}
    for operation in graph.get_operations():
        if operation in assigned:
            continue
        if operation.device:
            assigned[operation] = indices.get(_canonical(operation.device))
            continue
        marks = _DEVICE_IN_NAME.findall(operation.name)
        is_bound = any(tensor.dtype == tf.resource for tensor in operation.inputs)
        chosen = (
            int(marks[-1]) if marks and not is_bound else _device_of_inputs(operation, assigned)
        )
        assigned[operation] = chosen
        if chosen is not None and not is_bound:
            operation._set_device(devices[chosen])


def cond(devices: Sequence[str], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for a conditional, and `place` each of its branches as it is traced.

    A branch is a graph of its own, which is closed by the end of the step. With loss scaling or
    accumulated gradients, the whole update of the weights is in one.
    """

    def traced(branch: Callable[[], Any]) -> Any:
        result = branch()
        place(devices)
        return result

    def placed(argument: Any) -> Any:
        return functools.partial(traced, argument) if callable(argument) else argument

    place(devices)
    return original(*map(placed, args), **{name: placed(each) for name, each in kwargs.items()})


def _captured(graph: Any) -> dict[Any, str]:
    """Return the device of each input that a graph captures, through any graphs around it."""
    if not hasattr(graph, "captures"):
        return {}
    around = _captured(graph.outer_graph)
    return {
        inside.op: around.get(getattr(outside, "op", None), outside.device)
        for outside, inside in graph.captures
    }


def _device_of_inputs(operation: Any, assigned: dict[Any, int | None]) -> int | None:
    """Return the device of an operation's largest input. None stands for the first device.

    Of equal inputs, the one on the earliest device decides.
    """
    if not operation.inputs:
        return None
    largest = max(operation.inputs, key=lambda t: (_size(t), -(assigned.get(t.op) or 0)))
    return assigned.get(largest.op)


def _size(tensor: Any) -> float:
    if tensor.dtype == tf.resource:
        return math.inf
    shape = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    return math.prod(_ASSUMED_SIZE if size is None else size for size in shape)


def _canonical(device: str) -> tuple[str | None, int | None]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type, spec.device_index
