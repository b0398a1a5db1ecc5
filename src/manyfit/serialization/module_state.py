"""Gives a worker the values that the caller has changed in its own modules since their import.

A worker imports `config` afresh, so it would miss `config.LR = 0.1`. Nothing records such a
change. So the caller sends every module-level value that the task's code can reach, and the
worker takes those that differ from its own. It takes a value again only when the caller's has
changed, which leaves a cache that tasks fill in the worker alone.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import pickle
from typing import Any, NamedTuple

from manyfit.serialization import initializer, notices, registered
from manyfit.serialization.module_origin import GENERATION, ModuleOrigin, origin_of
from manyfit.serialization.pickler import digest, is_plain, loads

#: A module's name, the qualified name of a class in it or "", and an attribute's name.
Place = tuple[str, str, str]

#: In a worker, the hash of the caller's value that it saw last.
_seen: dict[Place, int] = {}
_MISSING = object()
#: A class that builds on any other library's changes by itself when it is used, as a model does.
_PLAIN_BASES = ("__main__", "builtins", "abc", "typing", "types", "argparse")


class PickledValue(NamedTuple):
    """One value of the caller's, such as a module's global or a class's attribute."""

    kind: str
    #: The pickle, or None if the value cannot travel.
    data: bytes | None
    shared: bool = False
    holds_keras: bool = False
    #: The items or attributes of a value that cannot travel as a whole.
    parts: tuple[tuple[Any, PickledValue], ...] = ()


class ModuleState(NamedTuple):
    """The values in the user's modules that one payload's code can reach."""

    generation: int
    modules: list[str]
    values: dict[Place, PickledValue]
    #: By name, the file and the pickle of each module that is only in the caller's `sys.modules`.
    registered: dict[str, tuple[str | None, bytes]]
    #: A trial fails if it lacks a value with one of these names.
    needed: frozenset[str]


def adopt(data: Any) -> None:
    """Bring this worker's modules in line with its caller's."""
    state: ModuleState = pickle.loads(data)
    if state.generation >= GENERATION:
        return
    for name, (file, module_data) in state.registered.items():
        if registered.is_needed(name, file):
            with contextlib.suppress(Exception):  # If the task does import it, that error says why.
                registered.register(name, loads(module_data))
    for name in state.modules:
        initializer.adopt_module(importlib.import_module(name))
    adoption = _Adoption(state.needed)
    for place, value in state.values.items():
        stamp = hash(value.data or (value, notices.is_strict()))
        if _seen.get(place) == stamp and not value.holds_keras:
            continue
        module, path, name = place
        owner: Any = importlib.import_module(module)
        initializer.adopt_module(owner)
        for part in filter(None, path.split(".")):
            owner = getattr(owner, part)
            initializer.watch(owner)
        if not initializer.is_kept(owner if path else vars(owner), name):
            adoption.take(owner, place, value)
        _seen[place] = stamp


class _Adoption:
    """Puts the values of one `ModuleState` in their places."""

    def __init__(self, needed: frozenset[str]) -> None:
        self._needed = needed
        self._opened: dict[int, object] = {}  # Two names for one object stay so.

    def take(self, owner: Any, place: Place, value: PickledValue) -> None:
        name, label = place[2], ".".join(filter(None, place))
        own = vars(owner).get(name, _MISSING)
        # An attribute that is None is often a cache, which the object's own code fills.
        is_needed = name in self._needed and (own is not None or not place[1])
        if (new := self._updated(own, value, label, is_needed=is_needed)) is not _MISSING:
            setattr(owner, name, new)

    def _updated(self, own: Any, value: PickledValue, label: str, *, is_needed: bool) -> object:
        """Return the object to put in place of `own`, or `_MISSING` if `own` stays."""
        if value.data is None:
            if type(own).__name__ == value.kind:
                self._update_parts(own, value, label, is_needed=is_needed)
            else:
                _report(label, f"a {value.kind} cannot be sent", is_needed=is_needed)
            return _MISSING
        if id(value.data) not in self._opened:
            # An equal value stays, for others may hold it: a sentinel in a default argument, say.
            comparable = own is not _MISSING and not value.shared and not value.holds_keras
            if comparable and digest(own) == hashlib.sha1(value.data).digest():
                return _MISSING
            try:
                new = loads(value.data)
            except MemoryError:
                raise
            except Exception as error:  # The task may well not need it.
                _report(label, f"unpickling it raised {error!r}", is_needed=is_needed)
                return _MISSING
            in_place = not value.holds_keras and _update_in_place(own, new)
            self._opened[id(value.data)] = own if in_place else new
        return self._opened[id(value.data)]

    def _update_parts(
        self, own: object, value: PickledValue, label: str, *, is_needed: bool
    ) -> None:
        """Update the entries of a container that cannot travel as a whole.

        One lock or file in a configuration must not keep its other entries from arriving.
        """
        if (contents := contents_of(own)) is None:
            return
        for key, part in value.parts:
            held = contents.get(key, _MISSING)
            if isinstance(own, dict):  # The many new entries of a cache share one warning.
                path, is_read = f"{label}[{'...' if held is _MISSING else repr(key)}]", is_needed
            else:
                path, is_read = f"{label}.{key}", key in self._needed
            may_be_cache = held is None or held is _MISSING
            new = self._updated(held, part, path, is_needed=is_read and not may_be_cache)
            if new is not _MISSING:
                contents[key] = new


def contents_of(value: object) -> dict[Any, Any] | None:
    """Return a dict itself, or the attributes of an instance of the user's own class."""
    if isinstance(value, dict):
        return value
    kind: Any = type(value)
    return vars(value) if _is_users_data(kind) else None


@functools.lru_cache(maxsize=256)
def _is_users_data(kind: type) -> bool:
    """Return whether the attributes of a class's instances change only by the user's code."""
    modules = [base.__module__ for base in kind.__mro__]
    return (
        modules[0] != "builtins"
        and bool(kind.__dictoffset__)
        and not issubclass(kind, type)
        and all(
            module in _PLAIN_BASES or origin_of(module) is not ModuleOrigin.LIBRARY
            for module in modules
        )
    )


def _report(label: str, reason: str, *, is_needed: bool) -> None:
    report = notices.require if is_needed else notices.note_missing
    report(f"value of `{label}`", f"{reason}, so it is as the module's import left it")


def _update_in_place(own: Any, new: Any) -> bool:
    """Change `own` in place if that is possible, since other modules may have imported it."""
    kind: Any = type(own)
    if own is new or kind is not type(new):
        return False
    if kind is list:
        own[:] = new
    elif kind in (dict, set):
        own.clear()
        own.update(new)
    elif is_plain(own) and not callable(own):
        vars(own).clear()
        vars(own).update(vars(new))
    else:
        return False
    return True
