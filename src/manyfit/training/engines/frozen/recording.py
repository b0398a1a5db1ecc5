"""Observes the calls that a model makes, by running it on symbolic tensors.

A model's config would not do. Whether `training=False` reaches the layers inside a backbone, and
those after it, depends on the version of Keras.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import is_keras_own, keras, overrides
from manyfit.training.engines import patches
from manyfit.training.engines.frozen.graph import Call, Graph, Value, mask_of, values_in
from manyfit.training.engines.tracing import Unsupported
from manyfit.training.inspection.state_finder import Opaque, StateFinder


def is_plain_container(layer: Any) -> bool:
    """Tell whether a layer is a Functional or Sequential model that only calls its layers."""
    return (
        isinstance(layer, keras.Function | keras.Sequential)
        and isinstance(layer, keras.Layer)
        and not overrides(layer, "call", "__call__", "compute_mask")
        and layer.activity_regularizer is None
    )


def record_model(model: Any, x: Any, *, training: bool) -> Graph:
    """Return what a model does to batches that are like `x`, but for their number of rows."""

    def symbolic(array: Any) -> Any:
        dtype = keras.ops.convert_to_tensor(array[:0]).dtype
        return keras.KerasTensor((None, *array.shape[1:]), dtype)

    inputs = keras.tree.map_structure(symbolic, x)
    return _Recorder().record(lambda: model(inputs, training=training), inputs)


def record_inside(call: Call) -> Graph:
    """Return what a layer's own code does. Raise unless it only computes, with `keras.ops`."""

    def symbolic(leaf: Any) -> Any:
        return keras.KerasTensor(leaf.shape, leaf.dtype) if isinstance(leaf, Value) else leaf

    layer = call.layer
    args, kwargs = keras.tree.map_structure(symbolic, (call.args, call.kwargs))
    with _only_computing(layer):
        return _Recorder(layer).record(lambda: layer(*args, **kwargs), (args, kwargs))


class _Recorder:
    """Looks into plain containers, and into the layer that is `opened`."""

    def __init__(self, opened: Any = None) -> None:
        self._opened = opened
        self._calls: list[Call] = []
        #: By id, each symbolic tensor with its value.
        self._values: dict[int, tuple[Any, Value]] = {}
        #: By id, each layer with the numbers of its nodes, to which a symbolic call adds.
        self._nodes: dict[int, tuple[Any, int, int]] = {}
        self._is_in_a_leaf = False

    def record(self, function: Callable[[], Any], inputs: Any) -> Graph:
        def observing(stock: Callable[..., Any]) -> Callable[..., Any]:
            return lambda operation, /, *args, **kwargs: (
                stock(operation, *args, **kwargs)
                if self._is_in_a_leaf
                else self._on_call(operation, args, kwargs)
            )

        given = values_in(keras.tree.map_structure(self._define, inputs))
        try:
            with (
                patches.SYMBOLIC_CALL_OF_A_LAYER.applied(observing),
                patches.SYMBOLIC_CALL.applied(observing),
            ):
                outputs = self._as_values(function())
        finally:
            for layer, inbound, outbound in self._nodes.values():
                del layer._inbound_nodes[inbound:], layer._outbound_nodes[outbound:]
        for tensor, value in self._values.values():
            value.mask = self._as_values(mask_of(tensor))
        return Graph(given, self._calls, outputs).pruned()

    def _on_call(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = kwargs
        if isinstance(operation, keras.Layer):
            nodes = len(operation._inbound_nodes), len(operation._outbound_nodes)
            self._nodes.setdefault(id(operation), (operation, *nodes))
            if operation is self._opened or is_plain_container(operation):
                return operation.call(*args, **kwargs)
            named = _context_of(operation) | _without_implied_masks(operation, args, kwargs)
        given = self._as_values((args, named))
        self._is_in_a_leaf = True
        try:
            results = keras.tree.map_structure(_fresh, _results_of(operation, args, kwargs))
        finally:
            self._is_in_a_leaf = False
        outputs = values_in(keras.tree.map_structure(self._define, results))
        self._calls.append(Call(operation, given[0], given[1], values_in(given), outputs))
        return results

    def _define(self, leaf: Any) -> Any:
        if isinstance(leaf, keras.KerasTensor):
            self._values[id(leaf)] = leaf, Value(tuple(leaf.shape), leaf.dtype)
        return self._as_values(leaf)

    def _as_values(self, structure: Any) -> Any:
        def as_value(leaf: Any) -> Any:
            return self._values[id(leaf)][1] if isinstance(leaf, keras.KerasTensor) else leaf

        return keras.tree.map_structure(as_value, structure)


def _fresh(tensor: Any) -> Any:
    if tensor.sparse or getattr(tensor, "ragged", False):
        raise Unsupported("a tensor is sparse or ragged")
    return keras.KerasTensor(tensor.shape, tensor.dtype)


def _results_of(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inner = operation._flatten_layers() if isinstance(operation, keras.Layer) else []
    if not any(map(_may_run_users_code, inner)):
        return operation.compute_output_spec(*args, **kwargs)
    # Such code may set `training` for the layers after it, so its declared shape is not enough.
    with _leaving_no_trace(operation):
        return keras.src.backend.compute_output_spec(operation.call, *args, **kwargs)


def _may_run_users_code(layer: Any) -> bool:
    return isinstance(layer, keras.Model | keras.layers.Lambda) or not is_keras_own(type(layer))


def _context_of(layer: Any) -> dict[str, Any]:
    """Return the arguments that a layer inherits from the calls around it."""
    context = vars(layer._get_call_context())
    if context.keys() - {"entry_layer", "training"}:
        raise Unsupported("the model has a call context of its own")
    return {"training": context.get("training")}


def _without_implied_masks(layer: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Leave out the masks that Keras has taken from the tensors, as it will again."""
    if not (names := [name for name in kwargs if name.endswith("mask")]):
        return kwargs
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    tensors = {f"{name}_mask": value for name, value in given.items()}
    tensors["mask"] = next(iter(given.values()))

    def is_implied(name: str) -> bool:
        masks = map(mask_of, keras.tree.flatten(tensors.get(name, ())))
        return [*map(id, masks)] == [*map(id, keras.tree.flatten(kwargs[name]))]

    return {name: kwargs[name] for name in kwargs if not (name in names and is_implied(name))}


@contextlib.contextmanager
def _leaving_no_trace(layer: Any) -> Iterator[None]:
    """Undo what the block does to Python's objects, and raise if it has done anything."""
    layers = layer._flatten_layers()
    tracked = [*layer.variables, *(v for each in layers for v in each.metrics_variables)]
    places = StateFinder(tracked, with_logs=True).find("layer", layer).values()
    before, randomness = [(place, place.read()) for place in places], RandomState.capture()
    has_changed = False
    try:
        yield
    finally:
        randomness.install()
        for place, values in before:
            for key, value in place.differences(place.read(), values).items():
                has_changed = True
                if not isinstance(place, Opaque):
                    place.write(key, value)
    if has_changed:
        raise Unsupported("a layer changes an object of Python's")


@contextlib.contextmanager
def _only_computing(layer: Any) -> Iterator[None]:
    """Raise if the block draws a number, assigns to a variable or adds a loss, and undo that."""

    def refusing(stock: Callable[..., Any]) -> Callable[..., Any]:
        def refuse() -> None:
            raise Unsupported("a layer draws from Keras's global generator")

        return refuse

    randomness = RandomState.capture().digest()
    with (
        _leaving_no_trace(layer),
        patches.GLOBAL_SEED_GENERATOR.applied(refusing),
        keras.StatelessScope(collect_losses=True) as scope,
    ):
        yield
        if scope.state_mapping or scope.losses or RandomState.capture().digest() != randomness:
            raise Unsupported("a layer does more than compute")
