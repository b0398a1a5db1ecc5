"""Modules that exist only in the caller's `sys.modules`, so that a worker cannot import them.

They were made by hand or loaded by their path. One that a task's code names travels by value, and
is in the worker's `sys.modules` for the length of that task.
"""

from __future__ import annotations

import sys
from types import ModuleType

from manyfit.serialization import initializer
from manyfit.serialization.module_origin import ModuleOrigin, file_of, origin_of

#: In a worker, by name: what each module that was registered for this task has replaced.
_replaced: dict[str, ModuleType | None] = {}
#: In a worker, the names of modules that its caller has.
callers_modules: set[str] = set()


def is_only_registered(name: str) -> bool:
    """Return whether `sys.modules` has a finished module that an import would not find."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType) or module is sys.modules["__main__"]:
        return False
    is_loading = getattr(vars(module).get("__spec__"), "_initializing", False)
    return not is_loading and origin_of(name) is ModuleOrigin.SCRIPT


def is_needed(name: str, file: str | None) -> bool:
    """Return whether the worker lacks a module, which its initializer or a task may have loaded."""
    return name not in sys.modules or file_of(sys.modules[name]) != file


def register(name: str, module: ModuleType) -> None:
    if not initializer.is_opening():
        _replaced.setdefault(name, sys.modules.get(name))
    sys.modules[name] = module


def withdraw_modules() -> None:
    """Undo `register`, after a task."""
    while _replaced:
        name, earlier = _replaced.popitem()
        if earlier is None:
            sys.modules.pop(name, None)
        else:
            sys.modules[name] = earlier


def explain_missing(error: BaseException) -> None:
    """Add the remedy to the error for a module that the caller has and this worker lacks."""
    if not isinstance(error, ModuleNotFoundError) or error.name not in callers_modules:
        return
    if error.msg == f"No module named {error.name!r}":
        error.msg += (
            ". The caller has it in `sys.modules`, but a worker cannot import it. Install it, or "
            "put its file in a folder on `sys.path`. If it was made by hand, import it at the top "
            "of the script, or make it in the pool's `initializer`."
        )
        error.args = (error.msg,)
