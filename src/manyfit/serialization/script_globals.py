"""The `globals()` of a function that came by value, and computes the names that it looks up."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Iterator
from typing import Any

from manyfit.serialization import notices

_REASON = "only the globals that the code spells out travel"
_REMEDY = "Keep those values in a dict, and look them up there."


def checked_globals(callers_names: frozenset[str]) -> dict[str, Any]:
    """Stand in for `globals`. In a trial, looking up a name that stayed behind is an error."""
    namespace = sys._getframe(1).f_globals
    return _Checked(namespace, callers_names) if notices.is_strict() else namespace


class _Checked(UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """A view of a function's globals. It is a `dict` too, since `eval` takes nothing else."""

    def __init__(self, namespace: dict[str, Any], callers_names: frozenset[str]) -> None:
        dict.__init__(self, namespace)
        self.data, self._callers_names = namespace, callers_names

    def __contains__(self, name: object) -> bool:
        if name not in self.data and name in self._callers_names:
            notices.require(f"global `{name}`", _REASON, _REMEDY)
        return name in self.data

    def __iter__(self) -> Iterator[str]:
        # No error, since the loop may well need none of the names that stayed behind.
        if not self._callers_names <= self.data.keys():
            notices.note_missing("other globals", _REASON, _REMEDY)
        return iter(self.data)

    def __missing__(self, name: str) -> Any:
        self.__contains__(name)
        raise KeyError(name)

    def copy(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self.data)
