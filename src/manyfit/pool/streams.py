"""`imap` and `imap_unordered`: results one by one, from an iterable that may never end."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from manyfit.pool.calls import name_of, serialize_chunk
from manyfit.pool.chunk import MapChunk
from manyfit.pool.task import Ending, Task
from manyfit.pool.threads import PoolThreads
from manyfit.pool.waiting import timed_out, wait_for
from manyfit.serialization import one_submission, serialize
from manyfit.serialization.inheritance import Inheritance

T = TypeVar("T")

# In chunks per worker: how far the iterable is read ahead of the workers, and of the consumer.
_AHEAD_OF_WORKERS = 4
_AHEAD_OF_CONSUMER = 32
# While results pile up: how long a first `next` is waited for, and how often the feeder looks
# whether the consumer has dropped the iterator.
_SHORT_PAUSE = 0.01
_LONG_PAUSE = 0.25


class IMapIterator(Iterator[T]):
    """The user's handle on a stream. Once it is collected, nobody will read the stream again."""

    def __init__(
        self,
        pool: object,
        threads: PoolThreads,
        function: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int,
        *,
        ordered: bool,
    ) -> None:
        self._stream = _Stream(pool, threads, weakref.ref(self), chunksize, ordered=ordered)
        self._stream.start(function, iterable)

    def next(self, timeout: float | None = None) -> T:
        return self._stream.next(timeout)  # type: ignore[no-any-return]

    __next__ = next


class _Stream:
    """Feeds an iterable to a pool, and keeps the results until they are read.

    A thread of its own reads the iterable, which may block or wait for these very results.

    Without a length the iterable may be endless, so reading pauses while results pile up unread.
    A caller who wants only the tasks' side effects must not hang on that: before the first `next`
    the pause is short, and `close` ends it. If the handle is gone, the thread does not sit it out.
    """

    def __init__(
        self,
        pool: object,
        threads: PoolThreads,
        handle: Callable[[], object],
        chunksize: int,
        *,
        ordered: bool,
    ) -> None:
        self._handle = handle
        self._pool = pool  # A pool stays alive while it owes a result.
        self._threads = threads
        self._chunksize = chunksize
        self._ordered = ordered
        self._most_running = _AHEAD_OF_WORKERS * len(threads.placements)
        self._most_unread = _AHEAD_OF_CONSUMER * len(threads.placements) * chunksize
        self._is_finite = False
        self._changed = threading.Condition()
        self._running: dict[int, Task] = {}
        self._ended_early: dict[int, Ending] = {}  # Chunks that ended before an earlier one.
        self._losses: dict[int, list[Ending]] = {}  # What chunks that went on have given so far.
        self._next_index = 0
        self._unread: deque[Ending] = deque()  # An error, or a list of one result.
        self._is_feeding = True
        self._is_aborted = False
        self._has_consumer = False

    def start(self, function: Callable[[Any], Any], iterable: Iterable[Any]) -> None:
        self._is_finite = isinstance(iterable, Sized)
        try:
            make_task = partial(
                self._task, serialize(function), Inheritance.capture(), name_of(function)
            )
        except Exception as error:
            self._stop_feeding(0, error)
            return
        with self._threads.lock:
            self._threads.check_running()
            self._threads.listeners.add(self._changed)
            self._threads.backlog.add_source()
            self._start_feeder(make_task, iterable, 0)

    def next(self, timeout: float | None) -> Any:
        try:
            with self._changed:
                self._has_consumer = True
                if not wait_for(partial(self._changed.wait_for, self._can_answer), timeout):
                    raise timed_out()
                ending = self._unread.popleft() if self._unread else self._the_end()
                if len(self._unread) + 1 == self._most_unread:
                    self._changed.notify_all()
        except KeyboardInterrupt:
            self._abort()
            raise
        if isinstance(ending, BaseException):
            raise ending
        return ending[0]

    def _can_answer(self) -> bool:
        if self._unread or self._is_aborted:
            return True
        return not self._running and (
            not self._is_feeding or self._threads.backlog.error is not None
        )

    def _the_end(self) -> BaseException:
        if self._is_aborted:
            return CancelledError("This imap was interrupted, and its other tasks were dropped.")
        if self._is_feeding and (error := self._threads.backlog.error) is not None:
            self._is_feeding = False  # The feeder may be stuck in the iterable.
            return error
        return StopIteration()

    def _abort(self) -> None:
        with self._changed:
            self._is_aborted = True
            tasks = list(self._running.values())
            self._changed.notify_all()
        for task in reversed(tasks):
            task.abort()

    def _start_feeder(self, *arguments: Any) -> None:
        threading.Thread(
            target=self._feed, args=arguments, name="manyfit-imap", daemon=True
        ).start()

    def _feed(
        self, make_task: Callable[[int, list[Any]], Task], iterable: Iterable[Any], index: int
    ) -> None:
        failure = None
        try:
            items = iter(iterable)
            # Anything but a list may refill one array for each item.
            with one_submission() if type(iterable) in (list, tuple) else nullcontext():
                while not self._is_aborted:
                    if self._wait_for_room():
                        if not (chunk := list(islice(items, self._chunksize))):
                            break
                        self._submit(make_task, index, chunk)
                        index += 1
                    elif self._defer_until_close(
                        partial(self._start_feeder, make_task, items, index)
                    ):
                        return
        except BaseException as error:
            failure = error
        self._stop_feeding(index, failure)
        self._threads.backlog.remove_source()

    def _wait_for_room(self) -> bool:
        """Wait until a chunk may be read. Return False if aborted, or if only `close` helps."""
        with self._changed:
            while not self._is_aborted:
                if (error := self._threads.backlog.error) is not None:
                    raise error
                may_pile_up = self._is_finite or self._threads.state != "RUN"
                if len(self._running) >= self._most_running:
                    self._changed.wait()
                elif may_pile_up or len(self._unread) < self._most_unread:
                    return True
                elif not self._has_consumer:
                    if not self._changed.wait(_SHORT_PAUSE):
                        return True
                elif self._running or self._handle() is not None:
                    self._changed.wait(_LONG_PAUSE)
                else:
                    break
            return False

    def _defer_until_close(self, resume: Callable[[], None]) -> bool:
        with self._threads.lock:
            if self._is_aborted or self._threads.state != "RUN":
                return False
            self._threads.at_close.append(resume)
        self._unread.clear()
        self._pool = None
        return True

    def _task(self, function: Any, inheritance: Any, name: str, index: int, chunk: Any) -> Task:
        request = serialize_chunk(function, [(item,) for item in chunk])
        start = index * self._chunksize
        on_end, on_loss = partial(self._on_end, index), partial(self._on_loss, index)
        return MapChunk(
            request, inheritance, name, range(start, start + len(chunk)), on_end, on_loss
        )

    def _submit(self, make_task: Callable[[int, list[Any]], Task], index: int, chunk: Any) -> None:
        try:
            task = make_task(index, chunk)
        except Exception as error:
            self._on_end(index, error)
            return
        with self._changed:
            if self._is_aborted:
                return
            self._running[index] = task
        self._threads.backlog.put([task])

    def _stop_feeding(self, index: int, failure: BaseException | None) -> None:
        with self._changed:
            if failure is not None and self._is_feeding:
                self._on_end(index, failure)
            self._is_feeding = False
            self._after_change()

    def _on_end(self, index: int, ending: Ending) -> None:
        with self._changed:
            self._running.pop(index, None)
            self._ended_early[index if self._ordered else self._next_index] = ending
            self._deliver()

    def _on_loss(self, index: int, error: BaseException, earlier_results: list[Any]) -> None:
        with self._changed:
            endings = self._losses.setdefault(index if self._ordered else self._next_index, [])
            endings += [*([result] for result in earlier_results), error]
            self._deliver()

    def _deliver(self) -> None:
        while not self._is_aborted:
            self._unread += self._losses.pop(self._next_index, ())
            if (due := self._ended_early.pop(self._next_index, None)) is None:
                break
            self._unread += [due] if isinstance(due, BaseException) else [[r] for r in due]
            self._next_index += 1
        if not self._has_consumer and self._handle() is None:
            self._unread.clear()  # Nobody will read them: the map runs for its side effects.
        self._after_change()

    def _after_change(self) -> None:
        if not self._is_feeding and not self._running:
            self._pool = None
        self._changed.notify_all()
