"""A model's calls as a flat list, without its nested models."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyfit.training.compat.keras_api import keras


@dataclass(eq=False)
class Value:
    """A tensor in a graph. The size of the batch is None in its shape."""

    shape: tuple[int | None, ...]
    dtype: str
    #: The mask that Keras passes along with the tensor.
    mask: Value | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer, or of a function of `keras.ops`."""

    operation: Any
    #: These have a `Value` in place of each tensor that depends on the batch.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def layer(self) -> Any:
        return self.operation if isinstance(self.operation, keras.Layer) else None

    def run(self, tensors: dict[Value, Any]) -> None:
        args, kwargs = _filled((self.args, self.kwargs), tensors)
        results = keras.tree.flatten(self.operation(*args, **kwargs))
        tensors.update(zip(self.outputs, results, strict=True))
        # Keras carries a mask across the conversion of a layer's input.
        if self.layer is None and self.outputs[0].mask:
            _masking().set_keras_mask(results[0], mask_of(tensors[self.inputs[0]]))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Value]
    calls: Sequence[Call]
    #: The result, with a `Value` in place of each tensor.
    outputs: Any

    def run(self, inputs: Iterable[Any]) -> Any:
        tensors = dict(zip(self.inputs, inputs, strict=True))
        last_reader = {value: call for call in self.calls for value in call.inputs}
        results = set(values_in(self.outputs))
        for call in self.calls:
            call.run(tensors)
            for value in set(call.inputs) - results:
                if last_reader[value] is call:
                    del tensors[value]
        return _filled(self.outputs, tensors)

    def pruned(self) -> Graph:
        """Drop the functions whose results nothing reads. A layer may act in other ways too."""
        needed, calls = set(values_in(self.outputs)), []
        for call in reversed(self.calls):
            if call.layer is not None or not needed.isdisjoint(call.outputs):
                needed.update(call.inputs)
                calls.append(call)
        return replace(self, calls=calls[::-1])

    @property
    def layers(self) -> list[Any]:
        layers = (call.layer for call in self.calls if call.layer is not None)
        return list({id(layer): layer for layer in layers}.values())

    @property
    def variables(self) -> list[Any]:
        """Those of the layers, and those that a function is given."""
        given = [(call.args, call.kwargs) for call in self.calls if call.layer is None]
        found = [leaf for leaf in keras.tree.flatten(given) if isinstance(leaf, keras.Variable)]
        found += (variable for layer in self.layers for variable in layer.variables)
        return list({id(variable): variable for variable in found}.values())


def values_in(structure: Any) -> list[Value]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, Value)]


def mask_of(tensor: Any) -> Any:
    return _masking().get_keras_mask(tensor)


def _masking() -> Any:
    return sys.modules["keras.src.backend.common.masking"]


def _filled(structure: Any, tensors: dict[Value, Any]) -> Any:
    def fill(leaf: Any) -> Any:
        return tensors[leaf] if isinstance(leaf, Value) else leaf

    return keras.tree.map_structure(fill, structure)
