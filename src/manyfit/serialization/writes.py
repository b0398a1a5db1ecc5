"""Warns of a task's writes to the script's globals and classes.

A forked worker keeps what a task changes in them, and here each task has a copy.
"""

from __future__ import annotations

import enum
import functools
import operator
import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from types import FunctionType
from typing import TYPE_CHECKING, Any

from manyfit.serialization import initializer
from manyfit.serialization.module_origin import ModuleOrigin, origin_of, package_of
from manyfit.serialization.notices import note

if TYPE_CHECKING:
    from manyfit.serialization.payload import Payload

_GENERATORS = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState")}
#: A class that builds on any other library's changes by itself when it is used, as a model does.
_PLAIN_BASES = ("__main__", "builtins", "abc", "typing", "types", "argparse")
#: Of one global, this many objects are compared, the shallowest first; of one container, fewer.
_OBJECTS_COMPARED = 2000
_ITEMS_COMPARED = 200
_LEAVES = frozenset({type(None), bool, int, float, str, bytes})

_opening: Watch | None = None


def arrived(owner: dict[str, Any] | type, names: Iterable[str]) -> None:
    """These globals, or these attributes of a class, came by value."""
    if _opening is not None:
        for name in names:
            if not initializer.is_kept(owner, name):
                _opening.places[id(owner), name] = owner


class Watch:
    """`open` a task's parcels, `start`, make its calls, and `report`."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, str], dict[str, Any] | type] = {}
        self._before: list[tuple[str, Mapping[str, Any], str, _Summary]] = []

    def open(self, payload: Payload, made: dict[int, Any] | None = None) -> Any:
        global _opening
        _opening = self
        try:
            return payload.open(made=made)
        finally:
            _opening = None

    def open_listing(self, payload: Payload) -> tuple[Any, dict[int, Any]]:
        """The object, and by id all that is in it."""
        made: dict[int, Any] = {}
        return self.open(payload, made), made

    def start(self) -> None:
        for (_, name), owner in self.places.items():
            values: Mapping[str, Any]
            if isinstance(owner, type):
                values, label = vars(owner), f"class attribute `{owner.__name__}.{name}`"
                is_ours = owner.__module__ == "__main__" and not issubclass(owner, enum.Enum)
                is_ours &= not name.startswith(("__", "_abc_")) and "<" not in owner.__qualname__
            else:
                values, label = owner, f"global `{name}`"
                is_ours = owner.get("__name__") == "__main__"
            if is_ours and name in values:
                self._before.append((label, values, name, _Summary(values[name])))

    def report(self) -> None:
        for label, values, name, before in self._before:
            now = _Summary(values.get(name))
            if not now.matches(before):
                remedy = "To keep it, assign it in the pool's `initializer`."
                if now.draws != before.draws:
                    remedy = "They draw the same numbers, unless each seeds its own generator."
                note(
                    f"A task changed the script's {label}. A forked worker would keep that, "
                    f"but here later tasks start from the caller's value again. {remedy}"
                )


class _Summary:
    """Something cheap that differs after a value was replaced, or changed in place."""

    def __init__(self, value: object) -> None:
        self.objects = objects = [value]
        self.lengths: list[int] = []
        self.draws: list[bytes] = []
        seen = set()
        for obj in objects:  # It grows as we go.
            if type(obj) in _LEAVES or id(obj) in seen:
                continue
            seen.add(id(obj))
            kind: Any = type(obj)
            if (package_of(kind), kind.__name__) in _GENERATORS:
                self.draws.append(pickle.dumps(obj))
            elif (parts := _parts(obj)) is not None:
                self.lengths.append(len(parts))
                objects += islice(parts, min(_ITEMS_COMPARED, _OBJECTS_COMPARED - len(objects)))

    def matches(self, other: _Summary) -> bool:
        same_shape = (self.lengths, self.draws) == (other.lengths, other.draws)
        return same_shape and all(map(operator.is_, self.objects, other.objects))


def _parts(obj: Any) -> Any:
    kind: Any = type(obj)
    if issubclass(kind, dict):
        return dict.values(obj)
    if kind in (list, tuple, set, deque):
        return obj
    is_ours = obj.__module__ == "__main__" if kind is FunctionType else is_users_data(kind)
    return vars(obj).values() if is_ours else None


@functools.lru_cache(maxsize=256)
def is_users_data(kind: type) -> bool:
    """Whether its instances' attributes change only when the user's code changes them."""
    homes = [base.__module__ for base in kind.__mro__]
    return (
        homes[0] != "builtins"
        and bool(kind.__dictoffset__)
        and not issubclass(kind, type)
        and all(
            home in _PLAIN_BASES or origin_of(home) is not ModuleOrigin.LIBRARY for home in homes
        )
    )
