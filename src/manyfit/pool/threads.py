"""The threads of one pool, and how they end.

Nothing here refers to the `Pool`, so that one which is dropped is collected, and terminates.
"""

from __future__ import annotations

import _thread
import atexit
import itertools
import logging
import os
import queue
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Literal

from manyfit.devices import Placement
from manyfit.pool.backlog import Backlog, Terminated
from manyfit.pool.slot import Slot, SlotSettings
from manyfit.pool.task import Task
from manyfit.pool.waiting import wait_for
from manyfit.serialization import Payload
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import HostLost
from manyfit.workers.launch import Launcher
from manyfit.workers.messages import Notice

# Killed workers are gone at once. A thread that takes longer is stuck in the user's code.
_SECONDS_TO_TERMINATE = 1.5
# Enough for a framework's exit handlers, yet a thread that never ends does not hang `join`.
_GRACE_TO_STOP = 5.0

_log = logging.getLogger("manyfit")
_all_threads: weakref.WeakSet[PoolThreads] = weakref.WeakSet()


class PoolThreads:
    """The slots, the backlog and the state of one pool."""

    def __init__(
        self,
        launch: Launcher,
        initializer: Sequence[Payload],
        tasks_per_worker: int | None,
        release: Callable[[], None] = lambda: None,
        grace_to_stop: float = _GRACE_TO_STOP,
    ) -> None:
        """Start without slots. `release` is called when the last worker is gone."""
        self.placements: list[Placement] = []
        self.lost_hosts: set[str] = set()
        self._release = release
        self.backlog = Backlog()
        self.callbacks = _Callbacks()
        self.owner = os.getpid()
        self.state: Literal["RUN", "CLOSE", "TERMINATE"] = "RUN"
        self.listeners: weakref.WeakSet[threading.Condition] = weakref.WeakSet()
        """Conditions to notify when `state` changes."""
        self.at_close: list[Callable[[], None]] = []
        """Work that was put off until the pool is closed."""
        self.lock = threading.RLock()
        """Held to change `state`, or to act on its being "RUN"."""
        self._settings = SlotSettings(
            launch,
            initializer,
            tasks_per_worker,
            itertools.count(1),
            _warning_once(),
            self.placements,
            grace_to_stop,
        )
        self._inheritance = Inheritance.capture()
        self._slots: list[Slot] = []
        _all_threads.add(self)

    def add(self, placements: Sequence[Placement]) -> None:
        """Start a slot for each placement. Any thread may call this."""
        with self.lock:
            if self.state == "TERMINATE":
                return
            new = [
                Slot(index, placement, self._inheritance, self._settings, self.backlog)
                for index, placement in enumerate(placements, len(self._slots))
            ]
            for _ in new:
                self.backlog.add_slot()
            self._slots += new
            self.placements += placements
            for slot in new:
                slot.thread.start()

    def lose(self, host: str, how: str) -> None:
        """Take the slots of a lost host out. Any thread may call this.

        The tasks that its workers hold end when their slots learn of the loss.
        """
        self.lost_hosts.add(host)
        try:
            self._settings.warn(Notice(f"loss of {host}", f"{how} Any other hosts go on."))
        except Warning as error:  # The user's filters make it one.
            self.backlog.fail(error)
        for index, placement in enumerate(self.placements):
            if placement.host == host:
                self.backlog.lose_slot(index, HostLost(how))

    def submit(self, tasks: Sequence[Task]) -> None:
        with self.lock:
            self.check_running()
            self.backlog.put(tasks)

    def check_running(self) -> None:
        if self.state != "RUN":
            raise ValueError("Pool not running")
        if self.owner != os.getpid():
            raise ValueError("This pool belongs to the process that made it. Make a new one here.")

    def close(self) -> None:
        with self.lock:
            if self.state != "RUN":
                return
            self.state = "CLOSE"
            while self.at_close:
                self.at_close.pop()()
        self.backlog.remove_source()
        self._notify_listeners()

    def join(self) -> None:
        for slot in self._slots:
            _join(slot.thread, None)
        self.callbacks.finish(None)
        self._clean_up()

    def terminate(self) -> None:
        """Kill the workers and end every task."""
        if self.owner != os.getpid():
            return  # A fork of the caller is exiting.
        with self.lock:
            self.state = "TERMINATE"
            self.at_close.clear()
        self.backlog.fail(Terminated())
        for slot in self._slots:
            slot.terminate()
        self._notify_listeners()
        deadline = time.monotonic() + _SECONDS_TO_TERMINATE
        for slot in self._slots:
            _join(slot.thread, max(0, deadline - time.monotonic()))
            if (task := slot.task) is not None:
                task.end(Terminated())
        self.callbacks.finish(max(0, deadline - time.monotonic()))
        self._clean_up()

    def abandon(self) -> None:
        """Terminate a pool that was collected, from a new thread: this one may hold any lock."""
        if self.state == "RUN" and self.owner == os.getpid():
            _thread.start_new_thread(self.terminate, ())  # `Thread.start` would take locks too.

    def _clean_up(self) -> None:
        self._release()
        if error := self.backlog.take_unreported_error():
            _log.error("The pool's workers could not start.", exc_info=error)
        if "manyfit.data" in sys.modules:  # Else there are no snapshots, and numpy can stay out.
            from manyfit.data import release_shared_copies

            release_shared_copies()

    def _notify_listeners(self) -> None:
        with self.lock:
            listeners = list(self.listeners)
        for listener in listeners:
            with listener:
                listener.notify_all()


class _Callbacks:
    """Runs the user's callbacks one at a time, as `multiprocessing` does, beside the slots."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def run(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.put(callback)
            if self._thread is None:
                thread = threading.Thread(target=self._drain, name="manyfit-callbacks", daemon=True)
                thread.start()
                self._thread = thread

    def finish(self, timeout: float | None) -> None:
        with self._lock:
            thread = self._thread
        if thread is not None:
            _join(thread, timeout)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if self._waiting.empty():
                    self._thread = None
                    return
            self._waiting.get()()


def _join(thread: threading.Thread, timeout: float | None) -> None:
    def ended(within: float) -> bool:
        thread.join(within)
        return not thread.is_alive()

    if thread.is_alive() and thread.ident != threading.get_ident():
        wait_for(ended, timeout)


def _warning_once() -> Callable[[Notice], None]:
    first: dict[str, Notice] = {}

    def warn(notice: Notice) -> None:
        if first.setdefault(notice.topic, notice) is notice:
            warnings.warn(notice.text, RuntimeWarning, stacklevel=1)

    return warn


@atexit.register
def _terminate_all() -> None:
    for threads in list(_all_threads):
        threads.terminate()
