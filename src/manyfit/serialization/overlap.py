"""Keeps the calls of a long chunk from seeing each other's writes to their common arrays.

The calls share one copy of their arrays, so those are compared after each call.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

#: The most that is compared after one call, so that a short call stays short. Writes to further
#: arrays reach the later calls, as in `multiprocessing`.
_MOST_BYTES = 4 << 20
_MOST_ARRAYS = 256


class SharedArrays:
    """The arrays that several calls of a chunk use, each with a copy of its first contents.

    `in_function` and `in_calls` are the objects that unpickling each of the two made, by id.
    """

    def __init__(
        self, in_function: Mapping[int, Any], calls: Sequence[Any], in_calls: Mapping[int, Any]
    ) -> None:
        #: By id, an array's bytes and a copy of them.
        self._guarded: dict[int, tuple[memoryview, bytearray]] = {}
        self._of_all = self._guard(_arrays_among(in_function.values()))
        self._of_call: list[list[int]] = []
        if arrays := {id(x) for x in _arrays_among(in_calls.values())}:
            known: dict[int, set[int]] = {}
            used = [_reached(call, arrays, in_calls, known) for call in calls]
            users = Counter(key for keys in used for key in keys)
            if max(users.values(), default=0) > 1:
                common = ([in_calls[key] for key in keys if users[key] > 1] for keys in used)
                self._of_call = [self._of_all + self._guard(part) for part in common]

    def __bool__(self) -> bool:
        return bool(self._guarded)

    def were_written_by(self, call: int) -> bool:
        return any(original != now for now, original in self._of(call))

    def restore_after(self, call: int) -> None:
        for now, original in self._of(call):
            now[:] = original

    def _of(self, call: int) -> Iterable[tuple[memoryview, bytearray]]:
        return map(
            self._guarded.__getitem__, self._of_call[call] if self._of_call else self._of_all
        )

    def _guard(self, arrays: Iterable[Any]) -> list[int]:
        keys: list[int] = []
        room = _MOST_BYTES
        for array in arrays:
            key = id(array)
            if array.nbytes <= room and len(keys) < _MOST_ARRAYS and array.flags.forc:
                room -= array.nbytes
                keys.append(key)
                if key not in self._guarded:
                    data = array.ravel("K").view("u1").data
                    self._guarded[key] = (data, bytearray(data))
        return keys


def _arrays_among(objects: Iterable[Any]) -> list[Any]:
    kind = getattr(sys.modules.get("numpy"), "ndarray", None)
    return [
        x
        for x in objects
        if type(x) is kind and x.flags.writeable and x.nbytes and not x.dtype.hasobject
    ]


def _reached(
    call: Any, arrays: set[int], arrived: Mapping[int, Any], known: dict[int, set[int]]
) -> set[int]:
    """Return the ids of the arrays in a call. `known` caches them for each argument."""
    found: set[int] = set()
    for argument in call:
        for part in argument if type(argument) is tuple else (argument,):
            if id(part) not in known:
                seen, waiting = set(), [part]
                while waiting:
                    obj = waiting.pop()
                    is_inside = id(obj) in arrived or type(obj) is dict  # An instance's own.
                    if is_inside and id(obj) not in seen and not isinstance(obj, type | ModuleType):
                        seen.add(id(obj))
                        waiting += gc.get_referents(obj)
                known[id(part)] = seen & arrays
            found |= known[id(part)]
    return found
