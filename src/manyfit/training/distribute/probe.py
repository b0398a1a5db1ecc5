"""Calls of a model on some rows of a batch, on one device, which leave no trace."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from manyfit.training.compat.keras_api import keras
from manyfit.training.distribute.draws import Draws
from manyfit.training.distribute.effects import Effect, Recording, Scene, is_seed, normalizes_batch
from manyfit.training.distribute.hooks import wrapping
from manyfit.training.distribute.rules import Frozen, Leaf, Sample
from manyfit.training.spec import nest

if TYPE_CHECKING:
    from manyfit.training.distribute.replicas import Replicas

_TINY = 1e-6


class Probe:
    """What both backends share of `rules.Probe`. The arguments are concrete tensors."""

    def __init__(
        self, distribution: Replicas, scene: Scene, call: Callable[..., Any], arguments: Any
    ) -> None:
        self._spread, self._scene, self._call, self._arguments = (
            distribution,
            scene,
            call,
            arguments,
        )
        self.rows = int(distribution.batch_in(arguments).shape[0])
        self.share = max(1, self.rows // distribution.count)
        is_half = any("16" in str(each.compute_dtype) for each in scene.model._flatten_layers())
        is_cpu = "cpu" in str(distribution.devices[0]).lower()  # A GPU's kernels differ by shape.
        self.tolerances = 2e-2 if is_half else 1e-4, 1e-3 if is_cpu and not is_half else 5e-2
        self._thread = threading.current_thread()
        self._seeds: dict[int, Callable[[], None]] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Around all calls. Generators go on from call to call, and are put back at the end."""
        self._state = self._scene.state()
        self._spread.thread.probe = self
        try:
            with self.isolated():
                yield
        finally:
            self._spread.thread.probe = None
            self._state.restore()
            self._scene.model._clear_losses()
            for undo in self._seeds.values():
                undo()

    def new_draws(self) -> Draws:
        return Draws(self.concatenate)

    def call(
        self, parts: Sequence[slice], draws: Draws, frozen: Frozen, *, is_followed: bool = False
    ) -> dict[Leaf, Sample]:
        def call_layer(original: Callable[..., Any], layer: Any, /, *args: Any, **kw: Any) -> Any:
            if not (self.is_own_thread() and frozen(layer)):
                return original(layer, *args, **kw)
            args, kw = _for_inference(layer, args, kw)
            outputs = original(layer, *args, **kw)
            return self.rescaled(outputs, draws) if normalizes_batch(layer) else outputs

        args, kwargs = nest.map_leaves(lambda value: self._select(value, parts), self._arguments)
        recording = Recording(self._scene)
        draws.begin_call()
        try:
            with (
                wrapping(keras.layers.Layer, "__call__", call_layer),
                self.calling(recording, draws),
            ):
                self._spread.record(recording, lambda: self._call(*args, **kwargs))
            return {
                (key, index): self._sample(effect, array)
                for key, effect in recording.effects.items()
                for index, array in enumerate(map(self.to_numpy, effect.values))
                if array is not None and array.dtype.kind in "biufc"
            }
        finally:
            if not is_followed:
                self._state.restore()

    def allows_assignment(self, variable: Any) -> bool:
        """Of the variables whose changes are not recorded, only generators may change."""
        if is_seed(variable) and id(variable) not in self._seeds:
            self._seeds[id(variable)] = self._scene.access.shield(variable)
        return is_seed(variable)

    def rescaled(self, tensor: Any, draws: Draws) -> Any:
        """Stand in for batch normalization, with one factor that the first call fixes.

        In a deep model that has not trained yet, the signal would otherwise die out.
        """
        if (array := self.to_numpy(tensor)) is None or not array.size:
            return tensor
        size = float(draws.repeat(np.sqrt(np.mean(array**2)), "rescaled"))
        scaled = tensor / size if _TINY < size < np.inf else tensor
        if (mask := getattr(tensor, "_keras_mask", None)) is not None:
            scaled._keras_mask = mask
        return scaled

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    # For each backend:

    def isolated(self) -> contextlib.AbstractContextManager[Any]:
        """Around all calls."""
        raise NotImplementedError

    def calling(self, recording: Recording, draws: Draws) -> contextlib.AbstractContextManager[Any]:
        """Around one call. Inside, random operations get their results from `draws`."""
        raise NotImplementedError

    def take(self, tensor: Any, parts: Sequence[slice]) -> Any:
        """Return these rows of a tensor, one part after the other."""
        raise NotImplementedError

    def concatenate(self, tensors: list[Any], axis: int) -> Any:
        raise NotImplementedError

    def to_numpy(self, value: Any) -> Any:
        """Return None for a value that is no dense tensor."""
        raise NotImplementedError

    def _select(self, value: Any, parts: Sequence[slice]) -> Any:
        if not (self._spread.is_tensor(value) and len(value.shape)) or value.shape[0] != self.rows:
            return value
        taken = self.take(value, parts)
        if (mask := getattr(value, "_keras_mask", None)) is not None:
            taken._keras_mask = self.take(mask, parts)
        return taken

    def _sample(self, effect: Effect, array: Any) -> Sample:
        array = np.nan_to_num(array.astype(np.result_type(array, np.float64)), posinf=0, neginf=0)
        if effect.before is None:
            return Sample(effect, array)
        after = self.to_numpy(effect.before) + array
        return Sample(effect, array, 2e-7 * float(np.linalg.norm(np.nan_to_num(after).ravel())))


def _for_inference(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return a layer's arguments with `training=False`, if its `call` takes that."""
    parameters = inspect.signature(layer.call).parameters
    if "training" not in parameters:
        return args, kwargs
    position = list(parameters).index("training")
    if position < len(args) and parameters["training"].kind is not inspect.Parameter.KEYWORD_ONLY:
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, kwargs | {"training": False}
