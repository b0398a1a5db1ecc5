"""Tells the user's code from the libraries', and what a piece of it names, and where."""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any

from manyfit.training.inspection.users_lines import line_of
from manyfit.training.spec.kinds import is_a

#: A step is made of these. Any other library's code is examined like the user's.
FRAMEWORKS = frozenset({"keras", "torch", "numpy", "optree", "ml_dtypes", "typing_extensions"})
OTHER_BACKENDS = frozenset({"tensorflow", "jax", "jaxlib"})
_KNOWN = FRAMEWORKS | OTHER_BACKENDS | sys.stdlib_module_names | {"manyfit"}
#: The modules of manyfit that a step calls.
OBSERVERS = frozenset(
    f"{__package__}.{name}" for name in ("tape", "purity", "tensor_values", "gradients")
)
_OUTSIDE = frozenset({"time", "datetime", "io", "posix", "nt", "socket"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


@dataclass(frozen=True)
class Mentions:
    """The names in a piece of code, with those of its variables and its texts."""

    #: Each name's first line, or the first that assigns to it.
    lines: dict[str, int]
    assigned: frozenset[str]
    #: Those whose value from before the call it may read.
    loaded: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]


def is_users(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package not in _KNOWN and not package.startswith("namedtuple_")


def is_an_effect(function: Any) -> bool:
    """Tell whether this is a compiled function that leads out of the program."""
    if not isinstance(function, BuiltinFunctionType) or function is os.fspath:
        return False
    return function in (print, input, open, breakpoint) or package_of(function) in _OUTSIDE


def package_of(function: Any) -> str:
    """Return the package that defines a compiled function or method, without its underscore."""
    owner, module = function.__self__, function.__module__
    if not (module or owner is None or isinstance(owner, ModuleType)):
        classes = reversed((owner if isinstance(owner, type) else type(owner)).__mro__)
        module = next((c for c in classes if function.__name__ in vars(c)), type).__module__
    return str(module or "builtins").partition(".")[0].lstrip("_")


def package_in(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def step_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, up to the one that took the step."""
    while frame and (package_in(frame) != "manyfit" or frame.f_globals["__name__"] in OBSERVERS):
        yield frame
        frame = frame.f_back


def users_frame(frame: FrameType | None) -> FrameType | None:
    return next((each for each in step_frames(frame) if is_users(package_in(each))), None)


def culprit(frame: FrameType | None) -> str:
    """Name the innermost of Keras's layers and of the user's lines that led to a frame."""
    layer = ""
    for each in step_frames(frame):
        if is_users(package_in(each)):
            return f", in {layer and f'{layer} from '}{line_of(each.f_code, each.f_lineno)}"
        if (
            not layer
            and each.f_code.co_name == "call"
            and is_a(each.f_locals.get("self"), "keras", "Layer")
        ):
            layer = f"`{type(each.f_locals['self']).__name__}`"
    return layer and f", in {layer}"


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Return what may be an attribute's name. Unlike `mentions_in`, this takes no time."""
    constants = (c if isinstance(c, tuple) else (c,) for c in code.co_consts)
    texts = (text for each in constants for text in each if isinstance(text, str))
    return frozenset((*code.co_names, *filter(str.isidentifier, texts)))


def mentions_in(code: CodeType) -> Mentions:
    lines: dict[str, int] = {}
    assigned, used, imports = set[str](), set[str](), set[str]()
    loaded = set(names_in(code)) - set(code.co_names)
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    # The attributes, with their variables, to which every way through the code has assigned.
    fresh: set[tuple[object, str]] = set()
    variable, farthest_jump = None, 0
    for op in dis.get_instructions(code):
        line, name = starts.get(op.offset) or line, op.argval
        if op.opcode in _JUMPS:
            farthest_jump = max(farthest_jump, op.argval)
        elif op.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF") and name not in assigned:
            assigned.add(name)
            lines[name] = line
            if op.opname == "STORE_ATTR" and variable and farthest_jump <= op.offset:
                fresh.add((variable, name))
        elif isinstance(name, str):
            lines.setdefault(name, line)
            is_load = op.opcode in dis.hasname or op.opcode in dis.hasconst
            if is_load and not op.opname.startswith("STORE_") and (variable, name) not in fresh:
                loaded.add(name)
        if op.opname.endswith("_GLOBAL") or op.opname == "LOAD_NAME":
            used.add(name)
        elif op.opname == "IMPORT_NAME":
            imports.add(name)
        # Only `self` is surely the same object each time. One operation may load two variables.
        last = name[-1] if isinstance(name, tuple) and name else name
        variable = "self" if "LOAD_FAST" in op.opname and last == "self" else None
    return Mentions(lines, *map(frozenset, (assigned, loaded, used, imports)))
