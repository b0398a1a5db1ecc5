"""Recognizes the variables that code uses in such a way that their values do not shape a model."""

from __future__ import annotations

import collections
import functools
import os
from dis import Instruction
from pathlib import PurePath
from types import CodeType

from manyfit.training.inspection.fingerprints.bytecode import instructions_of, with_inner

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTING = ("append", "extend", "add")
_WRITING = ("a", "ab", "w", "wb")
_ENDING = ("kill", "killpg", "raise_signal", "exit", "_exit", "abort")
#: The beginnings of the names of instructions that end a statement.
_EFFECTS = ("STORE", "POP_TOP", "RETURN", "YIELD")


def is_incidental(code: CodeType, name: str, value: object) -> bool:
    """Tell whether a variable is a list only added to, a path only written to, or our pid."""
    uses = _uses(code, name)
    if type(value) in (list, set, collections.deque):
        following = (ops[at + 1] for ops, at in uses)
        return all(op.opname in _LOOKUPS and op.argval in _COLLECTING for op in following)
    if isinstance(value, str | PurePath):
        return bool(uses) and all(
            ops[at - 1].argval == "open" and ops[at + 1].argval in _WRITING for ops, at in uses
        )
    deals_with_processes = not {"kill", "getpid", "getppid"}.isdisjoint(code.co_names)
    return deals_with_processes and type(value) is int and value == os.getpid()


@functools.lru_cache(maxsize=1024)
def is_guard(code: CodeType, name: str) -> bool:
    """Tell whether a variable seems only to decide if code raises or exits.

    An example is `LIMIT` in `if k > LIMIT: raise`.
    """
    uses = _uses(code, name)
    return bool(uses) and all(_is_condition_of_an_end(ops[at:]) for ops, at in uses)


def _is_condition_of_an_end(ops: list[Instruction]) -> bool:
    targets: list[int] = []
    has_acted = False
    for op in ops:
        if op.opname == "RAISE_VARARGS" or (op.opname in _LOOKUPS and op.argval in _ENDING):
            return bool(targets)
        if op.opname.startswith("POP_JUMP") and not has_acted:
            targets.append(op.argval)
        elif "JUMP" in op.opname or (has_acted and op.offset in targets):
            return False
        elif op.opname.startswith(_EFFECTS):
            if not targets or op.opname.startswith("RETURN"):
                return False
            has_acted = True
    return False


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType, name: str) -> list[tuple[list[Instruction], int]]:
    """List each load of a variable, as the instructions of its code and its index among them."""
    return [
        (ops, at)
        for ops in map(instructions_of, with_inner(code))
        for at, op in enumerate(ops)
        if op.opname in _LOADS and op.argval == name
    ]
