"""Divides a model's graph into its frozen part and its head."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.frozen.augmentation import is_augmentation
from manyfit.training.engines.frozen.graph import Call, Graph, Value, values_in
from manyfit.training.engines.frozen.rowwise import is_rowwise

#: A part with few weights, such as a first convolution, may make a row so many times as large.
_MOST_GROWTH = 4


class Division(NamedTuple):
    #: Its outputs are the features: all that the head reads, be it only an input.
    part: Graph
    head: Graph
    #: The part's calls that augment its input, so that a row has other features in each epoch.
    draws: list[Call]


def has_frozen_kernel(layer: Any) -> bool:
    """Tell whether a layer multiplies by frozen weights, beside which other work is trivial."""
    if isinstance(layer, keras.layers.Embedding):
        return False
    if any(len(weight.shape) > 1 for weight in layer._non_trainable_variables):
        return not isinstance(layer, keras.layers.Normalization)
    own = (weight for weight in layer._trainable_variables if not weight.trainable)
    return any(len(weight.shape) > 1 for weight in own) or any(
        map(has_frozen_kernel, layer._layers)
    )


def divide(graph: Graph, head_layers: Iterable[Any] = ()) -> Division | None:
    """Return None if there is no frozen part, short of those layers, that is worth the trouble."""
    barred = set(map(id, head_layers))
    calls = [c for c in graph.calls if not (id(c.operation) in barred or _is_trained(c))]
    drawing = set(filter(is_augmentation, calls))
    frozen = _frozen_calls(graph.inputs, calls, drawing)
    while True:
        frozen = _around_kernels(frozen)
        inside = set(frozen)
        others = [call for call in graph.calls if call not in inside]
        read = {*_inputs_of(others), *values_in(graph.outputs)}
        made = (*graph.inputs, *(value for call in frozen for value in call.outputs))
        features = [value for value in made if value in read]
        if not (masked := {value for value in features if value.mask}):
            break
        frozen = _reached(graph, (call for call in frozen if masked.isdisjoint(call.outputs)))
        if len(frozen) == len(inside):
            return None
    part, head = Graph(graph.inputs, frozen, features), Graph(features, others, graph.outputs)
    if not frozen or {*map(id, part.variables)} & {*map(id, head.variables)}:
        return None
    if _inflates(part):
        return None
    return Division(part, head, [call for call in frozen if call in drawing])


def _frozen_calls(
    inputs: Iterable[Value], candidates: list[Call], drawing: set[Call]
) -> list[Call]:
    """Return the calls that follow from a row, frozen weights and augmentation before those."""
    known, late, calls = set(inputs), set[Value](), []
    for call in candidates:
        if not known.issuperset(call.inputs):
            continue
        is_late = not late.isdisjoint(call.inputs)
        if not is_late if call in drawing else is_rowwise(call):
            calls.append(call)
            known.update(call.outputs)
            late.update(call.outputs if is_late or _has_kernel(call) else ())
    return calls


def _around_kernels(calls: Sequence[Call]) -> list[Call]:
    """Keep the calls with a kernel, those that follow from one, and all that these need."""
    late: set[Value] = set()
    for call in calls:
        if _has_kernel(call) or not late.isdisjoint(call.inputs):
            late.update(call.outputs)
    kept = []
    for call in reversed(calls):
        if not late.isdisjoint(call.outputs):
            late.update(call.inputs)
            kept.append(call)
    return kept[::-1]


def _reached(graph: Graph, calls: Iterable[Call]) -> list[Call]:
    """Keep the calls that need no others than these."""
    known, kept = set(graph.inputs), []
    for call in calls:
        if known.issuperset(call.inputs):
            known.update(call.outputs)
            kept.append(call)
    return kept


def _inflates(part: Graph) -> bool:
    """Tell whether the features take longer to keep and to read than to compute."""
    weights = sum(math.prod(variable.shape) for variable in part.variables)
    return _size_of_a_row(part.outputs) > max(_MOST_GROWTH * _size_of_a_row(part.inputs), weights)


def _size_of_a_row(values: Iterable[Value]) -> int:
    return sum(math.prod(size or 1 for size in value.shape[1:]) for value in values)


def _is_trained(call: Call) -> bool:
    return any(variable.trainable for variable in Graph([], [call], None).variables)


def _has_kernel(call: Call) -> bool:
    return call.layer is not None and has_frozen_kernel(call.layer)


def _inputs_of(calls: Iterable[Call]) -> list[Value]:
    return [value for call in calls for value in call.inputs]
