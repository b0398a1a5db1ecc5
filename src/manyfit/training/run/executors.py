"""The workers of a run: those of a pool, or with `processes=0` the caller itself."""

from __future__ import annotations

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from manyfit.devices.frameworks import cpu_builds, tell_of_cpu_build
from manyfit.devices.placement import CONTEXT_BYTES, Placement
from manyfit.pool import HostLost, Pool, Session, SessionEnded
from manyfit.runs.framework import import_keras
from manyfit.serialization import CannotTravel, Payload, pack
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.spec.messages import Connection, OpenTrial, Quit, Ready
from manyfit.training.spec.trial import Serialized
from manyfit.training.trainer.file_sync import TrialFiles
from manyfit.training.trainer.serving import serve
from manyfit.workers.context import current

Deliver = Callable[[int, object], None]

_PATIENCE_WITH_FILES = 30.0


class Executor(Protocol):
    #: Of each slot.
    placements: Sequence[Placement]
    #: Whether the trials on a GPU are to be as many as are measured to suit it.
    is_packed: bool
    #: By `time.monotonic`.
    started_at: float

    def pack(self, obj: object) -> Serialized:
        """Keep an object of the user's so that no trial can change what another gets."""

    def pack_arrays(self, arrays: object) -> Serialized: ...

    def start(self, slot: int, room: int | None = None) -> None:
        """Start a worker, which says `Ready` first and a pool's `SessionEnded` last.

        `room` is its bytes of each GPU. It is the slot's own by default.
        """

    def send(self, slot: int, command: object) -> None: ...

    def kill(self, slot: int) -> None: ...

    def receive(self, deliver: Deliver, timeout: float) -> None:
        """Call `deliver(slot, message)` on this thread, waiting at most `timeout` for a message."""


@dataclass(frozen=True)
class SlotsAdded:
    """A crew's message: it has these new slots, and has started their workers."""

    slots: Sequence[int]


class PoolExecutor:
    """A slot whose host is lost says `SessionEnded` with a `HostLost`, and keeps its number."""

    def __init__(
        self,
        pool: Pool,
        at_most: int,
        *,
        is_packed: bool,
        serves: Callable[[Placement, Connection], None] | None = None,
    ) -> None:
        self._pool, self._at_most, self.is_packed = pool, at_most, is_packed
        self._serve = serves or serve
        self.placements: Sequence[Placement] = []
        #: The pool's number for each slot.
        self._numbers: list[int] = []
        self._census = (0, 0)
        self._attempts: dict[int, int] = {}
        #: Remote slots that have had a trial. Their files come back ahead of their `SessionEnded`.
        self._owing: set[int] = set()
        #: By slot, until the checkpoint that they belong to has come too.
        self._files: dict[int, list[TrialFiles]] = {}
        if not self._recruit():
            raise HostLost("This pool has lost all of its hosts. Make a new one.")
        self.started_at = time.monotonic()
        self._conversations: dict[int, Session] = {}
        self._inbox: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()

    def __enter__(self) -> PoolExecutor:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """Give the pool its workers back: after an error, without waiting for their trials."""
        for conversation in self._conversations.values():
            if error is None:
                conversation.send(Quit())
            else:
                conversation.abort()
        with contextlib.suppress(queue.Empty):
            while self._owing and error is None:
                self._next(_PATIENCE_WITH_FILES)

    def pack(self, obj: object) -> Serialized:
        return pack(obj)

    def pack_arrays(self, arrays: object) -> Serialized:
        return _ReadOnly(pack(arrays))

    def start(self, slot: int, room: int | None = None) -> None:
        placement = self.placements[slot]
        if room is not None and placement.memory is not None:
            placement = replace(placement, memory_limit=max(room - CONTEXT_BYTES, room // 2))
        inbox = self._inbox  # Not `self`, with which the conversation would form a cycle.
        self._conversations[slot] = self._pool.open_session(
            self._numbers[slot],
            partial(self._serve, placement),
            lambda message: inbox.put((slot, message)),
            placement,
        )

    def send(self, slot: int, command: object) -> None:
        if isinstance(command, OpenTrial):
            self._conversations[slot].name = f"trial {command.spec.name}"  # For `WorkerDied`.
            self._attempts[command.trial] = command.attempt
            if self.placements[slot].is_remote:
                self._owing.add(slot)
                if (luggage := TrialFiles.for_(command)).changes:
                    self._conversations[slot].send(luggage)
        self._conversations[slot].send(command)

    def kill(self, slot: int) -> None:
        self._conversations[slot].abort()

    def receive(self, deliver: Deliver, timeout: float) -> None:
        try:
            # In short waits, since on Windows Ctrl-C does not end one.
            slot, message = self._next(min(timeout, 0.25))
        except queue.Empty:
            slot, message = -1, None
        # First, so that the trials of a lost host have the one that replaces it.
        if new := self._recruit():
            for each in new:
                self.start(each)
            deliver(new[0], SlotsAdded(new))
        if isinstance(message, TrialFiles):
            self._files.setdefault(slot, []).append(message)
        elif slot >= 0:
            for luggage in self._files.pop(slot, ()):
                is_current = luggage.attempt == self._attempts[luggage.trial]
                if is_current and not isinstance(message, SessionEnded):
                    luggage.unpack()
            deliver(slot, message)

    def _next(self, timeout: float) -> tuple[int, object]:
        slot, message = self._inbox.get(timeout=timeout)
        if isinstance(message, SessionEnded):
            self._owing.discard(slot)
        return slot, message

    def _recruit(self) -> range:
        """Take those of the pool's slots that there is a use for by now."""
        executor, before = self._pool._crew, len(self._numbers)
        census = len(executor.placements), len(executor.lost_hosts)
        if census != self._census:
            self._census, everyone, taken = census, self._pool._placements, set(self._numbers)
            living = [
                n for n, place in enumerate(everyone) if place.host not in executor.lost_hosts
            ]
            wanted = self._at_most - len(taken.intersection(living))
            self._numbers += [n for n in living if n not in taken][:wanted]
            backend = keras_backend()
            self.placements = [everyone[n].for_backend(backend) for n in self._numbers]
            if any(backend in placement.cpu_builds for placement in self.placements):
                tell_of_cpu_build(backend)
        return range(before, len(self._numbers))


class InlineExecutor:
    """One slot, whose commands run inside `receive`."""

    def __init__(self) -> None:
        devices = current().devices
        if devices != ("cpu",) and keras_backend() in cpu_builds():
            devices = ("cpu",)
        self.placements: Sequence[Placement] = [Placement(devices, threads=1)]
        self.is_packed, self.started_at = False, time.monotonic()
        self._commands: deque[object] = deque()
        self._trainer: Any = None
        self._line: _InlineLine | None = None

    def pack(self, obj: object) -> Serialized:
        """Only what holds a model is copied: under a debugger, the user's own objects are best."""
        try:
            payload = pack(obj)
        except CannotTravel:
            return _AsItIs(obj)
        return payload if payload.holds_keras else _AsItIs(obj)

    def pack_arrays(self, arrays: object) -> Serialized:
        return _AsItIs(arrays)

    def start(self, slot: int, room: int | None = None) -> None:
        pass

    def send(self, slot: int, command: object) -> None:
        self._commands.append(command)

    def kill(self, slot: int) -> None:
        raise RuntimeError("With processes=0 there is no worker to kill.")

    def receive(self, deliver: Deliver, timeout: float) -> None:
        if self._trainer is None:
            import_keras()
            from manyfit.training.trainer.trainer import Trainer

            self._line = _InlineLine(self._commands, deliver)
            self._trainer = Trainer(self._line, self._line.receive(), is_inline=True)
            deliver(0, Ready())
        else:
            self._trainer.obey_next()

    def close(self) -> None:
        """Cut the ties to the run and its data, since Keras's objects wait for a collection."""
        for each in filter(None, (self._trainer, self._line)):
            vars(each).clear()


@dataclass(frozen=True)
class _InlineLine:
    commands: deque[object]
    deliver: Deliver

    def send(self, obj: object) -> None:
        self.deliver(0, obj)

    def receive(self) -> Any:
        return self.commands.popleft()

    def poll(self) -> bool:
        return bool(self.commands)


@dataclass(frozen=True)
class _AsItIs:
    obj: object

    def open(self) -> Any:
        return self.obj


@dataclass(frozen=True)
class _ReadOnly:
    payload: Payload

    def open(self) -> Any:
        return self.payload.open(read_only=True)
