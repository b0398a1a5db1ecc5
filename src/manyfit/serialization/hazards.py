"""Finds code that would quietly give another result in a worker than after a fork."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from manyfit.serialization import script_globals
from manyfit.serialization.definitions import computes_global_names, is_filled, names_in
from manyfit.serialization.notices import note_missing

_ORDERERS = frozenset({"list", "tuple", "enumerate", "zip"})
#: Without one of these, `list(set(...))` only drops duplicates.
_NUMBERERS = frozenset({"enumerate", "zip", "index"})
#: What these make of a loop is the same in any order.
_INDIFFERENT = frozenset({"any", "all", "sum", "min", "max"})
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
#: Equal in two processes if they order sets of strings alike.
_HASHING = hash("manyfit")


class Hazard(NamedTuple):
    what: str
    reason: str
    remedy: str
    #: If given, the hazard is none to a worker that hashes strings like this.
    hashing: int | None = None

    def report(self) -> None:
        if self.hashing != _HASHING:
            note_missing(self.what, self.reason, self.remedy)


def hazards_in(function: FunctionType, *, has_its_module: bool) -> Iterator[Hazard]:
    code = function.__code__
    if not has_its_module and computes_global_names(code):
        yield Hazard(
            "other globals",
            f"`{function.__name__}` computes a name for `globals()`, and only the globals that "
            "its code spells out travel",
            script_globals.REMEDY,
        )
    if any(_is_set_of_strings(function, name) for name in _put_in_order(code)):
        yield Hazard(
            "order of sets of strings",
            f"`{function.__name__}` depends on the order of a set, and if that holds strings, the "
            "caller's is another",
            "Use `sorted(...)`, or set PYTHONHASHSEED before Python starts.",
            _HASHING,
        )


@functools.lru_cache(maxsize=4096)
def _put_in_order(code: CodeType) -> frozenset[str]:
    """The variables that it loops over or numbers; `set` itself for `list(set(...))`."""
    if not names_in(code)[1].isdisjoint({"sorted", "sort"}):
        return frozenset()
    names, named = set(), names_in(code)[1]
    ops = [
        op for op in dis.get_instructions(code) if op.opname not in ("PUSH_NULL", "EXTENDED_ARG")
    ]
    for index, op in enumerate(ops[1:-1], 1):
        before, after = ops[index - 1], ops[index + 1]
        is_numbered = before.opname == "LOAD_GLOBAL" and before.argval in _ORDERERS
        is_counted = is_numbered and ops[index - 2].argval in ("len", "set", "min", "max", "sum")
        is_looped = after.opname == "GET_ITER" and named.isdisjoint(_INDIFFERENT)
        if op.opname in _LOADS and not is_counted and (is_numbered or is_looped):
            names.add(op.argval)
    if named.isdisjoint(_NUMBERERS):
        names -= {"set", "frozenset"}
    inner = [_put_in_order(const) for const in code.co_consts if isinstance(const, CodeType)]
    return frozenset(names).union(*inner)


def _is_set_of_strings(function: FunctionType, name: str) -> bool:
    """Of one that the function makes itself, nothing is known, so it may be."""
    if name in function.__code__.co_freevars and function.__closure__:
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        value = cell.cell_contents if is_filled(cell) else None
    elif name in ("set", "frozenset"):
        return True
    else:
        value = function.__globals__.get(name)
    return isinstance(value, set | frozenset) and len(value) > 1 and type(next(iter(value))) is str
