"""A request for one worker, and the promise that it ends exactly once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from manyfit.devices import Placement
from manyfit.serialization import Payload
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import WorkerDied
from manyfit.workers.launch import Worker
from manyfit.workers.messages import Request

Ending = list[Any] | BaseException
"""What a task's calls returned, or why they did not."""


class Task:
    slot: int | None = None
    """The one slot that may take it, if not any."""
    placement: Placement | None = None
    """What its worker must have been started with, if not with its slot's own."""

    def __init__(
        self,
        request: Request,
        inheritance: Inheritance,
        name: str,
        on_end: Callable[[Ending], None],
    ) -> None:
        #: None once the task has ended, which frees the payloads.
        self.request: Request | None = request
        self.inheritance = inheritance
        self.name = name
        self.refusals = 0
        """How many workers were found dead before they had taken it."""
        self.aborted = False
        self._on_end: Callable[[Ending], None] | None = on_end
        self._worker: Worker | None = None
        self._lock = threading.RLock()

    def assign(self, worker: Worker) -> bool:
        """Give the task to a worker, and return False if it is no longer wanted."""
        with self._lock:
            if self._on_end is None or self.aborted:
                return False
            self._worker = worker
            return True

    def unassign(self) -> None:
        """Take the task from its worker, which `abort` then leaves alone."""
        with self._lock:
            self._worker = None

    def on_listening(self, worker: Worker) -> None:
        """Note that the worker has begun a session."""

    def on_message(self, payload: Payload) -> None:
        raise RuntimeError(f"The worker for {self.name} sent a message outside a session.")

    def name_at(self, begun: int) -> str:
        """Name the call that was running when so many had begun, which is 0 if unknown."""
        return self.name

    def survives(self, error: WorkerDied, begun: int) -> bool:
        """Return True if the task has passed a death on, and has calls left for another worker."""
        return False

    def on_cuda_lost(self, results: list[Any], error: BaseException | None, begun: int) -> bool:
        """End the task, or return True if it has calls left for another worker.

        `results` are those of the calls that returned, and `error` that of the last one to begin.
        """
        self.end(results if error is None else error)
        return False

    def abort(self) -> None:
        """Drop the task if it waits. If it runs, kill its worker, with which it then ends."""
        with self._lock:
            self.aborted = True
            if self._worker is not None:
                self._worker.kill()
                return
        self.end(CancelledError(f"{self.name} was cancelled."))

    def end(self, ending: Ending) -> None:
        """End the task, from any thread. Only the first call counts."""
        with self._lock:
            on_end, self._on_end = self._on_end, None
            self.request = None
        if on_end is not None:
            on_end(ending)
