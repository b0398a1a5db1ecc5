"""The values of frozen weights, which a process holds once for all its trials."""

from __future__ import annotations

import hashlib
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyfit.data import ALIGNMENT
from manyfit.training.compat.keras_api import (
    BACKEND,
    IS_KERAS_2,
    can_build_early,
    is_on_a_gpu,
    unbuilt_parts,
)
from manyfit.training.compat.reading import each_value_of, value_of

_LEAST_VALUES = 1024


class _Kept:
    """One weight's value, and a tensor of it from which variables are copied when written to."""

    def __init__(self, value: Any, digest: bytes) -> None:
        memory = np.empty(value.nbytes + ALIGNMENT, np.uint8)
        self.array = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % ALIGNMENT)
        self.array[...] = value
        self.array.flags.writeable = False
        self.digest, self._tensor = digest, None

    def equals(self, value: Any) -> bool:
        return value is self.array or bool(value.tobytes() == self.array.tobytes())

    def lend(self, variable: Any) -> None:
        if BACKEND == "jax":  # It reads aligned memory in place, and donates only its own.
            variable._direct_assign(sys.modules["jax"].device_put(self.array))
        elif BACKEND == "tensorflow":  # It copies a buffer that others hold before any write.
            if self._tensor is None:
                self._tensor = variable.value.read_value()
            variable.value.assign(self._tensor, read_value=False)
        else:
            if self._tensor is None:
                self._tensor = variable.value.detach().clone()
            variable.value.data = sys.modules["torch"]._lazy_clone(self._tensor)


_kept: weakref.WeakValueDictionary[bytes, _Kept] = weakref.WeakValueDictionary()


class FrozenWeights:
    """Some weights, and the values that they have now."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._pairs = {id(variable): (variable, _keep(variable)) for variable in variables}
        digests = (kept.digest for _, kept in self._pairs.values())
        self.digest = hashlib.sha256(b"".join(digests)).hexdigest()
        self.bytes = sum(kept.array.nbytes for _, kept in self._pairs.values())

    @classmethod
    def of(cls, model: Any) -> FrozenWeights:
        """Return the weights of a model's frozen layers, unless they are too few to matter."""
        if IS_KERAS_2 or "layers" in unbuilt_parts(model) or _may_have_taken_a_step(model):
            return cls([])
        frozen = (layer for layer in model._flatten_layers() if not layer.trainable)
        weights = [
            weight
            for layer in frozen
            for weight in (*layer._trainable_variables, *layer._non_trainable_variables)
            if not weight.trainable
        ]
        is_large = sum(math.prod(weight.shape) for weight in weights) >= _LEAST_VALUES
        return cls(weights if is_large else [])

    def are_unchanged(self) -> bool:
        return all(kept.equals(value_of(variable)) for variable, kept in self._pairs.values())

    def hold_once(self) -> bool:
        """Have equal weights of all trials share memory until one is written to, if they can."""
        if BACKEND == "torch":
            is_able = hasattr(sys.modules["torch"], "_lazy_clone")
        else:
            is_able = BACKEND == "tensorflow" or not is_on_a_gpu()
        for variable, kept in self._pairs.values() if is_able else ():
            kept.lend(variable)
        return is_able

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        """Return the values of any variables, without a further copy of those that are kept."""
        values = []
        for variable, value in zip(variables, each_value_of(variables), strict=True):
            _, kept = self._pairs.get(id(variable), (None, None))
            values.append(kept.array if kept and kept.equals(value) else value)
        return values

    def left_out(self, variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Return the variables' values, with None for each that `filled_in` can put back."""
        kept = self._by_position(variables)
        return [None if n in kept and kept[n].equals(v) else v for n, v in enumerate(values)]

    def filled_in(self, variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        kept = self._by_position(variables)
        return [kept[n].array if value is None else value for n, value in enumerate(values)]

    def _by_position(self, variables: Sequence[Any]) -> dict[int, _Kept]:
        return {n: self._pairs[id(v)][1] for n, v in enumerate(variables) if id(v) in self._pairs}


def _may_have_taken_a_step(model: Any) -> bool:
    """On TensorFlow, some rebuilt models take one to get their variables."""
    return BACKEND == "tensorflow" and not can_build_early(model)


def _keep(variable: Any) -> _Kept:
    value = value_of(variable)
    digest = hashlib.sha256(repr((value.shape, value.dtype)).encode() + value.tobytes()).digest()
    return _kept.get(digest) or _kept.setdefault(digest, _Kept(value, digest))
