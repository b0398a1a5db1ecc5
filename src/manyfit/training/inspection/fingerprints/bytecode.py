"""Reads what code does, apart from its file, its lines, its comments and its docstrings."""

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

#: Instructions that depend on the layout of lines, or on the notebook cell of an `import`.
_NOISE = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN")
_LABELS = ("__doc__", "__firstlineno__", "__qualname__")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_OF_VARIABLES = {*dis.haslocal, *dis.hasfree} | {dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_NAME"]}
_SIGNATURE = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@functools.lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    """Return a digest of code's signature and instructions, with those of the code inside it."""
    ops = instructions_of(code)
    offsets = [op.offset for op in ops]
    listing: list[tuple[str, object]] = []
    for op in ops:
        if op.opname == "STORE_NAME" and op.argval in _LABELS:
            listing.pop()
        elif op.opcode in _JUMPS:
            listing.append((op.opname, bisect.bisect_left(offsets, op.argval)))
        else:
            value = code.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval
            listing.append((op.opname.replace("_METHOD", "_ATTR"), _constant(value)))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(arguments, code.co_flags & _SIGNATURE, listing)


@functools.lru_cache(maxsize=1024)
def parts_read(code: CodeType, name: str) -> frozenset[tuple[str, str]] | None:
    """Return the parts of a variable that code reads, or None if it may use the whole.

    A part is `(".", "units")` for `args.units`, and `("[", "lr")` for `config["lr"]`. Any other
    use, such as passing the variable on, may read all of it.
    """
    parts = set()
    for ops in map(instructions_of, with_inner(code)):
        for at, op in enumerate(ops):
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            if op.opcode not in _OF_VARIABLES or "LOAD" not in op.opname or name not in names:
                continue
            match ops[at + 1 : at + 3]:
                case _ if op.opname == "LOAD_CLOSURE":  # The inner code is searched by itself.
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


def _subscripts(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname, op.argrepr) == ("BINARY_OP", "[]")


def imported_modules(code: CodeType) -> dict[str, str]:
    """Return the digests of the user's own modules that code imports when it runs.

    They are read from their files, since this process may or may not have imported them.
    """
    ops = (op for inner in with_inner(code) for op in instructions_of(inner))
    names = {op.argval for op in ops if op.opname == "IMPORT_NAME"}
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
    except (ImportError, OSError, SyntaxError, ValueError):  # The worker will report it.
        return None


@functools.lru_cache(maxsize=1024)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in _NOISE]


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yield code, and that of all functions and classes which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return code_digest(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value
