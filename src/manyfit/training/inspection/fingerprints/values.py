"""Digests of values. A value's digest covers the code and the other values that it refers to."""

from __future__ import annotations

import enum
import functools
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from manyfit.runs.names import describe
from manyfit.training.inspection.fingerprints import keras_objects
from manyfit.training.inspection.fingerprints.arrays import checksum, digest
from manyfit.training.inspection.fingerprints.bytecode import code_digest
from manyfit.training.inspection.fingerprints.definitions import (
    CodeFindings,
    DefinitionDigester,
    is_library_module,
    name_of,
)
from manyfit.training.inspection.fingerprints.libraries import UNSEEN, is_outside, stand_in_for
from manyfit.training.inspection.fingerprints.reading import read_by_method

#: Larger arrays are data to a callback, not its state, and too slow to read in every epoch.
_STATE_BYTES = 32 << 20
#: So many evenly spaced elements stand for such an array.
_SAMPLED_ELEMENTS = 1 << 14
#: Only so many texts are kept, since the disk is asked whether each names a file.
_MOST_TEXTS = 256


class Fingerprinter:
    """Digests values with all that they refer to, and notes what it meets on the way.

    By default it is lenient with what tends to differ between two runs of a script. It remembers
    each object's digest, so make a new one to see a change.

    Args:
        is_exact: Count whole paths, lists that are only added to, and the state of metrics.
        known: Objects whose changes do not count. If given, large arrays are only sampled.
        is_data_set: Ignore the order of indices and of paths, which in a data set is chance.
        weights_apart: Put the values of variables in `weights`, and not in the digest.
    """

    def __init__(
        self,
        *,
        is_exact: bool = False,
        known: Iterable[object] | None = None,
        is_data_set: bool = False,
        weights_apart: bool = False,
    ) -> None:
        self._is_exact, self._is_data_set = is_exact, is_data_set
        self._samples_arrays, self._weights_apart = known is not None, weights_apart
        #: By id, each object's digest. The object is kept too, so that no other gets its id.
        self._seen: dict[int, tuple[str, object]] = {id(obj): ("known", obj) for obj in known or ()}
        self.code = CodeFindings()
        self.variables, self.guards = self.code.variables, self.code.guards
        #: The folders of the absolute paths that were met. Only the files' names are in the digest.
        self.folders: set[str] = set()
        #: The first texts that were met, any of which may name a file.
        self.texts: dict[str, None] = {}
        #: With `weights_apart`, the checksum of each variable that was met.
        self.weights: list[str] = []
        #: True once something was met whose state cannot be seen, such as an open file.
        self.is_incomplete = False

    def of(self, value: Any) -> str:
        """Return the digest of a value."""
        if isinstance(value, PurePath) or type(value) is str:
            return self._of_text(str(value))
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "itself", value
            try:
                found = self._of_object(value)
            except Exception:  # The object is nested too deeply, or cannot be looked at.
                found, self.is_incomplete = name_of(type(value)), True
            self._seen[id(value)] = found, value
        return self._seen[id(value)][0]

    def _definitions(self) -> DefinitionDigester:
        """Return a new digester. A kept one would form a cycle, and hold all values in memory."""
        return DefinitionDigester(self.of, self._note_text, self.code, self._is_exact)

    def _of_text(self, text: str) -> str:
        """Digest a text. Of a path only the name counts, since a script may have been moved."""
        self._note_text(text)
        if not self._is_exact and os.path.isabs(text) and len(text) > 1:
            self.folders.add(os.path.dirname(text))
            return f"path {os.path.basename(text)!a}"
        return ascii(text)

    def _note_text(self, text: str) -> None:
        if len(self.texts) < _MOST_TEXTS:
            self.texts[text] = None

    def _of_object(self, value: Any) -> str:
        kind = type(value)
        # A library's subclass adds nothing, as where Keras wraps a list to track its layers.
        is_mere_container = is_library_module(kind.__module__)
        if is_mere_container and isinstance(value, list | tuple):
            items = [self.of(item) for item in value]
            if self._is_data_set and all(isinstance(item, str | PurePath) for item in value):
                items.sort()
            return digest(isinstance(value, list), items)
        if is_mere_container and isinstance(value, set | frozenset):
            return digest("set", sorted(map(self.of, value)))
        if is_mere_container and isinstance(value, dict):
            pairs = sorted(value.items(), key=lambda pair: self.of(pair[0]))
            return digest("dict", [(self.of(key), self.of(item)) for key, item in pairs])
        if kind in (bytes, bytearray):
            return checksum(np.frombuffer(value, np.uint8))
        if isinstance(value, np.ndarray | np.generic):
            return self._of_array(value)
        if isinstance(value, FunctionType):
            return self._definitions().of_function(value)
        if isinstance(value, type):
            return self._definitions().of_class(value)
        if isinstance(value, ModuleType):  # Whoever uses it adds the attributes that it names.
            return value.__name__ if is_library_module(value.__name__) else "module"
        if isinstance(value, BuiltinFunctionType | np.ufunc):
            return name_of(value)
        if isinstance(value, io.IOBase):
            is_standard = any(value is stream for stream in (sys.stdout, sys.stderr))
            self.is_incomplete |= not (is_standard or "a" in str(getattr(value, "mode", "")))
            return "file"
        if is_outside(value):
            return "outside"
        if keras_objects.is_variable(value):
            return self._of_weight(value)
        return digest(self.of(kind), self.of(self._parts_of(value)))

    def _parts_of(self, value: Any) -> Any:
        """Return the values that make up an object: by its kind, or else as pickle sees it."""
        if keras_objects.is_configured(value):
            variables = keras_objects.variables_of(value, with_transient=self._is_exact)
            return keras_objects.settings_of(value), [self._of_weight(v) for v in variables]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__ if self._is_exact else read_by_method(value)
        if isinstance(value, enum.Enum):
            return value.name, value.value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | functools.cached_property):
            return getattr(value, "fget", None) or getattr(value, "func", None)
        if isinstance(value, GeneratorType) and (frame := value.gi_frame) is not None:
            local = dict(frame.f_locals)
            used = self._definitions().of_globals(value.gi_code, frame.f_globals)
            return code_digest(value.gi_code), local, used
        if callable(value) and is_library_module(type(value).__module__):
            if (wrapped := getattr(value, "__wrapped__", None)) is not None:
                return wrapped  # Inside `lru_cache`, `jax.jit`, `tf.function` or `staticmethod`.
        elif isinstance(value, classmethod):
            return value.__func__
        if (stand_in := stand_in_for(value)) is UNSEEN:
            self.is_incomplete = True
            return describe(value)
        if stand_in is not value:
            return stand_in
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:5]]

    def _of_array(self, array: Any) -> str:
        if array.dtype.hasobject:
            return self.of(array.tolist())
        if self._samples_arrays and array.nbytes > _STATE_BYTES:
            indices = np.linspace(0, array.size - 1, _SAMPLED_ELEMENTS, dtype=np.int64)
            return checksum(array.flat[indices])
        may_be_order = self._is_data_set and array.ndim == 1 and array.dtype.kind in "iu"
        if may_be_order and np.array_equal(np.sort(array), np.arange(len(array))):
            return f"order of {len(array)}"
        return checksum(array)

    def _of_weight(self, variable: Any) -> str:
        if self._seen.get(id(variable), ("",))[0] == "known":
            return "known"
        found = self._of_array(np.asarray(variable.numpy()))
        if self._weights_apart:
            self.weights.append(found)
        return digest(tuple(variable.shape), variable.trainable, self._weights_apart or found)


def state_digest(value: Any) -> str:
    """Return a digest that shows any change to a value, but only samples its large arrays."""
    return Fingerprinter(is_exact=True, known=()).of(value)


def texts_held_by(value: Any) -> list[str]:
    """List every text that a value refers to, but not the texts that stand in code."""
    collector = _TextCollector()
    collector.of(value)
    return collector.held


class _TextCollector(Fingerprinter):
    def __init__(self) -> None:
        super().__init__(known=())
        self.held: list[str] = []

    def _of_text(self, text: str) -> str:
        self.held.append(text)
        return super()._of_text(text)

    def _of_array(self, array: Any) -> str:
        if array.dtype.kind in "UT" and not array.dtype.hasobject:  # Objects come one by one.
            self.held += array.ravel().tolist()
        return super()._of_array(array)
