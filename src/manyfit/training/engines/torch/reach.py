"""Finds the places that a running step can reach, each before any code could have changed it.

Code gets at an attribute by its name. So an attribute is followed when the first function that
names it is about to run, and a function's globals and closure when that function is.
"""

from __future__ import annotations

import functools
import inspect
import random
import re
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from keras.src.backend.common import global_state

from manyfit.serialization.module_origin import package_of
from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.torch import places
from manyfit.training.engines.torch.users_code import (
    FRAMEWORKS,
    Mentions,
    is_an_effect,
    is_users,
    mentions_in,
    names_in,
)
from manyfit.training.inspection.fingerprints.keras_objects import KERAS_ATTRIBUTES
from manyfit.training.inspection.state_finder import ABSENT
from manyfit.training.inspection.users_lines import line_of

#: Code that names one of these may reach attributes that it does not name.
_DYNAMIC = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "attrgetter", "eval", "exec"}
    | {"asdict", "astuple", "copy", "deepcopy", "replace"}
)
#: What Keras notes on a layer as it is called, and what only repeats the layer's variables.
_BOOKKEEPING = frozenset({"_called", "_losses", "_loss_ids", "_losses_override", "_torch_params"})
_SETTINGS = "_FLOATX", "_EPSILON", "_IMAGE_DATA_FORMAT"
_MOST_ITEMS, _MOST_BYTES = 1 << 16, 16 << 20
_CONSTANTS = (
    *(range, slice, re.Pattern, types.EllipsisType, types.NotImplementedType, types.UnionType),
    *(types.GenericAlias, types.MemberDescriptorType, types.GetSetDescriptorType, CodeType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, keras.KerasTensor),
    *(np.ufunc, inspect.Signature, type(vars(inspect.Attribute)["name"])),  # A tuple's field.
)
#: The attributes in which Python's own wrappers keep what they call.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    np.random.Generator: ("bit_generator",),
}
_METHODS = {FunctionType, *_WRAPPERS}


class _Names:
    """The names that some code has used so far, and the attributes that wait for theirs."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        #: Once code may compute a name, the beginnings that a private one might have.
        self._stems: tuple[str, ...] | None = None
        self.waiting: defaultdict[str, list[Any]] = defaultdict(list)

    def __contains__(self, name: str) -> bool:
        if name in self.used or self._stems is None:
            return name in self.used
        return name.startswith(self._stems) if name[:1] == "_" else name not in KERAS_ATTRIBUTES

    def add(self, names: Iterable[str], *, is_dynamic: bool = False) -> list[tuple[str, Any]]:
        """Return the attributes that have waited for these names."""
        self.used.update(names)
        if is_dynamic:
            self._stems = (*(self._stems or ()), *(name for name in names if name[:1] == "_"))
        due = [name for name in (self.waiting if is_dynamic else names) if name in self]
        return [(name, value) for name in due for value in self.waiting.pop(name, ())]


class Trail(NamedTuple):
    """The libraries' code that a step has run, by id, and the names in it."""

    code: dict[int, CodeType]
    names: frozenset[str]


class Reach:
    def __init__(self, model: Any, trail: Trail | None = None) -> None:
        """Begin at the model, and follow at once the trail that an equal model's step has left."""
        self.places: list[places.Place] = []
        self.generators: list[places.Place] = []
        #: The names of what can be neither watched nor restored, such as an iterator.
        self.opaque: list[str] = []
        #: The user's code that has run.
        self.code: dict[CodeType, Mentions] = {}
        self._met: dict[int, Any] = {}
        self._entered: dict[int, CodeType] = {}
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        #: Keras's objects are read by any code, the user's other ones only by the user's.
        self._any, self._users, self._loaded = _Names(), _Names(), _Names()
        self._globals: dict[int, _Names] = {}
        self._imports: set[str] = set()
        #: `Model.fit` sets the `training` of these, or their wrapper does.
        wrappers = [
            w for w in model._flatten_layers() if isinstance(w, keras.layers.TorchModuleWrapper)
        ]
        self._modules = {id(module) for each in (model, *wrappers) for module in each.modules()}
        self._any.add(["train_step", "test_step"])
        if trail:
            self._entered |= trail.code
            self._any.add(trail.names)
        self._follow([("model", model), ("random", np.random.get_state)])
        tracker = global_state.GLOBAL_STATE_TRACKER
        self.places.append(places.Slot(tracker, "global_seed_generator", "global_seed_generator"))
        settings = keras.config.floatx.__globals__
        self.places.append(places.Namespace(settings, _SETTINGS.__contains__))

    def enter(self, frame: FrameType, *, is_users: bool) -> bool:
        """Follow what a frame's code names. Return False for code that nothing has led to."""
        code = frame.f_code
        if id(code) in self._entered:
            return True
        if is_users and id(code) not in self._functions:
            return False
        self._entered[id(code)], names = code, names_in(code)
        is_dynamic = is_users and not _DYNAMIC.isdisjoint(names)
        found = self._any.add(names, is_dynamic=is_dynamic)
        if is_users:
            mentions = self.code[code] = mentions_in(code)
            self._loaded.add(mentions.loaded, is_dynamic=is_dynamic)
            found += self._users.add(names, is_dynamic=is_dynamic)
            found += self._in_globals(frame.f_globals, mentions)
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    self._functions.setdefault(id(inner), [])
            for name in mentions.imports:
                self._imports |= _meanings_of(name, frame.f_globals.get("__package__") or "")
            self.follow_imports()
        else:
            self._loaded.used |= names
        for function in self._functions.pop(id(code), ()):
            found += self._in_closure(function)
        self._follow(found)
        return True

    def trail(self) -> Trail | None:
        """Return None if the user's code has run, whose reach only running it shows."""
        return None if self.code else Trail(self._entered, frozenset(self._any.used))

    def follow_imports(self) -> None:
        """Follow the modules that the user's functions import as they run."""
        self._follow((name, sys.modules.get(name)) for name in self._imports)

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    def line_with(self, name: str) -> str | None:
        """Return the user's line that assigns to a name, or else the latest to name it."""
        naming = [(c, m) for c, m in reversed(self.code.items()) if name in m.lines]
        naming.sort(key=lambda pair: name not in pair[1].assigned)
        return next((line_of(code, mentions.lines[name]) for code, mentions in naming), None)

    def _follow(self, found: Iterable[tuple[str, Any]]) -> None:
        waiting = deque(found)
        while waiting:
            name, value = waiting.popleft()
            if id(value) not in self._met and value is not ABSENT and not places.is_plain(value):
                self._met[id(value)] = value
                waiting += self._inside(name, value)

    def _inside(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Note the places that a value has, and yield its parts."""
        kind = type(value)
        if isinstance(value, _CONSTANTS) or kind is object:
            return
        if kind is functools.partial and is_an_effect(value.func):  # No profile shows its call.
            self.opaque.append(name)
        elif kind in _WRAPPERS:
            yield from ((name, getattr(value, part)) for part in _WRAPPERS[kind])
        elif isinstance(value, weakref.ref):
            yield name, value()
        elif isinstance(value, ModuleType):
            if is_users(vars(value).get("__name__")):
                yield from self._in_namespace(vars(value), self._users)
        elif isinstance(value, type):
            if is_users(value.__module__):
                yield from self._in_namespace(vars(value), self._any, value)
                yield from ((n, m) for n, m in vars(value).items() if type(m) in _METHODS)
                yield from ((name, base) for base in (*value.__bases__, kind))
        elif isinstance(value, FunctionType):
            yield from self._in_function(value)
        elif isinstance(value, torch.Tensor):
            if value.layout is torch.strided:
                self.places.append(places.Tensor(value, name))
        elif isinstance(value, np.ndarray):
            self._in_array(name, value)
        elif isinstance(value, places.GENERATORS) and not isinstance(value, random.SystemRandom):
            self.generators.append(places.Generator(value, name))
        else:
            yield from self._in_object(name, value)

    def _in_array(self, name: str, array: Any) -> None:
        base = array.base if isinstance(array.base, np.ndarray) else array
        if array.dtype.hasobject or (base.flags.writeable and array.nbytes > _MOST_BYTES):
            self.opaque.append(name)
        elif base.flags.writeable:
            self.places.append(places.Array(array, name))

    def _in_object(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        is_container = isinstance(value, dict | list | set | deque | tuple | frozenset)
        if is_container and len(value) > _MOST_ITEMS:
            self.opaque.append(name)
        elif isinstance(value, tuple | frozenset):
            yield from ((name, item) for item in value)
        elif is_container:
            self.places.append(items := places.Items(value, name))
            yield from ((name, item) for item in items.before)
        if is_container and not is_users(kind.__module__):
            return
        yield name, kind
        slots = [
            member.__name__
            for cls in kind.__mro__
            if "__slots__" in vars(cls)
            for member in vars(cls).values()
            if isinstance(member, types.MemberDescriptorType)
        ]
        for slot in slots:
            self.places.append(place := places.Slot(value, slot, slot))
            yield slot, place.before
        is_iterator = hasattr(kind, "__next__") and not isinstance(kind.__next__, FunctionType)
        if kind.__dictoffset__ and not is_iterator:
            is_known = any(not is_users(cls.__module__) for cls in kind.__mro__[:-1])
            is_known &= not isinstance(value, keras.callbacks.Callback)
            ignored = _BOOKKEEPING if isinstance(value, keras.layers.Layer) else frozenset()
            ignored |= {"training"} if id(value) in self._modules else set()
            names = self._any if is_known else self._users
            yield from self._in_namespace(vars(value), names, ignored=ignored)
        elif is_iterator or not (slots or is_container or package_of(kind) in FRAMEWORKS):
            self.opaque.append(name)

    def _in_namespace(
        self, values: Any, names: _Names, cls: type | None = None, ignored: Container[str] = ()
    ) -> list[tuple[str, Any]]:
        def counts(name: str) -> bool:
            return name in names and name not in ignored

        self.places.append(place := places.Namespace(values, counts, cls))
        found = []
        for name, value in place.before.items():
            if not isinstance(name, str) or name.startswith("__") or name in ignored:
                continue
            if name in names:
                found.append((name, value))
            else:
                names.waiting[name].append(value)
        return found

    def _in_globals(self, values: dict[str, Any], mentions: Mentions) -> list[tuple[str, Any]]:
        if id(values) not in self._globals:
            self._globals[id(values)] = _Names()
            self._in_namespace(values, self._globals[id(values)])
        is_dynamic = not mentions.globals.isdisjoint({"globals", "eval", "exec"})
        return self._globals[id(values)].add(mentions.globals, is_dynamic=is_dynamic)

    def _in_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        if id(function.__code__) in self._entered:
            yield from self._in_closure(function)
        else:
            self._functions[id(function.__code__)].append(function)
        if vars(function) and is_users(function.__module__):
            yield from self._in_namespace(vars(function), self._users)

    def _in_closure(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, counts = function.__code__, is_users(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._met:
                self._met[id(cell)], place = cell, places.Slot(cell, name, "cell_contents")
                self.places += [place] * (counts and name != "__class__")
                yield name, place.before
        arguments = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()


def _meanings_of(name: str, package: str) -> set[str]:
    """Return the modules that an import of a name may give, be it absolute or relative."""
    parts = package.split(".")
    relative = (".".join([*parts[:n], name]).strip(".") for n in range(len(parts) + 1))
    return {name.partition(".")[0], *relative}
