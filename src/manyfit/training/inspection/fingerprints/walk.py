"""Follows an object to the code and the values that it refers to."""

from __future__ import annotations

import enum
import functools
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from manyfit.runs.names import describe
from manyfit.serialization.definitions import is_filled, names_in
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.training.inspection.fingerprints import keras_objects
from manyfit.training.inspection.fingerprints.arrays import checksum, digest
from manyfit.training.inspection.fingerprints.code import code_digest, imported_modules, texts_in
from manyfit.training.inspection.fingerprints.libraries import UNSEEN, is_outside, stand_in_for
from manyfit.training.inspection.fingerprints.reading import read_by, read_by_method
from manyfit.training.inspection.fingerprints.uses import is_incidental, is_tripwire

#: What Python and its libraries note in a class.
_CLASS_NOTES = (
    "_abc_impl",
    "_is_protocol",
    "_member_map_",
    "_value2member_map_",
    "_field_defaults",
)
#: Larger arrays are data to a callback, not its state, and too slow to read in every epoch.
_STATE_BYTES = 32 << 20
_MOST_TEXTS = 256
_SIMPLE = (int, float, str, PurePath, list, tuple, set, type(None))


class Fingerprinter:
    """One walk. By default it is lenient with what tends to differ between two runs of a script.

    Args:
        is_exact: Count whole paths, lists that are only added to, and the state of metrics.
        known: Objects whose changes do not count. With it, large arrays are only sampled.
        is_data_set: The order of its indices or paths is chance.
        weights_apart: Variables' values go to `weights`, not into the digest.
    """

    def __init__(
        self,
        *,
        is_exact: bool = False,
        known: Iterable[object] | None = None,
        is_data_set: bool = False,
        weights_apart: bool = False,
    ) -> None:
        self._is_exact, self._is_data_set, self._samples = is_exact, is_data_set, known is not None
        self._weights_apart = weights_apart
        # With the object, so that no other gets its id.
        self._seen: dict[int, tuple[str, object]] = {id(obj): ("known", obj) for obj in known or ()}
        #: The digests of the variables that functions use, by name.
        self.variables: dict[str, str] = {}
        #: Of those that only decide whether code raises or exits. They are not in the digest.
        self.tripwires: dict[str, str] = {}
        #: Those of the absolute paths that it met. Only the paths' last parts are in the digest.
        self.folders: set[str] = set()
        #: The first texts that it met, any of which may name a file.
        self.texts: dict[str, None] = {}
        #: If this is set to a list, it gets every text that is a value, and no part of code.
        self.held_texts: list[str] | None = None
        self.weights: list[str] = []
        #: The user's code and the libraries' classes that it met.
        self.codes: set[CodeType] = set()
        self.library_classes: set[type] = set()
        #: Whether it met something whose state it cannot see, such as an open file.
        self.is_blind = False

    def of(self, value: Any) -> str:
        if isinstance(value, PurePath) or type(value) is str:
            return self._of_text(str(value))
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "itself", value
            try:
                found = self._of_object(value)
            except Exception:  # Too deep, or an object that cannot be looked at.
                found, self.is_blind = _name_of(type(value)), True
            self._seen[id(value)] = found, value
        return self._seen[id(value)][0]

    def _of_text(self, text: str) -> str:
        """A script that was moved has another `__file__`, and so other paths."""
        self._note_text(text)
        if self.held_texts is not None:
            self.held_texts.append(text)
        if not self._is_exact and os.path.isabs(text) and len(text) > 1:
            self.folders.add(os.path.dirname(text))
            return f"path {os.path.basename(text)!a}"
        return ascii(text)

    def _note_text(self, text: str) -> None:
        if len(self.texts) < _MOST_TEXTS:
            self.texts[text] = None

    def _of_object(self, value: Any) -> str:
        kind = type(value)
        # Such as the lists that Keras wraps, to keep track of the layers in them.
        is_mere_container = _is_library(kind.__module__)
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
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):  # Whoever uses it adds the attributes that it names.
            return value.__name__ if _is_library(value.__name__) else "module"
        if isinstance(value, BuiltinFunctionType | np.ufunc):
            return _name_of(value)
        if isinstance(value, io.IOBase):
            is_standard = any(value is stream for stream in (sys.stdout, sys.stderr))
            self.is_blind |= not (is_standard or "a" in str(getattr(value, "mode", "")))
            return "file"
        if is_outside(value):
            return "outside"
        if keras_objects.is_variable(value):
            return self._of_weight(value)
        return digest(self.of(kind), self.of(self._parts_of(value)))

    def _parts_of(self, value: Any) -> Any:
        if keras_objects.is_configured(value):
            variables = keras_objects.variables_of(value, with_passing=self._is_exact)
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
            return code_digest(value.gi_code), local, self._globals(value.gi_code, frame.f_globals)
        if callable(value) and _is_library(type(value).__module__):
            if (wrapped := getattr(value, "__wrapped__", None)) is not None:
                return wrapped  # Of `lru_cache`, `jax.jit`, `tf.function` or `staticmethod`.
        elif isinstance(value, classmethod):
            return value.__func__
        if (stand_in := stand_in_for(value)) is UNSEEN:
            self.is_blind = True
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
        if array.dtype.kind in "UT" and self.held_texts is not None:
            self.held_texts += array.ravel().tolist()
        if self._samples and array.nbytes > _STATE_BYTES:
            return checksum(array.flat[np.linspace(0, array.size - 1, 1 << 14, dtype=np.int64)])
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

    def _of_function(self, function: FunctionType) -> str:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if is_filled(cell)}
        if _is_library(function.__globals__.get("__name__")):
            wrapped = vars(function).get("__wrapped__")
            if wrapped is None:  # Else it has the name of what it wraps, which may be a script's.
                return digest(_name_of(function), self.of(closure))
            return self.of(wrapped)
        self.codes.add(code)
        used = {**self._named(code, closure), **self._globals(code, function.__globals__)}
        defaults = self.of(function.__defaults__), self.of(function.__kwdefaults__)
        return digest(code_digest(code), defaults, used)

    def _globals(self, code: Any, namespace: dict[str, Any]) -> dict[str, str]:
        names = (name for name in names_in(code)[0] if name not in ("__name__", "__file__"))
        for text in texts_in(code):
            self._note_text(text)
        imported = imported_modules(code)
        self.variables |= imported
        return imported | self._named(code, {n: namespace[n] for n in names if n in namespace})

    def _named(
        self, code: Any, values: dict[str, Any], within: tuple[Any, ...] = ()
    ) -> dict[str, str]:
        found = {}
        for name, value in sorted(values.items()):
            is_lenient = not (self._is_exact or within)
            if is_lenient and is_incidental(code, name, value):
                continue
            if is_lenient and isinstance(value, _SIMPLE) and is_tripwire(code, name):
                self.tripwires[name] = self.of(value)
                continue
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                mentioned = names_in(code)[1] & vars(value).keys() if value not in within else ()
                inside = {attribute: vars(value)[attribute] for attribute in mentioned}
                found[name] = digest(self._named(code, inside, (*within, value)))
                continue
            found[name] = self.of(value if self._is_exact or within else read_by(code, name, value))
            if not isinstance(value, ModuleType):
                self.variables.setdefault(name, found[name])
        return found

    def _of_class(self, cls: type) -> str:
        if _is_library(cls.__module__):
            self.library_classes.add(cls)
            return _name_of(cls)
        members = {
            name: value
            for name, value in vars(cls).items()
            if name not in _CLASS_NOTES
            and (isinstance(value, FunctionType) or not name.startswith("__"))
            and not (name.startswith("__annotate") or hasattr(value, "__objclass__"))
        }
        if issubclass(cls, enum.Enum):
            members |= {name: member.value for name, member in cls.__members__.items()}
        return digest(cls.__name__, self.of(cls.__bases__), self.of(members))


def _is_library(module: str | None) -> bool:
    return origin_of(module) is ModuleOrigin.LIBRARY


def _name_of(definition: Any) -> str:
    name = getattr(definition, "__qualname__", None) or definition.__name__
    module = getattr(definition, "__module__", None)
    if str(module).startswith("manyfit."):  # A run has to outlast a move inside this package.
        module = "manyfit"
    return f"{module}.{name}" if _is_library(module) else str(name)
