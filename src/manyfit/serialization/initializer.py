"""The globals that a pool's initializer binds or changes, which later tasks must not overwrite.

A task brings the caller's globals along. In a worker whose initializer has set some of them, the
task's functions share the initializer's namespace instead, and bring only the others.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

#: Hashes what a value holds. It is passed in, since it needs the pickler, which needs this module.
Digest = Callable[[object], object]

_opening = False
_unsettled = False
#: By module name, the globals of the initializer's functions.
_namespaces: dict[str, dict[str, Any]] = {}
#: Globals and classes that the initializer can reach, each with its contents before it ran.
_watched: dict[int, tuple[Any, dict[str, tuple[object, object]]]] = {}
#: The globals that its code assigns to, each with the `id` of its namespace. Nothing else would
#: show that it has bound one to the value that it had anyway, as in `count = 0`.
_assigned: set[tuple[int, str]] = set()
#: By `id` of a namespace or class, the names that keep the initializer's value.
_kept: dict[int, set[str]] = {}
#: The owners in `_kept`, so that no other object takes their ids.
_held: list[object] = []


@contextlib.contextmanager
def opening(digest: Digest) -> Iterator[None]:
    """Watch the namespaces and classes that arrive while the block unpickles the initializer."""
    global _opening, _unsettled
    _opening = _unsettled = True
    try:
        yield
    finally:
        _opening = False
    for key, (owner, _) in _watched.items():
        _watched[key] = (owner, {k: (v, _contents(v, digest)) for k, v in _items(owner).items()})


def is_opening() -> bool:
    return _opening


def settle(digest: Digest) -> bool:
    """Note what the initializer has changed, and return whether it has run since the last call."""
    global _unsettled
    if not _unsettled:
        return False
    _unsettled = False
    while _watched:
        key, (owner, before) = _watched.popitem()
        changed = {
            name
            for name, value in _items(owner).items()
            if name not in before
            or (key, name) in _assigned
            or before[name][0] is not value
            or before[name][1] != _contents(value, digest)
        }
        if changed:
            _kept[key] = changed
            _held.append(owner)
    return True


def watch(owner: Any) -> None:
    if _opening:
        _watched[id(owner)] = (owner, {})


def is_kept(owner: object, name: str) -> bool:
    return name in _kept.get(id(owner), ())


def namespace_for(fresh: dict[str, Any], importable: bool) -> dict[str, Any]:
    """Return the globals for a function that arrives by value: `fresh`, or the initializer's."""
    name = fresh.get("__name__", "")
    if _opening:
        candidate = vars(importlib.import_module(name)) if importable else fresh
        namespace = _namespaces.setdefault(name, candidate)
        watch(namespace)
        return namespace
    return _namespaces[name] if id(_namespaces.get(name)) in _kept else fresh


def adopt_module(module: ModuleType) -> None:
    if _opening:
        watch(_namespaces.setdefault(module.__name__, vars(module)))


def bind(function: FunctionType, values: dict[str, Any]) -> None:
    """Give a function that arrives its globals, except those that keep the initializer's value."""
    namespace = function.__globals__
    namespace.update(without_kept(namespace, values))
    if _opening:
        _assigned.update((id(namespace), name) for name in assigned_in(function.__code__))


def without_kept(owner: Any, values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(owner, type):
        watch(owner)
    kept = _kept.get(id(owner))
    return {k: v for k, v in values.items() if k not in kept} if kept else values


@functools.lru_cache(maxsize=4096)
def assigned_in(code: CodeType) -> frozenset[str]:
    """Return the globals that `code` assigns to."""
    own = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL")
    inner = (assigned_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(own).union(*inner)


def _items(owner: Any) -> Mapping[str, Any]:
    items = owner if isinstance(owner, dict) else vars(owner)
    return {name: value for name, value in items.items() if not name.startswith("__")}


def _contents(value: object, digest: Digest) -> object:
    """Return a summary that differs after `value` was changed in place."""
    if isinstance(value, FunctionType):  # `task.queue = queue` is a usual way to avoid a global.
        return {name: id(attribute) for name, attribute in vars(value).items()}
    return None if isinstance(value, type | ModuleType) else digest(value)
