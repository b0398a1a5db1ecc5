"""Makes `multiprocessing`, used inside a task, behave as it does in a forked pool worker."""

from __future__ import annotations

import sys
from functools import partial, wraps
from types import FunctionType
from typing import Any

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.workers import patches

_SPAWNERS = [f"multiprocessing.popen_{way}" for way in ("spawn_posix", "spawn_win32", "forkserver")]


def behave_like_a_pool_worker(number: int) -> None:
    for package in ("multiprocessing", "multiprocess"):
        when_imported(package, partial(_name_process, number))
    when_imported("multiprocessing.reduction", _send_the_scripts_code_by_value)


def _name_process(number: int, package: Any) -> None:
    """Name the process as a pool would. Tasks use the name in logs, seeds and file names."""
    process = package.current_process()
    process.name = f"PoolWorker-{number}"
    process._identity = (number,)


def _send_the_scripts_code_by_value(reduction: Any) -> None:
    stock = reduction.ForkingPickler.__init__

    @wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if not hasattr(self, "reducer_override"):  # A subclass may have its own.
            self.reducer_override = _reduce_scripts_code

    patches.FORKING_PICKLER.install(lambda _: __init__, reduction.ForkingPickler)


def _reduce_scripts_code(obj: Any) -> Any:
    if not isinstance(obj, FunctionType | type):
        return NotImplemented
    if origin_of(obj.__module__) is not ModuleOrigin.SCRIPT:
        return NotImplemented
    is_named = getattr(sys.modules["__main__"], obj.__qualname__, None) is obj
    if is_named and sys.modules.keys().isdisjoint(_SPAWNERS):
        return NotImplemented  # A forked child has it, with the globals that it may have set.
    import cloudpickle

    return cloudpickle.loads, (cloudpickle.dumps(obj),)
