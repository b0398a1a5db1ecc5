"""A backend for joblib, and so for scikit-learn, whose workers are those of a `Pool`."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from joblib.parallel import ParallelBackendBase

from manyfit.devices import plan
from manyfit.pool import Pool, PoolSlots
from manyfit.serialization import serialize
from manyfit.serialization.inheritance import Inheritance

_POOL_OPTIONS = ("devices", "per_gpu", "gpus_per_task")


class Backend(ParallelBackendBase):
    """A backend whose own workers last for one `Parallel`, so that a refit finds the GPUs free."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, nesting_level: int | None = None, pool: Pool | None = None, **options: Any
    ) -> None:
        if unknown := [name for name in options if name not in _POOL_OPTIONS]:
            raise TypeError(
                f'The backend "manyfit" takes `pool` or {", ".join(_POOL_OPTIONS)}, not '
                f"`{unknown[0]}`. The number of workers is `n_jobs`."
            )
        if pool is not None and (options or not isinstance(pool, Pool)):
            raise ValueError("`pool` must be a `manyfit.Pool`, which has chosen the devices.")
        super().__init__(nesting_level=nesting_level)
        self._given, self._options = pool, options
        self._own: Pool | None = None
        self._unfinished: set[concurrent.futures.Future[Any]] = set()
        self._lock = threading.RLock()
        self._workers, self._is_open = 0, False
        #: The number of `Parallel`s. Those within one `parallel_config` share this object.
        self._parallels = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return at least 2: at 1 joblib would run the tasks in the caller, on any GPU it sees."""
        return max(2, self._workers or self._count(n_jobs))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel, self._workers = parallel, self._workers or self._count(n_jobs)
        self._parallels += 1
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        # joblib submits later tasks from another thread, and Keras has settings for each thread.
        self._inheritance, self._is_open = Inheritance.capture(), True

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None
    ) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any]
        try:
            future = self._start(func)
        except Exception as error:  # Raised in that thread, it would leave joblib waiting.
            future = concurrent.futures.Future()
            future.set_exception(error)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: concurrent.futures.Future[Any]) -> Any:
        self._unfinished.discard(future)
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Cancel all tasks, but for those that a user's pool has begun."""
        with self._lock:
            own, self._own, self._is_open = self._own, None, False
            unfinished, self._unfinished = self._unfinished.copy(), set()
        for future in unfinished:
            future.cancel()
        if own is not None:
            own.terminate()

    def terminate(self) -> None:
        self._parallels = max(0, self._parallels - 1)
        if not self._parallels:
            self.abort_everything()
            self._workers = 0

    def _start(self, func: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        payload = serialize((func, (), {}))
        with self._lock:
            if not self._is_open:
                raise RuntimeError("This call of joblib's `Parallel` has ended.")
            pool = self._given or self._own
            if pool is None:
                pool = self._own = Pool(self._workers, **self._options)
            future = PoolSlots(pool).submit(payload, self._inheritance, "a task of joblib's")
            self._unfinished.add(future)
        return future

    def _count(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 means no workers. Pass -1 for all that the devices hold.")
        if self._given is not None:
            return len(PoolSlots(self._given))
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        return max(1, len(plan(**self._options)) + 1 + (n_jobs or -1))
