"""What the user's code does to libraries by importing a plug-in, or by calling a setter.

A library cannot say what was done to it, but the user's source does. A plug-in is imported in the
worker too. A call is named in a warning, since its arguments are gone and it may do anything.
"""

from __future__ import annotations

import ast
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import NamedTuple

from manyfit.serialization.inheritance import sources
from manyfit.serialization.inheritance.imports import when_imported
from manyfit.serialization.inheritance.values import noting_failure
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.notices import note_missing

#: Plug-ins that scripts also use by name, each with the module that it extends.
_HOSTS = {
    "hdf5plugin": "h5py",
    "pillow_avif": "PIL.Image",
    "pillow_jxl": "PIL.Image",
    "tensorflow_io": "tensorflow",
    "tensorflow_text": "tensorflow",
    "ale_py": "gymnasium",
}
#: Libraries whose settings travel by other means, or are the worker's own affair.
_SEEN_TO = frozenset({
    "manyfit", "keras", "tf_keras", "tensorflow", "jax", "torch", "absl", "numpy", "pandas",
    "sklearn", "matplotlib", "seaborn", "multiprocessing", "multiprocess", "sys", "os", "posix",
    "random", "logging", "warnings", "locale", "socket", "decimal", "signal", "atexit", "gc",
    "faulthandler", "asyncio", "pytest", "IPython",
})  # fmt: skip
#: Those that are slow to import, and are imported without need more often than as plug-ins.
_NO_PLUG_INS = _SEEN_TO | {"scipy", "cv2", "h5py", "PIL", "torchvision", "skimage", "ray", "mpi4py"}

_IMPORT = re.compile(r"^[ \t]*import ([\w., ]+)|^from ([\w.]+) import (enable_\w+)", re.MULTILINE)
_MODULE = re.compile(r"(?:\bimport |\bfrom |, )(\w+)")
_SETTER = r"(?:set|register|enable|disable|configure|add_type|use)(?:_\w+|[A-Z]\w*)?"
_CALL = re.compile(rf"^[ \t]*((?:\w+\.)*{_SETTER})\(", re.MULTILINE)


class SideEffects(NamedTuple):
    """Each comes with the module whose import in a worker makes it matter."""

    plug_ins: frozenset[tuple[str, str]] = frozenset()
    calls: frozenset[tuple[str, str]] = frozenset()


_searched: object = None
_found = SideEffects()
_received = SideEffects()


def capture(users_modules: Mapping[str, object]) -> SideEffects:
    global _searched, _found
    if _searched != (now := sources.stamp(users_modules)):
        own = sources.of_script()
        whole = "\n".join(own)
        imported = set(_MODULE.findall(whole))
        others = [
            sources.of_module(name, version)
            for name, version in users_modules.items()
            if name.partition(".")[0] in imported
        ]
        unused = {name for text in (whole, *others) for name in _unused_imports(text)}
        hosts = {**dict.fromkeys(filter(_may_be_plug_in, unused), "sys"), **_HOSTS}
        plug_ins = {(name, host) for name, host in hosts.items() if sys.modules.get(name)}
        calls = frozenset(_lost_calls(own, sys.modules["__main__"]))
        _searched, _found = now, SideEffects(_received.plug_ins | plug_ins, calls)
    return _found


def inherit(effects: SideEffects) -> None:
    global _received
    earlier, _received = _received, effects
    for name, host in sorted(effects.plug_ins - earlier.plug_ins):
        when_imported(host, functools.partial(_import, name))
    for call, library in sorted(effects.calls - earlier.calls):
        when_imported(library, functools.partial(_warn, call))


def _import(name: str, host: object) -> None:
    with noting_failure(f"import of `{name}`"):
        importlib.import_module(name)


def _warn(call: str, library: object) -> None:
    remedy = "If tasks depend on it, make that call in the pool's `initializer` too."
    note_missing(f"call of `{call}()`", "what it sets cannot be read back", remedy)


@functools.lru_cache(maxsize=64)
def _unused_imports(source: str) -> list[str]:
    """An import whose name is never used can only be there for its side effects."""
    unused = []
    code = re.sub(r"#.*", "", _IMPORT.sub("", source))
    for names, package, switch in _IMPORT.findall(source):
        for name in map(str.strip, (names or f"{package}.{switch}").split(",")):
            bound = switch or name.partition(".")[0]
            if " " not in name and not re.search(rf"(?<![\w.]){bound}\b", code):
                unused.append(name)
    return unused


def _may_be_plug_in(name: str) -> bool:
    package = name.partition(".")[0]
    is_ruled_out = package in sys.stdlib_module_names or package in _NO_PLUG_INS
    return (".enable_" in name or not is_ruled_out) and origin_of(name) is ModuleOrigin.LIBRARY


def _lost_calls(texts: tuple[str, ...], script: ModuleType) -> Iterator[tuple[str, str]]:
    found = [_setters_called(source) for source in texts]
    # One that is in a function too is probably in the initializer, or in the task.
    for call in {c for outer, _ in found for c in outer} - {c for _, inner in found for c in inner}:
        head = vars(script).get(call.partition(".")[0])
        if isinstance(head, ModuleType):
            home = vars(head).get("__name__", "")
        else:  # Not the methods of instances, which travel with their state.
            home = str(head.__module__) if isinstance(head, FunctionType | type) else ""
        package = home.partition(".")[0]
        if package not in _SEEN_TO and origin_of(package) is ModuleOrigin.LIBRARY:
            # A plug-in registers with another library, and no task would import it.
            extends = "register" in call and package not in sys.stdlib_module_names
            yield call, "sys" if extends else package


@functools.lru_cache(maxsize=4096)
def _setters_called(source: str) -> tuple[set[str], set[str]]:
    """Those at the top level or in `main`, and those in other functions."""
    outer: set[str] = set()
    inner: set[str] = set()

    def visit(node: ast.AST, found: set[str]) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            found = found if getattr(node, "name", "") == "main" else inner
        elif isinstance(node, ast.Call) and (call := ast.unparse(node.func)) in calls:
            found.add(call)
        for child in ast.iter_child_nodes(node):
            visit(child, found)

    if calls := set(_CALL.findall(source)):
        try:
            with warnings.catch_warnings():  # Running it has given them already.
                warnings.simplefilter("ignore")
                visit(ast.parse(source), outer)
        except (SyntaxError, ValueError, RecursionError):
            pass
    return outer, inner
