"""The tasks that wait for a worker."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable

from manyfit.pool.task import Task


class Terminated(RuntimeError):
    """What a task ends with when its pool is terminated first."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The pool was terminated before this task finished. Leaving its `with` block does "
            "that: fetch results inside it, or call close() and join() first."
        )


class Backlog:
    """A queue of tasks: first in, first out, but a task for one slot goes ahead of the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._for_any: deque[Task] = deque()
        self._for_slot: list[deque[Task]] = []
        #: The slots whose hosts are lost, and what their own tasks end with.
        self._lost: dict[int, BaseException] = {}
        self._gone: set[int] = set()
        self._sources = 1  # The pool itself, until it is closed.
        self.error: BaseException | None = None
        """Once set, every task that has no worker yet ends with it."""
        self._is_error_reported = False

    def put(self, tasks: Iterable[Task], *, first: bool = False) -> None:
        refused = []
        with self._changed:
            for task in tasks:
                if self.error is not None:
                    refused.append((task, self.error))
                    self._is_error_reported = True
                    continue
                if task.slot in self._lost:
                    refused.append((task, self._lost[task.slot]))
                    continue
                queue = self._for_any if task.slot is None else self._for_slot[task.slot]
                queue.insert(0 if first else len(queue), task)
                self._changed.notify(1 if task.slot is None else len(self._for_slot))
        for task, error in refused:
            task.end(error)

    def take(self, slot: int) -> Task | None:
        """Wait for the next task; None when there will be no more."""
        with self._changed:
            while not self.is_exhausted(slot):
                if queue := self._for_slot[slot] or self._for_any:
                    return queue.popleft()
                self._changed.wait()
            return None

    def is_exhausted(self, slot: int) -> bool:
        with self._changed:
            more = self._sources or self._for_slot[slot] or self._for_any
            return self.error is not None or slot in self._lost or not more

    def add_slot(self) -> None:
        with self._changed:
            self._for_slot.append(deque())

    def lose_slot(self, slot: int, error: BaseException) -> None:
        with self._changed:
            self._lost[slot] = error
            waiting, self._for_slot[slot] = self._for_slot[slot], deque()
            self._changed.notify_all()
        self.put(waiting)
        self.leave(slot)

    def leave(self, slot: int) -> None:
        """Note that a slot takes no more tasks. If a loss has left no slot, all tasks fail."""
        with self._changed:
            self._gone.add(slot)
            if not self._lost or len(self._gone) < len(self._for_slot):
                return
            self._is_error_reported = True  # By a warning.
            error = list(self._lost.values())[-1]
        self.fail(error)

    def add_source(self) -> None:
        """Keep the slots waiting for tasks until `remove_source`."""
        with self._changed:
            self._sources += 1

    def remove_source(self) -> None:
        with self._changed:
            self._sources -= 1
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """End all waiting and all future tasks."""
        with self._changed:
            self.error = error if self.error is None else self.error
            waiting = [task for queue in (*self._for_slot, self._for_any) for task in queue]
            for queue in (*self._for_slot, self._for_any):
                queue.clear()
            self._changed.notify_all()
        self.put(waiting)

    def take_unreported_error(self) -> BaseException | None:
        """Return the error that broke the pool, if no task has carried it to the user."""
        with self._changed:
            is_news = not (self._is_error_reported or isinstance(self.error, Terminated))
            self._is_error_reported = True
            return self.error if is_news else None
