"""Sends what the user's code assigns to in libraries, as `Image.MAX_IMAGE_PIXELS = None` does.

A library cannot say what has been changed in it, and has too many attributes to send. But the
user's source names them. It is searched for assignments, and the attributes that it finds are
sent with the values that they have now, whether or not the assignment ever ran.
"""

from __future__ import annotations

import functools
import importlib
import operator
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.inheritance import source_scan
from manyfit.serialization.inheritance.pickled import Pickled, noting_failure
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.reducing import ATOMS

#: A library module's name, and a dotted path from there.
Target = tuple[str, str]
#: The value, or the name of the user's module that puts a function of its own there.
Assigned = Pickled | str

#: A worker has its own streams and hooks, and its environment is seen to elsewhere.
_NEVER_SENT = ("sys", "os", "manyfit")
#: These travel together, as a setting. One that is read or assigned alone can raise or undo others.
_TORCH_PRECISION = re.compile(r"torch\.backends\..*(allow_tf32|fp32_precision)")

_searched: object = None
#: Each target, and the module that assigns to it.
_targets: dict[Target, str] = {}
#: In a worker, what the caller last sent.
_received: dict[Target, Assigned] = {}


def capture(users_modules: Mapping[str, object]) -> dict[Target, Assigned]:
    global _searched, _targets
    if _searched != (now := source_scan.stamp(users_modules)):
        scans = {name: source_scan.of_module(name, v) for name, v in users_modules.items()}
        scans["__main__"] = source_scan.of_script()
        found = {
            target: name
            for name, facts in scans.items()
            for target in _library_targets(name, facts.assigned)
        }
        _searched, _targets = now, found
    values = dict(_received)
    for (module, path), assigner in _targets.items():
        try:
            value = operator.attrgetter(path)(sys.modules[module])
        except (AttributeError, KeyError):
            continue
        if assigner == "__main__" or type(value) in ATOMS:
            values[module, path] = Pickled.of(value)
        elif _is_defined_in(assigner, value) and origin_of(assigner) is ModuleOrigin.USER:
            values[module, path] = assigner
    return values


def inherit(values: Mapping[Target, Assigned]) -> None:
    for target, value in values.items():
        if _received.get(target) != value:
            _received[target] = value
            if isinstance(value, str):
                _import_assigner(target, value)
            else:
                when_imported(target[0], functools.partial(_assign, target))


def _assign(target: Target, module: Any) -> None:
    parents, _, name = target[1].rpartition(".")
    if isinstance(value := _received[target], str):
        return
    with noting_failure(f"value of `{'.'.join(target)}`"):
        owner = operator.attrgetter(parents)(module) if parents else module
        if not hasattr(owner, name) or Pickled.of(getattr(owner, name)) != value:
            setattr(owner, name, value.open())


def _import_assigner(target: Target, assigner: str) -> None:
    """Import the user's module that puts a function of its own into a library.

    That function may wrap the library's, so the module has to run here, even if no task uses it.
    """
    with noting_failure(f"value of `{'.'.join(target)}`"):
        importlib.import_module(assigner)
        library = importlib.import_module(target[0])
        if not _is_defined_in(assigner, operator.attrgetter(target[1])(library)):
            raise RuntimeError(f"`{assigner}` assigned it, but not as it was imported")


def _is_defined_in(module: str, value: object) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__") == module


def _library_targets(module_name: str, chains: Iterable[str]) -> Iterator[Target]:
    """Yield the attributes of libraries that these dotted names mean in a module of the user's."""
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    for chain in chains:
        first, *path = chain.split(".")
        found = namespace.get(first, sys.modules.get(first))
        if isinstance(found, type) and "<locals>" not in found.__qualname__:
            path.insert(0, found.__qualname__)
            found = sys.modules.get(found.__module__)
        if not isinstance(found, ModuleType):
            continue
        while len(path) > 1 and _is_module(vars(found).get(path[0])):
            found = vars(found)[path.pop(0)]
        name = found.__name__
        if name.partition(".")[0] in _NEVER_SENT or _TORCH_PRECISION.match(".".join([name, *path])):
            continue
        if origin_of(name) is ModuleOrigin.LIBRARY:
            yield name, ".".join(path)


def _is_module(value: object) -> bool:
    return isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value
