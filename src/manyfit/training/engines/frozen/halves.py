"""The frozen part and the head as Keras models, which share the layers of the trial's model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from manyfit.training.compat.keras_api import BACKEND, keras
from manyfit.training.engines.frozen.graph import Graph, Value, mask_of
from manyfit.training.engines.tracing import Unsupported

#: What `compile` leaves on a model for its steps.
COMPILED = (
    *("optimizer", "_compile_loss", "_compile_metrics", "_loss_tracker"),
    *("compiled", "steps_per_execution"),
)


class _Half(keras.Model):
    def __init__(self, model: Any, graph: Graph, name: str) -> None:
        super().__init__(name=name, dtype=model.dtype_policy, autocast=False)
        self._convert_input_args = False
        self._graph, self._jit_compile = graph, model.jit_compile
        self._layers.extend(graph.layers)
        # What a first call would set, which on PyTorch would pass for a part of the step.
        self.built, self._called, self._parent_path = True, True, ""


class PartModel(_Half):
    """Its `test_step` logs the features, so that a backend can trace and run it like any step."""

    def __init__(self, model: Any, graph: Graph) -> None:
        super().__init__(model, graph, "frozen_part")
        self.optimizer = self._compile_loss = self._compile_metrics = None

    def call(self, inputs: Any) -> list[Any]:
        graph, inputs = self._graph, keras.tree.flatten(inputs)
        features = graph.run(inputs)
        # The batches of a data set may have other sizes than the one that was observed.
        if _have_shapes(inputs, graph.inputs) and not _have_shapes(features, graph.outputs):
            raise Unsupported("a feature has another shape than its layer declares")
        return [*map(_as_stored, features, graph.outputs)]

    def test_step(self, *given: Any) -> Any:
        if BACKEND != "jax":
            return {"features": self(given[0])}
        (trainable, others, metrics), x = given
        features, others = self.stateless_call(trainable, others, x)
        return {"features": features}, (trainable, others, metrics)


@dataclass(frozen=True)
class _State:
    """Keeps Keras from tracking these a second time."""

    variables: list[Any]
    trainable_variables: list[Any]
    trainable_weights: list[Any]
    metrics: list[Any]


class HeadModel(_Half):
    """Takes the model's own steps on features, without the variables of the frozen part."""

    def __init__(self, model: Any, graph: Graph, part: Graph) -> None:
        super().__init__(model, graph, "head")
        frozen = set(map(id, part.variables))
        own = [variable for variable in model.variables if id(variable) not in frozen]
        # In the model's order, which is the optimizer's.
        self._state = _State(own, model.trainable_variables, model.trainable_weights, model.metrics)
        self.__dict__.update({name: getattr(model, name) for name in COMPILED})

    def call(self, features: Any) -> Any:
        pairs = zip(features, self._graph.inputs, strict=True)
        return self._graph.run(keras.ops.cast(tensor, value.dtype) for tensor, value in pairs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.trainable_weights:
            weight.value.grad = None

    @property
    def variables(self) -> list[Any]:
        return list(self._state.variables)

    @property
    def trainable_variables(self) -> list[Any]:
        return list(self._state.trainable_variables)

    @property
    def trainable_weights(self) -> list[Any]:
        return list(self._state.trainable_weights)

    @property
    def metrics(self) -> list[Any]:
        return list(self._state.metrics)


def _have_shapes(tensors: list[Any], values: Sequence[Value]) -> bool:
    return [tuple(tensor.shape[1:]) for tensor in tensors] == [value.shape[1:] for value in values]


def _as_stored(feature: Any, value: Value) -> Any:
    """Widen a feature to the type of float that batches have, which must lose nothing."""
    dtype, floatx = keras.backend.standardize_dtype(feature.dtype), keras.backend.floatx()
    has_mask = mask_of(feature) is not None
    if has_mask or dtype != value.dtype:
        raise Unsupported("a feature is not as its layer declares")
    if "float" not in dtype or dtype == floatx:
        return feature
    if dtype not in ("float16", "bfloat16") or floatx != "float32":
        raise Unsupported(f"a feature has the type {dtype}")
    return keras.ops.cast(feature, floatx)
