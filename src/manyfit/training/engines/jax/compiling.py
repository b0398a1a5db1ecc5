"""Compiles programs. On a GPU that takes longer than most trainings, and leaves cores idle."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from manyfit.system import disk
from manyfit.training.compat.keras_api import is_on_a_gpu

# JAX's own limit on the size would have each write read all entries, under one lock.
_SECONDS_TO_KEEP = 7 * 24 * 3600

_threads = concurrent.futures.ThreadPoolExecutor(8, "manyfit-compile")
_pending: set[concurrent.futures.Future[Any]] = set()


def compiled(lowered: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """Return a program. On a GPU it is compiled meanwhile, and its first call waits for that."""
    if not is_on_a_gpu():
        return _compile(lowered, options)
    _pending.add(future := _threads.submit(_compile, lowered, options))
    future.add_done_callback(_pending.discard)

    @functools.cache
    def program() -> Callable[..., Any]:
        """Try again after a failure, since it may have been for lack of memory."""
        return _compile(lowered, options) if future.exception() else future.result()

    return lambda *given: program()(*given)


def wait() -> None:
    """Wait for all programs. XLA times kernels on the GPU as it compiles."""
    concurrent.futures.wait(_pending.copy())


@contextlib.contextmanager
def with_a_cache() -> Iterator[None]:
    """Keep programs and the timings of their kernels on the disk, for other workers and runs."""
    with contextlib.ExitStack() as stack:
        stack.callback(reset_cache)  # A pool's worker goes on to other tasks.
        with contextlib.suppress(OSError):
            for name, value in _settings_of_the_cache().items():
                stack.callback(functools.partial(jax.config.update, name, jax.config.values[name]))
                jax.config.update(name, value)
        yield


def _settings_of_the_cache() -> dict[str, Any]:
    if jax.config.jax_compilation_cache_dir:  # The user has one.
        return {}
    disk.remove_old_files(folder := disk.cache_folder("programs"), _SECONDS_TO_KEEP)
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }


def _compile(lowered: Any, options: dict[str, Any]) -> Callable[..., Any]:
    program: Callable[..., Any] | None = None
    if options:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # This XLA lacks the option.
            program = lowered.compile(options)
    return program or lowered.compile()
