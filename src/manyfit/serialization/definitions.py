"""How code and modules travel, and what the reducers of functions and classes have in common."""

from __future__ import annotations

import builtins
import dis
import functools
import importlib
import linecache
import marshal
import re
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from manyfit.serialization.module_origin import GENERATION, ModuleOrigin, origin_of
from manyfit.serialization.reducing import CallOnLoad, PicklingContext

_IMPORT_MACHINERY = ("__builtins__", "__loader__", "__spec__")
_IDENTITY = ("__name__", "__package__", "__file__")
_MERE_CALLING = ("CALL", "PRECALL", "PUSH_NULL", "EXTENDED_ARG")

#: The names under which functions and classes that came by value stand in the worker's `__main__`.
_published: set[str] = set()


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals that `code` uses, and all its names, attributes and imports included."""
    used = {
        op.argval: None
        for op in dis.get_instructions(code)
        if op.opname.endswith("_GLOBAL") or op.opname == "LOAD_NAME"  # The last: in a class body.
    }
    if "globals" in used or "eval" in used:
        used.update(dict.fromkeys(filter(None, lookups_in(code))))
    named = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_used, inner_named = names_in(constant)
            used.update(dict.fromkeys(inner_used))
            named |= inner_named
    return tuple(used), frozenset(named)


@functools.lru_cache(maxsize=256)
def lookups_in(code: CodeType) -> tuple[str | None, ...]:
    """Return the names in `globals().get("x")` and `eval("x + 1")`; None for a computed one."""
    found: list[str | None] = []
    ops = [op for op in dis.get_instructions(code) if not op.opname.startswith(_MERE_CALLING)]
    for index, op in enumerate(ops):
        if op.opname != "LOAD_GLOBAL" or op.argval not in ("globals", "eval"):
            continue
        key = ops[index + 1]
        if key.opname == "CONTAINS_OP":
            key = ops[index - 1]
        elif key.opname in ("LOAD_METHOD", "LOAD_ATTR") and key.argval in ("get", "setdefault"):
            key = ops[index + 2]
        text = key.argval if key.opname == "LOAD_CONST" and isinstance(key.argval, str) else ""
        if op.argval == "eval":
            found += re.findall(r"(?<![\w.])[^\W\d]\w*", text)
        elif text and not _is_joined(code, key):
            found.append(text)
        elif key.argval != "update":
            found.append(None)
    for constant in code.co_consts:
        found += lookups_in(constant) if isinstance(constant, CodeType) else ()
    return tuple(found)


def computes_global_names(code: CodeType) -> bool:
    return "globals" in names_in(code)[0] and None in lookups_in(code)


def _is_joined(code: CodeType, string: dis.Instruction) -> bool:
    """Return whether a string is only the start of a key, as in `f"lr_{name}"`."""
    for op in dis.get_instructions(code):
        if op.offset <= string.offset:
            continue
        if op.opname.startswith(("FORMAT_", "BINARY_ADD", "BINARY_MODULO")):
            return True
        if op.argrepr in ("+", "%") or op.argval == "format":
            return True
        if "CALL" in op.opname or "SUBSCR" in op.opname or op.argrepr == "[]":
            break
    return False


def reduce_code(pickler: PicklingContext, code: CodeType) -> Any:
    return make_code, flatten_code(code)


def flatten_code(code: CodeType) -> tuple[bytes, list[str] | None]:
    """Return the marshalled code, and its source lines if no file holds them.

    Tracebacks, debuggers and AutoGraph look for the source.
    """
    # A notebook's cells exist only in linecache, where they have no modification time.
    entry: Any = linecache.cache.get(code.co_filename, ())
    lines = entry[2] if len(entry) == 4 and entry[1] is None else None
    return _marshal(code), lines


def _marshal(code: CodeType) -> bytes:
    """Marshal `code` to the same bytes each time.

    In later formats than 2, the bytes depend on reference counts.
    """
    try:
        return marshal.dumps(code, 2)
    except ValueError:  # From Python 3.14, a constant may be a slice. A copy has no other owners.
        return marshal.dumps(marshal.loads(marshal.dumps(code)))


def make_code(data: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines is not None:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def reduce_module(pickler: PicklingContext, module: Any) -> Any:
    if type(module).__name__.endswith("LazyLoader"):  # `from tensorflow import keras`
        module = module._load() or module
    name = module.__name__
    origin = origin_of(name)
    if origin is not ModuleOrigin.SCRIPT or name == "__main__":
        pickler.touch(module, origin)
        return importlib.import_module, (name,)
    contents = {k: v for k, v in vars(module).items() if k not in _IMPORT_MACHINERY}
    return _same, (stand_in_for(pickler, vars(module)),), contents


def stand_in_for(pickler: PicklingContext, source: dict[str, Any]) -> Any:
    """Return an object that unpickles as a new module, one in a payload for each `source`.

    So a module that travels by value shares its globals with its functions, as the original does.
    """
    if id(source) not in pickler.stand_ins:
        identity = {key: source[key] for key in _IDENTITY if key in source}
        pickler.stand_ins[id(source)] = CallOnLoad(make_module, identity)
    return pickler.stand_ins[id(source)]


def make_module(identity: dict[str, Any]) -> ModuleType:
    module = ModuleType("")
    vars(module).clear()
    vars(module).update(identity)
    return module


def _same(module: ModuleType) -> ModuleType:
    return module


def is_found_by_name(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


def needs_only_modules(function: FunctionType) -> bool:
    """Return whether a worker can run `function` without importing the module that defines it."""
    known = function.__globals__
    return all(
        isinstance(known[name], ModuleType) if name in known else hasattr(builtins, name)
        for name in names_in(function.__code__)[0]
    )


def is_filled(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def publish(definition: Any) -> None:
    """Let `pickle`, and so a task's own `multiprocessing`, find the script's definitions."""
    name, main = definition.__qualname__, vars(sys.modules["__main__"])
    wanted = GENERATION and definition.__module__ == "__main__" and name.isidentifier()
    if wanted and (name in _published or name not in main):
        main[name] = definition
        _published.add(name)


def withdraw_functions() -> None:
    """Forget the published functions, whose globals may hold a finished task's data."""
    main = vars(sys.modules["__main__"])
    for name in tuple(_published):
        if not isinstance(main.get(name), type):
            main.pop(name, None)
            _published.discard(name)
