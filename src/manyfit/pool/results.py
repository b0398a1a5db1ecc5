"""What the pool hands back for calls whose number is known: `AsyncResult` and `Future`."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from manyfit.pool.backlog import Terminated
from manyfit.pool.task import Ending, Task
from manyfit.pool.threads import PoolThreads
from manyfit.pool.waiting import timed_out, wait_for
from manyfit.serialization import Payload
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import WorkerDied
from manyfit.workers.launch import Worker
from manyfit.workers.messages import Apply

T = TypeVar("T")
Callback = Callable[[Any], object] | None

_log = logging.getLogger("manyfit")


class AsyncResult(Generic[T]):
    """The result of `apply_async`, `map_async` or `starmap_async`, as in `multiprocessing`.

    It is ready when all its tasks have ended or a worker has died, and its callback has returned.
    """

    def __init__(
        self,
        pool: object,
        threads: PoolThreads,
        parts: int,
        callback: Callback,
        error_callback: Callback,
        *,
        single: bool,
    ) -> None:
        self._pool = pool  # A pool stays alive while it owes a result.
        self._run_callback = threads.callbacks.run
        self._callbacks = (callback, error_callback)
        self._single = single
        self._parts: list[list[Any]] = [[]] * parts
        self._missing = parts
        self._tasks: list[Task] = []
        self._is_aborted = False
        self._is_decided = False
        self._value: Any = []
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._ready = threading.Event()
        if not parts:
            self._release()

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        wait_for(self._ready.wait, timeout)

    def get(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        if not self.ready():
            raise timed_out()
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[no-any-return]

    def _get_or_abort(self) -> T:
        """Wait for the result. Ctrl-C aborts the tasks, since nobody could fetch it later."""
        try:
            self.wait()
        except BaseException:
            self._is_aborted = True
            for task in reversed(self._tasks):  # The waiting ones first, or they would start.
                task.abort()
            raise
        return self.get()

    def _on_end(self, part: int, ending: Ending) -> None:
        if isinstance(ending, BaseException):
            self._on_loss(ending)
        with self._lock:
            if not isinstance(ending, BaseException) and self._error is None:
                self._parts[part] = ending
            self._missing -= 1
            if self._missing:
                return
            was_decided, self._is_decided = self._is_decided, True
        if not was_decided:
            self._conclude()
        elif self.ready():
            self._pool = None

    def _on_loss(self, error: BaseException, earlier_results: object = ()) -> None:
        """Note an error. The first is raised when all tasks have ended, but a death at once."""
        is_death = isinstance(error, WorkerDied)
        with self._lock:
            earlier, was_decided = self._error, self._is_decided
            self._is_decided |= is_death
            if not was_decided and (is_death or earlier is None):
                self._error = error
        if is_death and not was_decided:
            error.__context__ = error.__context__ or earlier
            self._conclude()
        elif is_death and not self._is_aborted:
            _log.warning("%s\nIts map has already failed with an earlier death.", error)

    def _conclude(self) -> None:
        if self._error is None:
            values = [value for part in self._parts for value in part]
            self._value = values[0] if self._single else values
        callback = self._callbacks[self._error is not None]
        if callback is None or isinstance(self._error, Terminated):
            self._release()
        else:
            self._run_callback(partial(self._call, callback))

    def _call(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self._value if self._error is None else self._error)
        except BaseException:  # In `multiprocessing` this hangs the pool.
            _log.exception("The callback %r raised an error.", callback)
        self._release()

    def _release(self) -> None:
        self._parts, self._tasks, self._callbacks = [], [], (None, None)
        with self._lock:
            if not self._missing:
                self._pool = None
            self._ready.set()


class Future(concurrent.futures.Future[T]):
    """A standard future, whose waits Ctrl-C ends on every platform."""

    def __init__(self, pool: object, threads: PoolThreads) -> None:
        super().__init__()
        self._pool = pool  # A pool stays alive while it owes a result.
        self._run_callback = threads.callbacks.run
        self._unclaimed = threading.Lock()

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._claim()  # `wait` and `as_completed` learn of it now, not when a slot takes it.
        return True

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        adder = threading.current_thread()

        def call() -> None:
            try:
                fn(self)
            except BaseException:
                _log.exception("The callback %r raised an error.", fn)

        # Not in a slot's thread, where a callback that waits for another task would block it.
        super().add_done_callback(
            lambda _: call() if threading.current_thread() is adder else self._run_callback(call)
        )

    def _wait(self, timeout: float | None) -> None:
        with self._condition:
            if not self.done():
                wait_for(partial(self._condition.wait_for, self.done), timeout)

    def _claim(self) -> bool:
        """Leave the pending state, for running or for cancelled, and return whether it runs."""
        with self._condition:
            if self._unclaimed.acquire(blocking=False):
                self.set_running_or_notify_cancel()
            return self.running()

    def _on_end(self, ending: Ending) -> None:
        if self._claim():
            if isinstance(ending, BaseException):
                self.set_exception(ending)
            else:
                self.set_result(ending[0])
        self._pool = None


class FutureTask(Task):
    def __init__(
        self, future: Future[Any], payload: Payload, inheritance: Inheritance, name: str
    ) -> None:
        super().__init__(Apply(payloads=[payload]), inheritance, name, future._on_end)
        self._claim = future._claim

    def assign(self, worker: Worker) -> bool:
        return self._claim() and super().assign(worker)
