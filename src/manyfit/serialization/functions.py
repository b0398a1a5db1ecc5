"""How functions travel.

One that a worker can import goes by name. Any other goes as its code and closure. Its globals
are then those of its module, if the worker can import that, and else copies of the ones it uses.
"""

from __future__ import annotations
import __future__

import builtins
import functools
import importlib
import operator
import sys
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from manyfit.serialization import initializer
from manyfit.serialization.definitions import (
    computes_global_names,
    flatten_code,
    is_filled,
    is_found_by_name,
    make_code,
    make_module,
    names_in,
    needs_only_modules,
    publish,
    stand_in_for,
)
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.reducing import PicklingContext
from manyfit.serialization.script_globals import checked_globals

_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)


def reduce_function(pickler: PicklingContext, function: FunctionType) -> Any:
    # A decorator's wrapper goes by the name of one module, and has the globals of another.
    named_origin = origin_of(function.__module__)
    globals_module = function.__globals__.get("__name__", "")
    named = (
        named_origin is not ModuleOrigin.SCRIPT
        and globals_module != "__main__"
        and is_found_by_name(function)
    )
    if named and named_origin is ModuleOrigin.LIBRARY:
        return NotImplemented
    is_tf_wrapper = globals_module.startswith("tensorflow.python.util.")
    if is_tf_wrapper and (exported := _name_in_tensorflow(function)):
        return operator.attrgetter(exported), (sys.modules["tensorflow"],)
    imported = getattr(sys.modules.get(globals_module), "__dict__", None) is function.__globals__
    origin = origin_of(globals_module) if imported else ModuleOrigin.SCRIPT
    pickler.touch(function, named_origin if named else origin)

    # Each copy of a function gets its own copy of the Keras objects that it uses, which it cannot
    # in a module that all tasks of the worker share.
    copied: set[str] = set()
    if origin is ModuleOrigin.USER and pickler.reach is not None:
        copied = pickler.reach.globals_with_keras(function)
    return NotImplemented if named and not copied else _by_value(pickler, function, origin, copied)


def _name_in_tensorflow(operation: FunctionType) -> str | None:
    """Return the public name of an operation of TensorFlow.

    The operation's wrapper holds C++ objects, and may not be found by its own name.
    """
    exports = sys.modules["tensorflow.python.util.tf_export"]
    name: str | None = exports.get_canonical_name_for_symbol(operation, add_prefix_to_v1_names=True)
    return name


def _by_value(
    pickler: PicklingContext, function: FunctionType, origin: ModuleOrigin, copied: set[str]
) -> Any:
    """Pickle a function as its code, its closure and the globals that it uses.

    `copied` names the globals to copy even though the worker can import their module.
    """
    used, mentioned = names_in(function.__code__)
    values = {name: function.__globals__[name] for name in used if name in function.__globals__}
    namespace: object
    imported_names: list[str] = []
    if origin is ModuleOrigin.SCRIPT or needs_only_modules(function):
        namespace = stand_in_for(pickler, function.__globals__)
        if pickler.reach is not None and computes_global_names(function.__code__):
            names = [name for name in function.__globals__ if not name.startswith("__")]
            values.setdefault("globals", functools.partial(checked_globals, frozenset(names)))
    elif copied:
        namespace = stand_in_for(pickler, function.__globals__)
        imported_names = sorted(set(used) - copied)
        values = {name: values[name] for name in sorted(copied)}
    else:
        namespace, values = function.__globals__["__name__"], {}

    cells = function.__closure__ or ()
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    try:  # noqa: SIM105
        attributes["__annotations__"] = function.__annotations__
    except NameError:  # Since Python 3.14 they are evaluated on demand.
        pass
    contents = {i: cell.cell_contents for i, cell in enumerate(cells) if is_filled(cell)}
    submodules = list(_submodules([*values.values(), *contents.values()], mentioned))
    # A wrapper of a TensorFlow operation has copied its attributes, but does not use these.
    extras = {
        k: v for k, v in vars(function).items() if not k.startswith("_tf_") or "dispatch" not in k
    }
    state = (attributes, extras, values, imported_names, contents, submodules)
    # Cells start empty, as one may hold the function itself. Each travels as a list to put it in,
    # so that functions that share a cell still do.
    boxes = [pickler.stand_ins.setdefault(id(cell), []) for cell in cells]
    arguments = (*flatten_code(function.__code__), namespace, origin is ModuleOrigin.USER, boxes)
    return _make_function, arguments, state, None, None, _fill


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _submodules(values: Iterable[object], names: frozenset[str]) -> Iterator[ModuleType]:
    """Yield the modules that code reaches as `package.module`.

    Importing the package in the worker may not import them.
    """
    for package in values:
        if isinstance(package, ModuleType) and "__path__" in vars(package):
            for name in sorted(name for name in names if name in vars(package)):
                module = sys.modules.get(f"{package.__name__}.{name}")
                if module is not None and module is vars(package)[name] and module is not package:
                    yield module
                    yield from _submodules([module], names)


def _make_function(
    code: bytes,
    lines: list[str] | None,
    module: str | ModuleType,
    importable: bool,
    boxes: list[list[CellType]],
) -> FunctionType:
    if isinstance(module, str):
        namespace = _globals_of(module)
    else:
        namespace = vars(module)
        namespace["__builtins__"] = vars(builtins)
        # AutoGraph runs a `def` again, and names that only annotate it did not travel. It takes a
        # global that comes from `__future__` for that import, and then leaves annotations alone.
        namespace.setdefault("annotations", __future__.annotations)
        namespace = initializer.namespace_for(namespace, importable)
    for box in boxes:
        if not box:
            box.append(CellType())
    cells = tuple(box[0] for box in boxes)
    return FunctionType(make_code(code, lines), namespace, None, None, cells or None)


def _fill(function: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, extras, values, imported_names, contents, _ = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(extras)
    if imported_names:
        module = _globals_of(function.__globals__["__name__"])
        values = {**{name: module[name] for name in imported_names if name in module}, **values}
    initializer.bind(function, values)
    for index, value in contents.items():
        assert function.__closure__ is not None
        function.__closure__[index].cell_contents = value
    publish(function)


def reduce_cached(pickler: PicklingContext, cached: Any) -> Any:
    """Pickle a function under `lru_cache`, which by itself goes by name, importable or not."""
    origin = origin_of(cached.__module__)
    if origin is not ModuleOrigin.SCRIPT and is_found_by_name(cached):
        pickler.touch(cached.__wrapped__, origin)
        return NotImplemented
    return _cached, (cached.__wrapped__, cached.cache_parameters())


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


#: The functions that unpickle a function, and that are themselves pickled by name.
BUILDERS = (_make_function, _fill, make_module)
