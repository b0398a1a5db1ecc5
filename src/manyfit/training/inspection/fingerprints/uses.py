"""Variables that code uses in such a way that their values do not shape a model."""

from __future__ import annotations

import collections
import functools
import os
from dis import Instruction
from pathlib import PurePath
from types import CodeType

from manyfit.training.inspection.fingerprints.code import steps_of, with_inner

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTING = ("append", "extend", "add")
_WRITING = ("a", "ab", "w", "wb")
_ENDING = ("kill", "killpg", "raise_signal", "exit", "_exit", "abort")
#: The beginnings of the names of steps that end a statement.
_EFFECTS = ("STORE", "POP_TOP", "RETURN", "YIELD")


def is_incidental(code: CodeType, name: str, value: object) -> bool:
    """Whether it is a list that is only added to, a path only written to, or this process's id."""
    uses = _uses(code, name)
    if type(value) in (list, set, collections.deque):
        nexts = (steps[at + 1] for steps, at in uses)
        return all(step.opname in _LOOKUPS and step.argval in _COLLECTING for step in nexts)
    if isinstance(value, str | PurePath):
        return bool(uses) and all(
            steps[at - 1].argval == "open" and steps[at + 1].argval in _WRITING
            for steps, at in uses
        )
    deals_with_processes = not {"kill", "getpid", "getppid"}.isdisjoint(code.co_names)
    return deals_with_processes and type(value) is int and value == os.getpid()


@functools.lru_cache(maxsize=1024)
def is_tripwire(code: CodeType, name: str) -> bool:
    """Whether it seems only to decide if the code raises or exits, as in `if k > LIMIT: raise`."""
    uses = _uses(code, name)
    return bool(uses) and all(_is_condition_of_an_end(steps[at:]) for steps, at in uses)


def _is_condition_of_an_end(steps: list[Instruction]) -> bool:
    targets: list[int] = []
    has_acted = False
    for step in steps:
        if step.opname == "RAISE_VARARGS" or (step.opname in _LOOKUPS and step.argval in _ENDING):
            return bool(targets)
        if step.opname.startswith("POP_JUMP") and not has_acted:
            targets.append(step.argval)
        elif "JUMP" in step.opname or (has_acted and step.offset in targets):
            return False
        elif step.opname.startswith(_EFFECTS):
            if not targets or step.opname.startswith("RETURN"):
                return False
            has_acted = True
    return False


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType, name: str) -> list[tuple[list[Instruction], int]]:
    return [
        (steps, at)
        for steps in map(steps_of, with_inner(code))
        for at, step in enumerate(steps)
        if step.opname in _LOADS and step.argval == name
    ]
