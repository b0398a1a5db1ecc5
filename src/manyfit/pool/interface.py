"""`manyfit.Pool`."""

from __future__ import annotations

import concurrent.futures
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from manyfit.cluster import connect
from manyfit.cluster.allocation import ResourceRequest
from manyfit.devices import Devices, Placement
from manyfit.pool.calls import checked_chunksize, name_of, serialize_chunk
from manyfit.pool.chunk import MapChunk
from manyfit.pool.results import AsyncResult, Callback, Future, FutureTask
from manyfit.pool.streams import IMapIterator
from manyfit.pool.task import Task
from manyfit.pool.threads import PoolThreads
from manyfit.serialization import Payload, one_submission, serialize
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.launch import LocalWorker
from manyfit.workers.messages import Apply

if TYPE_CHECKING:
    from manyfit.cluster.host_list import HostList

T = TypeVar("T")
P = TypeVar("P", bound="Pool")

# As in `multiprocessing`: several, so that the workers end at about the same time.
_CHUNKS_PER_WORKER = 4


class Pool:
    """`multiprocessing.Pool` with workers that are fresh, pinned to a device, and watched.

    Args:
        processes: The number of workers, spread evenly over the devices. By default `per_gpu`
            for each GPU, or without GPUs one for each usable core.
        initializer: Called with `initargs` in each new worker.
        maxtasksperchild: The tasks after which a worker is replaced.
        devices: None for every visible GPU, else the CPU; "cpu"; or GPUs by number or UUID.
        per_gpu: The workers that share a GPU.
        gpus_per_task: The GPUs that each worker sees.
        cluster: "ray" or "mpi", to spread the workers over the hosts of a cluster.
        context: Accepted as in `multiprocessing.pool.Pool`, and unused: no worker is a fork.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        devices: Devices = None,
        per_gpu: int = 1,
        gpus_per_task: int = 1,
        cluster: str | None = None,
        context: object = None,
    ) -> None:
        if maxtasksperchild is not None and (
            not isinstance(maxtasksperchild, int) or maxtasksperchild <= 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        request = ResourceRequest(processes, devices, per_gpu, gpus_per_task)
        payloads = [] if initializer is None else [serialize((initializer, tuple(initargs)))]
        self._start(places_for(request, cluster), payloads, maxtasksperchild)

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
    ) -> T:
        """Return `func(*args, **kwds)`, computed in a worker."""
        return self.apply_async(func, args, kwds)._get_or_abort()

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[T]:
        """Start `apply`, without waiting for its result."""
        self._threads.check_running()
        result: AsyncResult[T] = AsyncResult(
            self, self._threads, 1, callback, error_callback, single=True
        )
        on_end = partial(result._on_end, 0)
        try:
            request = Apply(payloads=[serialize((func, tuple(args), dict(kwds or {})))])
        except Exception as error:
            on_end(error)
        else:
            result._tasks = [Task(request, Inheritance.capture(), name_of(func), on_end)]
            self._threads.submit(result._tasks)
        return result

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        """Return a future of `fn(*args, **kwargs)`. It can be cancelled until a worker has it."""
        self._threads.check_running()
        future: Future[T] = Future(self, self._threads)
        try:
            payload = serialize((fn, args, kwargs))
        except Exception as error:
            future._on_end(error)
        else:
            self._threads.submit([FutureTask(future, payload, Inheritance.capture(), name_of(fn))])
        return future

    def map(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *more: NoReturn,
    ) -> list[T]:
        """Return `[func(item) for item in iterable]`, computed in the workers.

        A task's error is raised once all have ended. `WorkerDied` is raised at once, and the other
        items go on.
        """
        return self._map("map", func, zip(iterable), chunksize, more=more)._get_or_abort()

    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        """Start `map`, without waiting for its results."""
        return self._map("map_async", func, zip(iterable), chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[T]:
        """Return `[func(*item) for item in iterable]`, computed in the workers."""
        return self.starmap_async(func, iterable, chunksize)._get_or_abort()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        """Start `starmap`, without waiting for its results."""
        return self._map("starmap", func, iterable, chunksize, callback, error_callback)

    def imap(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1, *more: NoReturn
    ) -> IMapIterator[T]:
        """Return the results of `map` one by one. The iterable may be endless."""
        self._threads.check_running()
        chunksize = checked_chunksize("imap", chunksize, more)
        return IMapIterator(self, self._threads, func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1, *more: NoReturn
    ) -> IMapIterator[T]:
        """Return the results of `imap`, each as soon as it is there."""
        self._threads.check_running()
        chunksize = checked_chunksize("imap_unordered", chunksize, more)
        return IMapIterator(self, self._threads, func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Take no more tasks. The workers exit when they have done those submitted."""
        self._threads.close()

    def terminate(self) -> None:
        """Kill the workers and all that they started. Unfinished tasks end with an error."""
        self._threads.terminate()

    def join(self) -> None:
        """Wait for the workers to exit, after `close` or `terminate`."""
        if self._threads.state == "RUN":
            raise ValueError("Pool is still running")
        self._threads.join()

    def __enter__(self: P) -> P:
        self._threads.check_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def __repr__(self) -> str:
        return f"<manyfit.Pool state={self._threads.state} pool_size={self._processes}>"

    @property
    def _processes(self) -> int:
        """The number of workers. Scripts read it by this name from `multiprocessing`'s pool."""
        return len(self._threads.placements)

    def _start(
        self, places: list[Placement] | HostList, initializer: list[Payload], max_tasks: int | None
    ) -> None:
        if isinstance(places, list):
            self._threads = PoolThreads(LocalWorker, initializer, max_tasks)
        else:
            self._threads = PoolThreads(places.launch, initializer, max_tasks, places.close)
        try:
            if isinstance(places, list):
                self._threads.add(places)
            else:
                places.watch(self._threads.add, self._threads.lose)
        except BaseException:
            self._threads.terminate()
            raise
        weakref.finalize(self, self._threads.abandon).atexit = False

    def _map(
        self,
        method: str,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None,
        callback: Callback = None,
        error_callback: Callback = None,
        more: Sequence[object] = (),
    ) -> AsyncResult[list[T]]:
        self._threads.check_running()
        size = None if chunksize is None else checked_chunksize(method, chunksize, more)
        calls = [tuple(arguments) for arguments in iterable]
        size = size or max(1, -(-len(calls) // (_CHUNKS_PER_WORKER * self._processes)))
        starts = range(0, len(calls), size)
        chunks = [calls[start : start + size] for start in starts]
        result: AsyncResult[list[T]]
        try:
            with one_submission():
                function = serialize(func)
                requests = [serialize_chunk(function, chunk) for chunk in chunks]
        except Exception as error:
            result = AsyncResult(self, self._threads, 1, callback, error_callback, single=False)
            result._on_end(0, error)
            return result
        result = AsyncResult(
            self, self._threads, len(chunks), callback, error_callback, single=False
        )
        inheritance, name = Inheritance.capture(), name_of(func)
        for index, (start, chunk) in enumerate(zip(starts, chunks, strict=True)):
            items = range(start, start + len(chunk))
            on_end = partial(result._on_end, index)
            result._tasks.append(
                MapChunk(requests[index], inheritance, name, items, on_end, result._on_loss)
            )
        self._threads.submit(result._tasks)
        return result


def places_for(request: ResourceRequest, cluster: str | None) -> list[Placement] | HostList:
    """Return the workers' placements on this host, or the cluster's hosts that will have them."""
    return request.plan() if cluster is None else connect(cluster, request)
