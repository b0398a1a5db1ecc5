"""What `globals()` gives a function that came by value, and computes the names that it looks up."""

from __future__ import annotations

import sys
from collections import UserDict
from typing import Any

from manyfit.serialization import notices

REMEDY = "Keep those values in a dict, and look them up there."


def checked_globals(callers_names: frozenset[str]) -> dict[str, Any]:
    """Stands in for `globals`. In a trial, looking up a name that stayed behind is an error."""
    namespace = sys._getframe(1).f_globals
    return _Checked(namespace, callers_names) if notices.is_strict() else namespace


class _Checked(UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """A view of a function's globals. It is a `dict` too, since `eval` takes nothing else."""

    def __init__(self, namespace: dict[str, Any], callers_names: frozenset[str]) -> None:
        dict.__init__(self, namespace)
        self.data, self._callers_names = namespace, callers_names

    def __contains__(self, name: object) -> bool:
        if name not in self.data and name in self._callers_names:
            reason = "only the globals that the code spells out travel"
            notices.require(f"global `{name}`", reason, REMEDY)
        return name in self.data

    def __missing__(self, name: str) -> Any:
        self.__contains__(name)
        raise KeyError(name)

    def copy(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self.data)
