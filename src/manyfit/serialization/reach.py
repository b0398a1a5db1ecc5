"""Finds the module-level values that a task can read, for `module_state` to bring up to date."""

from __future__ import annotations

import enum
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from manyfit.serialization.definitions import (
    is_filled,
    is_found_by_name,
    names_in,
    needs_only_modules,
)
from manyfit.serialization.initializer import assigned_in
from manyfit.serialization.module_origin import (
    GENERATION,
    ModuleOrigin,
    file_of,
    origin_of,
    package_of,
)
from manyfit.serialization.module_state import ModuleState, PickledValue, Place, contents_of
from manyfit.serialization.pickler import Pickler, dumps_atom
from manyfit.serialization.reducing import ATOMS, Transfer
from manyfit.serialization.registered import is_only_registered

#: Code that names one of these may reach any attribute of a module.
_DYNAMIC = frozenset({"getattr", "vars", "globals", "__dict__", "eval"})
#: Of a class that builds on a library's, only attributes whose types are from these packages, or
#: the user's own, are sent. The others tend not to survive a copy.
_CLASS_DATA = ("builtins", "collections", "numpy", "pathlib", "argparse", "types", "keras")


class Reach:
    """Follows the user's code from what is being pickled to the values that it can read."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._touched: dict[int, object] = {}
        self._waiting: list[object] = []
        self._imported: set[str] = set()
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._values: dict[Place, PickledValue] = {}
        self._registered: dict[str, tuple[str | None, bytes]] = {}
        self._pickled: dict[int, tuple[object, PickledValue]] = {}
        self._segments: dict[str, Any] = {}
        self._pinned: list[object] = []
        self._with_keras: dict[FunctionType, bool] = {}

    def touch(self, definition: object) -> None:
        if id(definition) not in self._touched:
            self._touched[id(definition)] = definition
            self._waiting.append(definition)

    def state(self, pickler: Pickler) -> bytes | None:
        """Return the pickled `ModuleState`, and add its shared memory to `pickler`."""
        if not self._touched:
            return None
        start = tuple(self._touched)
        if start not in self._transfer.reached:
            # The definitions are kept too, so that no other object takes their ids.
            found = (self._follow(), self._segments, self._pinned, self._touched)
            self._transfer.reached[start] = found
        state, segments, pinned, _ = self._transfer.reached[start]
        pickler.segments.update(segments)
        pickler.pinned += pinned
        pickler.holds_keras |= any(value.holds_keras for value in self._values.values())
        return state

    def _follow(self) -> bytes | None:
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for module in self._modules:
                self._visit_attributes(module)
        if not (self._values or self._registered):
            return None
        imported = sorted(self._imported)
        state = ModuleState(GENERATION, imported, self._values, self._registered, self._needed())
        return pickle.dumps(state, 5)

    def _needed(self) -> frozenset[str]:
        """Return the names that the code reads, and does not fill by itself as it would a cache."""
        if not self._pickled:  # Numbers and strings always arrive.
            return frozenset()
        functions = (each for each in self._touched.values() if isinstance(each, FunctionType))
        return frozenset(self._names).difference(*(assigned_in(f.__code__) for f in functions))

    def globals_with_keras(self, function: FunctionType, *callers: FunctionType) -> set[str]:
        """Return the globals through which `function` reaches a Keras object."""
        if "keras" not in sys.modules and "tf_keras" not in sys.modules:
            return set()
        found = set()
        for name, value in _globals_used_by(function):
            if isinstance(value, FunctionType):
                ours = origin_of(value.__globals__.get("__name__")) is ModuleOrigin.USER
                new = value is not function and value not in callers
                if ours and new and self._reaches_keras(value, function, *callers):
                    found.add(name)
            elif not isinstance(value, type | ModuleType) and self._pickle(value).holds_keras:
                found.add(name)
        return found

    def _reaches_keras(self, function: FunctionType, *callers: FunctionType) -> bool:
        if function not in self._with_keras:
            self._with_keras[function] = bool(self.globals_with_keras(function, *callers))
        return self._with_keras[function]

    def _visit(self, definition: object) -> None:
        if isinstance(definition, ModuleType):
            if origin_of(definition.__name__) is ModuleOrigin.USER:
                self._modules.append(definition)
        elif isinstance(definition, type):
            self._visit_class(definition)
        elif isinstance(definition, FunctionType):
            self._visit_function(definition)

    def _visit_function(self, function: FunctionType) -> None:
        module_name = function.__globals__.get("__name__", "")
        origin = origin_of(module_name)
        closure = [cell.cell_contents for cell in function.__closure__ or () if is_filled(cell)]
        for inner in (*closure, *(function.__defaults__ or ()), vars(function).get("__wrapped__")):
            if isinstance(inner, FunctionType):  # What a decorator wraps.
                self.touch(inner)
        if origin is ModuleOrigin.LIBRARY:
            return
        names = names_in(function.__code__)[1]
        self._names |= names
        package = function.__globals__.get("__package__")
        for name in names:  # Modules that the function imports itself.
            for module in (name, f"{package}.{name}") if package else (name,):
                if module in sys.modules and origin_of(module) is ModuleOrigin.USER:
                    self.touch(sys.modules[module])
                elif module in sys.modules:
                    self._collect_if_only_registered(module)
        if origin is ModuleOrigin.USER and vars(sys.modules[module_name]) is function.__globals__:
            if names & _DYNAMIC - {"getattr"}:
                self.touch(sys.modules[module_name])
            if not is_found_by_name(function) and needs_only_modules(function):
                for name, value in _globals_used_by(function):
                    self._collect((module_name, "", name), value)
                return
            self._imported.add(module_name)
            for name, value in (*_globals_used_by(function), *_globals_among_defaults(function)):
                self._collect((module_name, "", name), value)
            if vars(function) and is_found_by_name(function) and function.__module__ == module_name:
                for name, value in list(vars(function).items()):
                    if not name.startswith("_") and not callable(value):
                        self._collect((module_name, function.__qualname__, name), value)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__[1:]:
            if origin_of(base.__module__) is ModuleOrigin.USER:
                self.touch(base)
        if not is_found_by_name(cls):
            return
        makers = (type(cls), *cls.__mro__)
        is_plain = all(
            maker.__module__ in ("builtins", "abc")
            or origin_of(maker.__module__) is ModuleOrigin.USER
            for maker in makers
        )
        for name, value in list(vars(cls).items()):
            inner = [getattr(value, part, None) for part in ("__func__", "fget", "fset", "func")]
            for function in (value, *inner):
                if isinstance(function, FunctionType):
                    self.touch(function)
            is_data = (
                is_plain
                or package_of(type(value)) in _CLASS_DATA
                or (origin_of(type(value).__module__) is not ModuleOrigin.LIBRARY)
            )
            is_code = hasattr(type(value), "__get__") and not isinstance(value, FunctionType)
            is_own = name.startswith(("__", "_abc_")) or issubclass(cls, enum.Enum)
            if is_data and not is_code and not is_own:
                self._collect((cls.__module__, cls.__qualname__, name), value)

    def _visit_attributes(self, module: ModuleType) -> None:
        everything = not self._names or not self._names.isdisjoint(_DYNAMIC)
        for name, value in list(vars(module).items()):
            wanted = everything or name in self._names or type(value) in ATOMS
            if wanted and name.isidentifier() and not name.startswith("__"):
                self._collect((module.__name__, "", name), value)

    def _collect(self, place: Place, value: Any) -> None:
        if place in self._values:
            return
        if isinstance(value, ModuleType):
            if origin_of(name := vars(value).get("__name__", "")) is ModuleOrigin.USER:
                self.touch(value)
            else:
                self._collect_if_only_registered(name)
            return
        if callable(value) and isinstance(getattr(value, "__wrapped__", None), FunctionType):
            self.touch(value.__wrapped__)
        defined_there = callable(value) and (
            getattr(value, "__module__", None) == place[0]
            and getattr(value, "__qualname__", None) == ".".join(filter(None, place[1:]))
        )
        if defined_there:
            self.touch(value)
        else:
            self._values[place] = self._pickle(value)

    def _collect_if_only_registered(self, name: str) -> None:
        if name not in self._registered and is_only_registered(name):
            self._collect_if_only_registered(name.rpartition(".")[0])
            if (data := self._pickle(sys.modules[name]).data) is not None:
                self._registered[name] = file_of(sys.modules[name]), data

    def _pickle(self, value: object) -> PickledValue:
        if type(value) in ATOMS:
            return PickledValue(type(value).__name__, dumps_atom(value))
        if id(value) not in self._pickled:
            kind = type(value).__name__
            self._pickled[id(value)] = (value, PickledValue(kind, None))
            pickler = Pickler(self._transfer, self)
            try:
                data = pickler.dumps(value)
            except MemoryError:
                raise
            except Exception:  # A lock, say. The worker's own import probably makes one too.
                parts = tuple((key, self._pickle(part)) for key, part in _parts_of(value))
                self._pickled[id(value)] = (value, PickledValue(kind, None, parts=parts))
                return self._pickled[id(value)][1]
            pickled = PickledValue(kind, data, bool(pickler.segments), pickler.holds_keras)
            self._pickled[id(value)] = (value, pickled)
            self._segments.update(pickler.segments)
            self._pinned += pickler.pinned
        return self._pickled[id(value)][1]


def _parts_of(value: object) -> list[tuple[Any, object]]:
    """Return the items of a dict, or the attributes of an instance of the user's own class."""
    items = contents_of(value) or {}
    return [(key, part) for key, part in list(items.items()) if type(key) in ATOMS]


def _globals_used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name in names_in(function.__code__)[0]:
        if name in function.__globals__ and not name.startswith("__"):
            yield name, function.__globals__[name]


def _globals_among_defaults(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that are defaults of a function's parameters.

    `def train(options=OPTIONS)` does not name `OPTIONS`, but sees what is changed in it.
    """
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if type(default) not in ATOMS:
            yield from (item for item in list(function.__globals__.items()) if item[1] is default)
