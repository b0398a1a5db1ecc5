"""The device of each operation in a step.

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

_MARK = re.compile(r"on_device(\d+)")
#: Taken for a dimension that is not known yet, to compare the sizes of tensors.
_ROWS = 32


@contextlib.contextmanager
def on_device(devices: Sequence[str], index: int) -> Iterator[None]:
    """The operations made inside run there, and after `place` their gradients do too."""
    with tf.device(devices[index]), tf.name_scope(f"on_device{index}"):
        yield


def place(devices: Sequence[str]) -> None:
    """Call this when a step has been traced.

    An operation that belongs to no forward pass, such as a regularizer or the clipping of a
    gradient, goes where its largest input is.
    """
    if tf.executing_eagerly():
        return
    graph = tf.compat.v1.get_default_graph()
    indices = {_canonical(device): index for index, device in enumerate(devices)}
    homes = {op: indices.get(_canonical(device)) for op, device in _captured(graph).items()}
    for operation in graph.get_operations():
        if operation in homes:
            continue
        if operation.device:
            homes[operation] = indices.get(_canonical(operation.device))
            continue
        marks = _MARK.findall(operation.name)
        is_bound = any(tensor.dtype == tf.resource for tensor in operation.inputs)
        home = int(marks[-1]) if marks and not is_bound else _home_of_inputs(operation, homes)
        homes[operation] = home
        if home is not None and not is_bound:
            operation._set_device(devices[home])


def cond(devices: Sequence[str], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A conditional, whose branches are graphs of their own, and closed by the end of the step.

    With loss scaling or accumulated gradients, the whole update of the weights is in one.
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
    """The device of what the graph takes from outside, through however many graphs around it."""
    if not hasattr(graph, "captures"):
        return {}
    around = _captured(graph.outer_graph)
    return {
        inside.op: around.get(getattr(outside, "op", None), outside.device)
        for outside, inside in graph.captures
    }


def _home_of_inputs(operation: Any, homes: dict[Any, int | None]) -> int | None:
    """Of equal inputs, the one on the earliest device decides. None stands for the first."""
    if not operation.inputs:
        return None
    largest = max(operation.inputs, key=lambda t: (_size(t), -(homes.get(t.op) or 0)))
    return homes.get(largest.op)


def _size(tensor: Any) -> float:
    if tensor.dtype == tf.resource:
        return math.inf
    shape = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    return math.prod(_ROWS if size is None else size for size in shape)


def _canonical(device: str) -> tuple[str | None, int | None]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type, spec.device_index
