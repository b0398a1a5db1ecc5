"""What code does, apart from its file, its lines, its comments and its docstrings."""

from __future__ import annotations

import bisect
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import CodeType

from manyfit.serialization.module_origin import ModuleOrigin, is_library, origin_of
from manyfit.training.inspection.fingerprints.arrays import digest

#: These depend on the layout of lines, or on whether an `import` is in the same notebook cell.
_NOISE = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN")
_LABELS = ("__doc__", "__firstlineno__", "__qualname__")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_OF_VARIABLES = {*dis.haslocal, *dis.hasfree} | {dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_NAME"]}
_SIGNATURE = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@functools.lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    steps = steps_of(code)
    offsets = [step.offset for step in steps]
    told: list[tuple[str, object]] = []
    for step in steps:
        if step.opname == "STORE_NAME" and step.argval in _LABELS:
            told.pop()
        elif step.opcode in _JUMPS:
            told.append((step.opname, bisect.bisect_left(offsets, step.argval)))
        else:
            value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            told.append((step.opname.replace("_METHOD", "_ATTR"), _constant(value)))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(arguments, code.co_flags & _SIGNATURE, told)


@functools.lru_cache(maxsize=1024)
def parts_read(code: CodeType, name: str) -> frozenset[tuple[str, str]] | None:
    """As `(".", "units")` for `args.units` and `("[", "lr")` for `config["lr"]`.

    None if it does anything else with the variable, such as passing it on.
    """
    parts = set()
    for steps in map(steps_of, with_inner(code)):
        for at, step in enumerate(steps):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opcode not in _OF_VARIABLES or "LOAD" not in step.opname or name not in names:
                continue
            match steps[at + 1 : at + 3]:
                case _ if step.opname == "LOAD_CLOSURE":  # For inner code, which has its turn.
                    pass
                case _ if name in names[:-1]:
                    return None
                case [use, *_] if use.opname == "STORE_ATTR":
                    pass
                case [use, *_] if use.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    parts.add((".", use.argval))
                case [key, use] if key.opname == "LOAD_CONST" and _subscripts(use):
                    parts.add(("[", key.argval))
                case _:
                    return None
    return frozenset(parts)


def texts_in(code: CodeType) -> list[str]:
    return [text for inner in with_inner(code) for text in inner.co_consts if type(text) is str]


def _subscripts(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def imported_modules(code: CodeType) -> dict[str, str]:
    """The digests of the user's own modules that it imports when it runs.

    They are read from their files, since this process may or may not have imported them.
    """
    steps = (step for inner in with_inner(code) for step in steps_of(inner))
    names = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    return {name: found for name in sorted(names) if (found := _module_digest(name))}


def _module_digest(name: str) -> str | None:
    package, *inner = name.split(".")
    if package in sys.modules and origin_of(package) is ModuleOrigin.LIBRARY:
        return None
    try:
        spec = importlib.util.find_spec(package)
        if spec is None or (spec.origin and is_library(package, spec.origin)):
            return None
        for part in inner:  # Without importing the packages on the way.
            path = list(spec.submodule_search_locations or ())
            if (spec := importlib.machinery.PathFinder.find_spec(part, path)) is None:
                return None
        with open(spec.origin or "", "rb") as file:
            return code_digest(compile(file.read(), name, "exec", dont_inherit=True))
    except (ImportError, OSError, SyntaxError, ValueError):  # The worker will say so.
        return None


@functools.lru_cache(maxsize=1024)
def steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _NOISE]


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return code_digest(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value
