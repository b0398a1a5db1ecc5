"""Holds a compiled step to the one that Keras would run eagerly.

Keras runs a whole model eagerly for one layer such as `RandomRotation`. The model's Python then
runs in every step, so it may be compiled only if that Python does nothing but compute.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from manyfit.training.compat.global_state import RandomState
from manyfit.training.engines import patches
from manyfit.training.engines.agreement import changes_agree
from manyfit.training.engines.tracing import Unsupported
from manyfit.training.inspection.state_finder import Opaque, StateFinder

_EAGER = "the model runs eagerly, and "
#: For each program and its constants, whether they gave the eager step's result.
_agrees: dict[Hashable, bool] = {}


class PythonState:
    """The Python objects that a model's step can reach, and their values."""

    def __init__(self, model: Any, variables: list[Any]) -> None:
        self._places = StateFinder(variables, with_logs=True).find("model", model)
        self._values = {path: place.read() for path, place in self._places.items()}

    def is_unchanged(self) -> bool:
        return not any(self._changes())

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Raise `Unsupported` if the block draws a number or changes a value, and undo that."""
        before = RandomState.capture()
        try:
            yield
        finally:
            has_drawn, changes = (
                RandomState.capture().digest() != before.digest(),
                [*self._changes()],
            )
            before.install()
            for path, key, value in changes:
                if not isinstance(self._places[path], Opaque):
                    self._places[path].write(key, value)
        if has_drawn:
            raise Unsupported(f"{_EAGER}its step draws a random number in Python")
        for path, key, _ in changes:
            raise Unsupported(f"{_EAGER}its step changes `{key or path[-1]}`")

    def _changes(self) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
        """Yield each changed value's path and key, with what it was."""
        for path, place in self._places.items():
            for key, value in place.differences(place.read(), self._values[path]).items():
                yield path, key, value


def with_traceable_crops() -> contextlib.AbstractContextManager[Any]:
    def cropping_first(stock: Callable[..., Any]) -> Callable[..., Any]:
        def transform_images(layer: Any, images: Any, transformation: Any, **named: Any) -> Any:
            (top, left), rank = transformation, len(images.shape)
            if isinstance(top, jax.core.Tracer):
                images = jax.lax.dynamic_slice_in_dim(
                    images, top, layer.height, layer.height_axis % rank
                )
                images = jax.lax.dynamic_slice_in_dim(
                    images, left, layer.width, layer.width_axis % rank
                )
                top = left = 0
            return stock(layer, images, (top, left), **named)

        return transform_images

    return patches.RANDOM_CROP.applied(cropping_first)


def check_agreement(
    key: Hashable, eager: Callable[[], Any], compiled: Callable[[], Any], start: list[Any]
) -> None:
    """Raise `Unsupported` unless both functions make the same of the variables' values."""
    if key not in _agrees:
        states = start, compiled()[: len(start)], eager()[: len(start)]
        _agrees[key] = changes_agree(*jax.tree.map(np.asarray, states))
    if not _agrees[key]:
        raise Unsupported(f"{_EAGER}a compiled step gave another result")
