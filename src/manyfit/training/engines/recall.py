"""Spares a model the tracing of a step that an equal model has been through.

Equal configs prove nothing. But a step that runs only Keras's code can read only the objects that
the model holds, Keras's settings, and the libraries' namespaces. All three are compared in full.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import operator
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.training.compat.global_state import RandomState, keras_settings
from manyfit.training.compat.keras_api import BACKEND, keras, unbuilt_parts
from manyfit.training.compat.model_state import step_variables_of
from manyfit.training.engines.tracing import TraceRequest

T = TypeVar("T")

_KERAS_FOLDER = f"{Path(inspect.getfile(keras.Model)).parents[1]}{os.sep}"
_MOST_KEPT = 256
#: A larger array is a constant that a formula would keep alive.
_MOST_BYTES = 1 << 16
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
#: What no step reads: Keras's records of the objects that are walked anyway, and of its own loop.
_UNREAD = frozenset(
    """
    _tracker _nodes _auto_config _tracked history
    train_function test_function predict_function _eval_epoch_iterator
    """.split()  # noqa: SIM905
)
#: The modules, beside all of Keras's, in which people replace functions.
_OF_THE_BACKEND = {
    "jax": ("jax", "jax.lax", "jax.nn", "jax.numpy", "jax.random"),
    "tensorflow": ("tensorflow", "tensorflow.math", "tensorflow.nn", "tensorflow.random"),
}

#: The attribute in which each of these holds the function that it calls.
_WRAPPERS: dict[type, str] = {
    functools.partial: "func",
    property: "fget",
    **dict.fromkeys((staticmethod, classmethod, MethodType), "__func__"),
}

_kept: OrderedDict[bytes, Any] = OrderedDict()
#: For each open `looking_once`, the last model that was looked at, and its digest.
_last_looks: list[list[Any]] = []


@contextlib.contextmanager
def looking_once() -> Iterator[None]:
    """Promise that from the block's first `recall` on, the user's code runs only inside traces.

    One look at a model then serves all its steps, until one of them is traced.
    """
    _last_looks.append([])
    try:
        yield
    finally:
        _last_looks.pop()


def recall(request: TraceRequest, read: Callable[[TraceRequest], T], kind: str = "") -> T:
    """Return `read(request)`, which must hold no model, or what an equal model has got.

    Readings of another `kind` are kept apart.
    """
    key = _key_of(request, kind)
    if key not in _kept and _last_looks:
        _last_looks[-1].clear()
    if key is None:
        return read(request)
    if key not in _kept:
        before = _side_effects(request.model)
        found = read(request)
        if _side_effects(request.model) != before:  # The next model has to have those too.
            return found
        _kept[key] = found
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    _kept.move_to_end(key)
    known: T = _kept[key]
    return known


def _side_effects(model: Any) -> tuple[int, bytes]:
    return len(_state_of(model)), RandomState.capture().digest()


def _state_of(model: Any) -> set[int]:
    return set(map(id, step_variables_of(model)))


class _Unknown(Exception):
    """An object may hold state that cannot be seen, or run code that is not Keras's."""


def _key_of(request: TraceRequest, kind: str) -> bytes | None:
    look = _last_looks[-1] if _last_looks else []
    if not look or look[0] is not request.model:
        look[:] = request.model, _digest_of(request.model)
    if (digest := look[1]) is None:
        return None
    asked = kind, replace(request, model=None, batch=None)
    return hashlib.sha256(digest + repr(asked).encode()).digest()


def _digest_of(model: Any) -> bytes | None:
    """Digest all that a step of the model can read, or return None if that cannot be done."""
    if unbuilt_parts(model):
        return None
    walk = _Walk()
    try:
        walk.visit([model, keras_settings()])
        parts, version = walk.result(_state_of(model)), _namespaces.version()
    except (_Unknown, RecursionError):
        return None
    settings = sys.modules["jax"].config.values if BACKEND == "jax" else None
    return hashlib.sha256(repr((parts, settings, version)).encode()).digest()


class _Walk:
    """Lists all that can be reached from an object, but for the values of variables."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        #: By id, the objects that have been met. They are kept alive, so that no id recurs.
        self._met: dict[int, object] = {}

    def result(self, state: set[int]) -> list[Any]:
        """Return the list, with numbers in place of the ids by which Keras looks objects up.

        A variable outside the `state` would have its value traced in.
        """
        numbers: dict[int | str, list[int]] = {}
        for number, value in enumerate(self._met.values()):
            numbers[id(value)] = [number]
            if isinstance(value, keras.Variable):
                if id(value) not in state:
                    raise _Unknown
                numbers[getattr(value._value, "_unique_id", id(value))] = [number]  # TensorFlow's.
        return [
            numbers.get(part, part) if type(part) in (int, str) else part for part in self._parts
        ]

    def visit(self, value: Any) -> None:
        kind, parts = type(value), self._parts
        if kind in _ATOMS:
            parts.append(value)
        elif id(value) in self._met:
            parts.append(id(value))
        else:
            self._met[id(value)] = value
            contents = _contents_of(value)
            parts.append((kind.__qualname__, kind.__module__, len(contents)))
            for item in contents:
                self.visit(item)


def _contents_of(value: Any) -> list[Any]:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package in ("builtins", "collections", "keras", "tensorflow"):
        if isinstance(value, dict):
            return [*itertools.chain.from_iterable(value.items())]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset) and _ATOMS.issuperset(map(type, value)):
            return sorted(value, key=repr)
    if package == "keras" and hasattr(value, "__dict__"):
        skipped = _UNREAD | {"_value"} if isinstance(value, keras.Variable) else _UNREAD
        # TensorFlow keeps its own records under names that begin with `_self_`.
        names = [name for name in vars(value) if name not in skipped and name[:6] != "_self_"]
        return [" ".join(names), *map(vars(value).__getitem__, names)]
    # Not by its globals, for which a `Lambda` that was loaded has those of Keras.
    if kind is FunctionType and value.__code__.co_filename.startswith(_KERAS_FOLDER):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__globals__["__name__"], str(id(value.__code__)), value.__defaults__, *cells]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if isinstance(value, type | ModuleType) and _is_a_librarys(value):
        return [repr(value)]
    if kind is inspect.Signature:  # That of a layer's `call`.
        return [*value.parameters]
    if kind in (np.ndarray, *np.ScalarType) or keras.ops.is_tensor(value):
        return _contents_of_array(value)
    if kind.__name__ == "_DefaultDistributionStrategy":
        return []
    raise _Unknown


def _contents_of_array(value: Any) -> list[Any]:
    if hasattr(value, "assign"):  # A variable of the backend's own.
        raise _Unknown
    try:
        array = np.asarray(value)
    except (TypeError, NotImplementedError):  # It is left over from a trace.
        raise _Unknown from None
    if array.dtype.hasobject or array.nbytes > _MOST_BYTES:
        raise _Unknown
    return [array.dtype.name, array.shape, array.tobytes()]


def _is_a_librarys(value: type | ModuleType) -> bool:
    name = value.__module__ if isinstance(value, type) else value.__name__
    return name.partition(".")[0] in ("builtins", "keras", "numpy")


class _Namespaces:
    """Watches the modules and the classes of Keras for attributes that are replaced."""

    def __init__(self) -> None:
        self._modules = self._version = 0
        #: A live view of each namespace's values.
        self._views: list[Any] = []
        self._values: list[Any] = []
        self._has_users_code = False

    def version(self) -> int:
        """Return a number that changes with any attribute. Raise if one is the user's function."""
        if self._modules != len(sys.modules):
            self._modules, self._views = len(sys.modules), [space.values() for space in _spaces()]
        values = [*itertools.chain.from_iterable(self._views)]
        pairs = zip(values, self._values, strict=False)
        changed = itertools.compress(pairs, map(operator.is_not, values, self._values))
        if len(values) != len(self._values) or not all(itertools.starmap(_are_alike, changed)):
            self._version += 1
            self._has_users_code = any(map(_is_users_code, values))
        self._values = values
        if self._has_users_code:
            raise _Unknown
        return self._version


def _spaces() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        is_keras = name.partition(".")[0] == "keras"
        # The one module holds each trial's own `keras_settings`.
        if (is_keras or name in _OF_THE_BACKEND[BACKEND]) and not name.endswith(".global_state"):
            yield vars(module)
            classes = (value for value in list(vars(module).values()) if isinstance(value, type))
            yield from (vars(each) for each in classes if each.__module__ == name)


def _module_of(value: Any) -> str | None:
    """Return the module of the code that runs when a value is called, if Python's code does."""
    if inner := _WRAPPERS.get(type(value)):
        return _module_of(getattr(value, inner))
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__")
    return (value if isinstance(value, type) else type(value)).__module__


def _is_manyfits(value: Any) -> bool:
    return str(_module_of(value)).startswith("manyfit.")


def _are_alike(new: Any, old: Any) -> bool:
    """Accept what is set anew for each trial: Keras's settings, and manyfit's own patches."""
    if type(new) is type(old) and type(new) in _ATOMS:
        return bool(new == old)
    return _is_manyfits(new) and _is_manyfits(old)


def _is_users_code(value: Any) -> bool:
    is_code = (callable(value) or type(value) in _WRAPPERS) and not _is_manyfits(value)
    module = _module_of(value) if is_code else None
    is_generated = str(module).startswith("namedtuple_")
    return is_code and not is_generated and origin_of(module) is not ModuleOrigin.LIBRARY


_namespaces = _Namespaces()
