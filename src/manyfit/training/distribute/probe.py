"""Calls a model on some rows of a batch, on one device, and leaves no trace of that."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyfit.training.compat.keras_api import keras
from manyfit.training.distribute import patches
from manyfit.training.distribute.draws import Draws
from manyfit.training.distribute.effects import (
    CalledModel,
    CallRecording,
    Effect,
    Leaf,
    is_seed,
    normalizes_batch,
)
from manyfit.training.distribute.patches import around
from manyfit.training.spec import nest

#: Tells whether a layer is to run as for inference.
LayerFilter = Callable[[Any], bool]

#: How far rounding may move a sum between calls of one shape, relative to the sum.
_SAME_SHAPE_ROUNDING, _SAME_SHAPE_ROUNDING_IN_HALF = 1e-4, 2e-2
#: The same between shapes. It is coarse in half precision, and on a GPU, whose kernels differ.
_ANY_SHAPE_ROUNDING, _ANY_SHAPE_ROUNDING_IF_COARSE = 1e-3, 5e-2
#: The relative error of a float32 variable, which limits how well its change is known.
_VARIABLE_ROUNDING = 2e-7
#: A smaller signal is not rescaled, since that would only blow up its rounding.
_TINY = 1e-6


class Sample(NamedTuple):
    """One tensor of one of a probe's calls."""

    effect: Effect
    array: NDArray[Any]
    #: How far rounding may have moved the array, where that is a difference of larger numbers.
    error: float = 0.0


class Probe:
    """Calls a model on some rows of one batch of concrete tensors. Each backend has a subclass.

    Args:
        arguments: The `(args, kwargs)` of `function`, with all `rows` of the batch.
        replicas: The number of replicas among which a step divides the rows.
        record: Runs a function, and notes its effects in a `CallRecording`.
    """

    def __init__(
        self,
        called: CalledModel,
        function: Callable[..., Any],
        arguments: Any,
        *,
        rows: int,
        replicas: int,
        device: Any,
        record: Callable[[CallRecording, Callable[[], Any]], None],
    ) -> None:
        self._called, self._function, self._arguments = called, function, arguments
        self._device, self._record = device, record
        self.rows = rows
        #: The number of rows that each replica has.
        self.share = max(1, rows // replicas)
        is_half = any("16" in str(each.compute_dtype) for each in called.model._flatten_layers())
        is_coarse = is_half or "cpu" not in str(device).lower()
        #: How far rounding may move a sum, relative to it, at one shape and between shapes.
        self.tolerances = (
            _SAME_SHAPE_ROUNDING_IN_HALF if is_half else _SAME_SHAPE_ROUNDING,
            _ANY_SHAPE_ROUNDING_IF_COARSE if is_coarse else _ANY_SHAPE_ROUNDING,
        )
        self._thread = threading.current_thread()
        self._seeds: dict[int, Callable[[], None]] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Enclose all calls. Generators go on from call to call, and are put back at the end."""
        self._state = self._called.state()
        try:
            with self.isolated():
                yield
        finally:
            self._state.restore()
            self._called.model._clear_losses()
            for undo in self._seeds.values():
                undo()

    def new_draws(self) -> Draws:
        return Draws(self.concatenate)

    def call(
        self,
        parts: Sequence[slice],
        draws: Draws,
        frozen: LayerFilter,
        *,
        is_followed: bool = False,
    ) -> dict[Leaf, Sample]:
        """Call the model on these parts of the batch, and return each tensor of its effects.

        With `is_followed`, the next call finds the attributes as this one leaves them.
        """

        def call_layer(original: Callable[..., Any], layer: Any, /, *args: Any, **kw: Any) -> Any:
            if not (self.is_own_thread() and frozen(layer)):
                return original(layer, *args, **kw)
            args, kw = _for_inference(layer, args, kw)
            outputs = original(layer, *args, **kw)
            return self.rescaled(outputs, draws) if normalizes_batch(layer) else outputs

        args, kwargs = nest.map_leaves(lambda value: self._select(value, parts), self._arguments)
        recording = CallRecording(self._called)
        draws.begin_call()
        try:
            with (
                patches.LAYER_CALL.applied(around(call_layer), keras.layers.Layer),
                self.calling(recording, draws),
            ):
                self._record(recording, lambda: self._function(*args, **kwargs))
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
        """Tell whether a variable whose changes are not recorded may change. Only a seed may."""
        if is_seed(variable) and id(variable) not in self._seeds:
            self._seeds[id(variable)] = self._called.access.shield(variable)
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

    # Each backend defines these.

    def isolated(self) -> AbstractContextManager[Any]:
        """Return a context for all calls, which keeps them from disturbing the running step."""
        raise NotImplementedError

    def calling(self, recording: CallRecording, draws: Draws) -> AbstractContextManager[Any]:
        """Return a context for one call, in which random operations take from `draws`."""
        raise NotImplementedError

    def take(self, tensor: Any, parts: Sequence[slice]) -> Any:
        """Return these rows of a tensor, one part after the other."""
        raise NotImplementedError

    def concatenate(self, tensors: list[Any], axis: int) -> Any:
        raise NotImplementedError

    def to_numpy(self, value: Any) -> Any:
        """Return a dense tensor as an array, and None for any other value."""
        raise NotImplementedError

    def _select(self, value: Any, parts: Sequence[slice]) -> Any:
        has_rows = self._called.finder.is_tensor(value) and len(value.shape)
        if not has_rows or value.shape[0] != self.rows:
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
        size = float(np.linalg.norm(np.nan_to_num(after).ravel()))
        return Sample(effect, array, _VARIABLE_ROUNDING * size)


def _for_inference(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return a layer's arguments with `training=False`, if its `call` takes that."""
    parameters = inspect.signature(layer.call).parameters
    if "training" not in parameters:
        return args, kwargs
    position = list(parameters).index("training")
    if position < len(args) and parameters["training"].kind is not inspect.Parameter.KEYWORD_ONLY:
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, kwargs | {"training": False}
