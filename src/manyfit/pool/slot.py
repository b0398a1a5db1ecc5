"""One place in a pool: a thread that keeps a worker there and hands it tasks, one at a time."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from manyfit.devices import Placement
from manyfit.devices.frameworks import tell_of_cpu_build
from manyfit.pool.backlog import Backlog, Terminated
from manyfit.pool.task import Task
from manyfit.serialization import Payload
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers import messages
from manyfit.workers.death import Death, HostLost
from manyfit.workers.launch import Launcher, Worker
from manyfit.workers.messages import Done, Notice, Undelivered

# A worker whose channel has ended is normally gone already, and its own exit status is the cause.
_GRACE_TO_DIE = 0.5
# The system may refuse a new process for a moment, when it is short of memory or descriptors.
_START_ATTEMPTS = 3
_PAUSE_AFTER_REFUSAL = 0.1
# A kill from outside is no sign that workers cannot start, unless it keeps happening this long.
_SECONDS_TO_RETRY_KILLS = 5.0
# An initializer is overdue when it takes so many times as long as at first, and these seconds more.
_OVERDUE_FACTOR = 3
_OVERDUE_WITH_A_MANAGER = 2.0
_OVERDUE = 20.0
_STUCK = Notice(
    "stuck initializer",
    "A worker was replaced, and its initializer is taking far longer than the first time. If it "
    "waits for a lock, a barrier or a GPU that the earlier worker had, it will wait for ever. Let "
    "it wait for nothing: `manyfit.current().devices` tells a worker its GPU.",
)
_NOT_PUT_BACK = (
    "What it had taken from a Manager's queue, or a lock that it held, was not given back, and "
    "other tasks may wait for that."
)

_log = logging.getLogger("manyfit")


@dataclass(frozen=True)
class SlotSettings:
    """What all slots of a pool have in common."""

    launch: Launcher
    initializer: Sequence[Payload]
    tasks_per_worker: int | None
    numbers: Iterator[int]
    warn: Callable[[Notice], None]
    #: The placement of each slot. The list grows when a host joins.
    placements: Sequence[Placement]
    #: The seconds that a retiring worker has for its exit handlers, and for its tasks' threads.
    grace_to_stop: float

    @property
    def may_repeat_initializer(self) -> bool:
        """Tell whether the initializer can run again: not if it may empty a manager's queue."""
        return not any(payload.holds_proxy for payload in self.initializer)


class Slot:
    """Keeps one worker running, and hands it the backlog's tasks."""

    def __init__(
        self,
        index: int,
        placement: Placement,
        inheritance: Inheritance,
        settings: SlotSettings,
        backlog: Backlog,
    ) -> None:
        self._index = index
        self._own_placement = self._placement = placement
        self._inheritance = inheritance  # What the worker has, or its successor will start with.
        self._settings = settings
        self._backlog = backlog
        self._worker: Worker | None = None
        self._served = 0
        #: What the initializer took from queues. A successor's initializer gets the same.
        self._taken_items: list[bytes] = []
        #: The seconds that the first worker took to start.
        self._first_start: float | None = None
        self._terminated = False
        self.task: Task | None = None
        self.thread = threading.Thread(target=self._run, name=f"manyfit-slot-{index}", daemon=True)

    def terminate(self) -> None:
        """Kill the worker without waiting, from any thread, once the backlog has failed."""
        # No lock: `_launch` sets the worker and then reads the flag, so one of us sees the other.
        self._terminated = True
        if (worker := self._worker) is not None:
            worker.kill()

    def _run(self) -> None:
        try:
            self._start()
            while self._worker is not None and self._serve_next(self._worker):
                if self._worker is None and not self._backlog.is_exhausted(self._index):
                    self._start()
        except HostLost:
            pass  # `PoolThreads` is told too.
        except BaseException as error:
            self._backlog.fail(error)
            if self.task is not None:
                self.task.end(error)
        finally:
            self._retire()
            self._backlog.leave(self._index)

    def _start(self) -> None:
        """Bring up a worker, or raise: what fails so often would fail for every successor."""
        began = time.monotonic()
        for attempt in itertools.count(1):
            is_last = attempt >= _START_ATTEMPTS
            try:
                with self._warning_if_overdue():
                    done = self._launch()
                break
            except OSError as error:
                if is_last:
                    raise RuntimeError(f"A worker could not be started: {error}") from error
                time.sleep(_PAUSE_AFTER_REFUSAL)
            except EOFError:
                if self._first_start is None and len(self._taken_items) > 1:
                    # The items may be jobs, taken by an initializer that never returns.
                    self._taken_items.clear()
                death = self._reap(_GRACE_TO_DIE)
                may_retry = death.exit.killed and time.monotonic() < began + _SECONDS_TO_RETRY_KILLS
                if self._terminated or (is_last and not may_retry):
                    stage = " or running the initializer" if self._settings.initializer else ""
                    when = f"while starting{stage}, {attempt} times in a row"
                    raise death.error("A worker", when) from None
        if done.failure is not None:
            raise done.failure.exception()
        for notice in done.warnings:
            self._settings.warn(notice)
        self._served = 0

    def _launch(self) -> Done:
        self._worker = worker = self._settings.launch(self._placement, self._inheritance)
        if self._terminated:
            worker.kill()
        start = messages.Start(
            next(self._settings.numbers),
            self._placement.devices,
            self._inheritance,
            tuple(self._taken_items),
            self._placement.cpu_builds,
            payloads=self._settings.initializer,
        )
        worker.send(start)
        while not isinstance(reply := worker.receive(), Done):
            match reply:
                case messages.Took(index, item):
                    self._taken_items[index : index + 1] = [item]
                case messages.TookTooMany():
                    self._taken_items.clear()
                case Notice():
                    self._warn_or_fail(reply)
        return reply

    @contextmanager
    def _warning_if_overdue(self) -> Iterator[None]:
        began = time.monotonic()
        if self._first_start is None or not self._settings.initializer:
            yield
            self._first_start = time.monotonic() - began
            return
        extra = _OVERDUE if self._settings.may_repeat_initializer else _OVERDUE_WITH_A_MANAGER
        seconds = _OVERDUE_FACTOR * self._first_start + extra
        timer = threading.Timer(seconds, self._warn_or_fail, [_STUCK])
        timer.name, timer.daemon = "manyfit-overdue", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _warn_or_fail(self, notice: Notice) -> None:
        try:
            self._settings.warn(notice)
        except Warning as error:  # The user's filters make it one.
            self._backlog.fail(error)
            self.terminate()

    def _serve_next(self, worker: Worker) -> bool:
        self.task = task = self._backlog.take(self._index)
        if task is None:
            return False
        wanted, had = task.inheritance, self._inheritance
        changed = wanted is not had and wanted != had
        placement = task.placement or self._own_placement
        if placement != self._placement or (changed and wanted.needs_new_worker(had)):
            self._inheritance, self._placement = wanted, placement
            self._backlog.put([task], first=True)
            self._retire()
        elif (request := task.request) is not None and task.assign(worker):
            self._inheritance = wanted
            self._carry_out(task, request, worker, inherit=changed)
        else:
            task.abort()
        self.task = None
        return True

    def _carry_out(
        self, task: Task, request: messages.Request, worker: Worker, *, inherit: bool
    ) -> None:
        has_answered = False
        sys_exit = None
        try:
            if inherit:
                worker.send(messages.Inherit(task.inheritance))
            worker.send(request)
            while not isinstance(reply := worker.receive(), Done):
                has_answered = True
                match reply:
                    case messages.Say():
                        task.on_message(reply.payloads[0])
                    case messages.Listening():
                        task.on_listening(worker)
                    case messages.Exiting(code):
                        sys_exit = code
        except EOFError as error:
            self._on_death(task, has_answered or not isinstance(error, Undelivered), sys_exit)
        except Exception as error:  # The worker is in mid-task or the channel in mid-message.
            worker.kill()
            task.unassign()
            self._reap(_GRACE_TO_DIE)
            task.end(error)
        else:
            task.unassign()
            has_grown = reply.has_grown and self._settings.may_repeat_initializer
            # An abort has sent its kill already.
            spent = task.aborted or has_grown or reply.has_lost_cuda
            results, failure = self._deserialize(reply)
            if not reply.has_lost_cuda:
                task.end(results if failure is None else failure)
            elif task.on_cuda_lost(results, failure, reply.begun):
                self._backlog.put([task], first=True)
            self._served += 1
            if spent or self._served == self._settings.tasks_per_worker:
                self._retire()

    def _deserialize(self, done: Done) -> tuple[list[Any], BaseException | None]:
        """Return the results of a task's calls, and the error that has ended them."""
        for framework in done.fell_back:
            tell_of_cpu_build(framework)
        try:
            for notice in done.warnings:
                self._settings.warn(notice)
            results = [result for payload in done.payloads for result in payload.open()]
            return results, None if done.failure is None else done.failure.exception()
        except Exception as error:
            return [], error
        except BaseException as error:  # Unpickling ran code that asked the caller to exit.
            return [], RuntimeError(f"Unpacking a result raised {error!r}.")

    def _on_death(self, task: Task, taken: bool, sys_exit: str | None) -> None:
        task.unassign()
        death = self._reap(_GRACE_TO_DIE)
        if self._terminated:
            task.end(Terminated())
        elif not taken and not task.aborted and task.refusals <= len(self._settings.placements):
            # Nothing of the task has run, so it cannot run twice.
            task.refusals += 1
            self._backlog.put([task], first=True)
        else:
            begun = death.exit.progress_counter
            who = f"The worker for {task.name_at(begun)} (on {self._placement.label})"
            when = "while running it" if taken else "while reading it"
            error = death.error(who, when, sys_exit=sys_exit)
            if task.request and any(payload.holds_proxy for payload in task.request.payloads):
                error.args = (f"{error}\n{_NOT_PUT_BACK}",)
            if task.survives(error, begun):
                self._backlog.put([task], first=True)
            else:
                task.end(error)

    def _retire(self) -> None:
        if self._worker is None:
            return
        with suppress(EOFError):
            self._worker.send(messages.Stop())
        began, grace = time.monotonic(), self._settings.grace_to_stop
        self._reap(grace)
        if time.monotonic() - began > grace:
            _log.warning(
                "A worker was killed %g s after its last task, since a thread or an exit handler "
                "was still running in it. Wait for such work inside the task.",
                grace,
            )

    def _reap(self, grace: float) -> Death:
        assert self._worker is not None
        try:
            return self._worker.finish(grace)
        finally:
            self._worker = None
