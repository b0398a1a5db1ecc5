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
from manyfit.pool import HostLost, Pool, PoolSlots, Session, SessionEnded
from manyfit.runs.framework import import_keras
from manyfit.serialization import CannotTravel, Payload, serialize
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.spec.messages import Connection, OpenTrial, Quit, Ready
from manyfit.training.spec.pieces import Assembler, PiecewiseConnection, send_in_pieces
from manyfit.training.spec.trial import Serialized
from manyfit.training.trainer.file_sync import TrialFiles
from manyfit.training.trainer.serving import serve
from manyfit.workers.context import current

Deliver = Callable[[int, object], None]

# At the end of a run, how long a remote worker that has gone silent is waited for.
_SECONDS_FOR_FILES = 30.0
# The longest single wait, since on Windows Ctrl-C does not end one.
_LONGEST_WAIT = 0.25


class Executor(Protocol):
    """Runs a worker in each of its slots, and carries the messages to and from them."""

    #: The placement of each slot.
    placements: Sequence[Placement]
    #: Whether the trials on a GPU are to be as many as are measured to suit it.
    is_packed: bool
    #: When the executor was made, by `time.monotonic`.
    started_at: float

    def serialize(self, obj: object) -> Serialized:
        """Keep an object of the user's so that no trial can change what another gets."""

    def serialize_data(self, arrays: object) -> Serialized:
        """Keep the training data so that all trials read one copy of it."""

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
    """An executor's message that it has these new slots, and has started their workers."""

    slots: Sequence[int]


class PoolExecutor:
    """Runs a session in each of up to `at_most` slots of a pool.

    A slot whose host is lost says `SessionEnded` with a `HostLost`, and keeps its number.
    """

    def __init__(
        self,
        pool: Pool,
        at_most: int,
        *,
        is_packed: bool,
        serves: Callable[[Placement, Connection], None] | None = None,
    ) -> None:
        self._slots, self._at_most, self.is_packed = PoolSlots(pool), at_most, is_packed
        self._serve = serves or serve
        self.placements: Sequence[Placement] = []
        #: The pool's number for each slot.
        self._numbers: list[int] = []
        #: The pool's numbers of slots and of lost hosts, when it was last looked at.
        self._pool_size = (0, 0)
        #: Remote slots that have had a trial. Their files come back ahead of their `SessionEnded`.
        self._awaited: set[int] = set()
        #: By slot, the files that wait for the checkpoint which they belong to.
        self._files: dict[int, list[TrialFiles]] = {}
        if not self._take_new_slots():
            raise HostLost("This pool has lost all of its hosts. Make a new one.")
        self.started_at = time.monotonic()
        self._sessions: dict[int, Session] = {}
        self._inbox: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()

    def __enter__(self) -> PoolExecutor:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """Give the pool its workers back: after an error, without waiting for their trials."""
        for session in self._sessions.values():
            if error is None:
                session.send(Quit())
            else:
                session.abort()
        with contextlib.suppress(queue.Empty):
            while self._awaited and error is None:
                self._next(_SECONDS_FOR_FILES)

    def serialize(self, obj: object) -> Serialized:
        return serialize(obj)

    def serialize_data(self, arrays: object) -> Serialized:
        return _ReadOnly(serialize(arrays))

    def start(self, slot: int, room: int | None = None) -> None:
        placement = self.placements[slot]
        if room is not None and placement.memory is not None:
            placement = replace(placement, memory_limit=max(room - CONTEXT_BYTES, room // 2))
        self._sessions[slot] = self._slots.open_session(
            self._numbers[slot],
            partial(_serve_in_pieces, self._serve, placement),
            partial(_put_when_whole, self._inbox, slot, Assembler()),
            placement,
        )

    def send(self, slot: int, command: object) -> None:
        if isinstance(command, OpenTrial):
            self._sessions[slot].name = f"trial {command.spec.name}"  # For `WorkerDied`.
            if self.placements[slot].is_remote:
                self._awaited.add(slot)
                if (files := TrialFiles.from_earlier_attempts(command)).changes:
                    self._sessions[slot].send(files)
        send_in_pieces(command, self._sessions[slot].send)

    def kill(self, slot: int) -> None:
        self._sessions[slot].abort()

    def receive(self, deliver: Deliver, timeout: float) -> None:
        try:
            slot, message = self._next(min(timeout, _LONGEST_WAIT))
        except queue.Empty:
            slot, message = -1, None
        # First, so that the trials of a lost host have the one that replaces it.
        if new := self._take_new_slots():
            for each in new:
                self.start(each)
            deliver(new[0], SlotsAdded(new))
        if isinstance(message, TrialFiles):
            self._files.setdefault(slot, []).append(message)
        elif slot >= 0:
            for files in self._files.pop(slot, ()):
                if not isinstance(message, SessionEnded):
                    deliver(slot, files)
            deliver(slot, message)

    def _next(self, timeout: float) -> tuple[int, object]:
        slot, message = self._inbox.get(timeout=timeout)
        if isinstance(message, SessionEnded):
            self._awaited.discard(slot)
        return slot, message

    def _take_new_slots(self) -> range:
        """Take as many of the pool's slots as there is a use for, and return the new ones."""
        before, lost = len(self._numbers), self._slots.lost_hosts
        if (size := (len(self._slots), len(lost))) != self._pool_size:
            self._pool_size, everyone, taken = size, self._slots.placements, set(self._numbers)
            living = [n for n, placement in enumerate(everyone) if placement.host not in lost]
            wanted = self._at_most - len(taken.intersection(living))
            self._numbers += [n for n in living if n not in taken][:wanted]
            backend = keras_backend()
            self.placements = [everyone[n].for_backend(backend) for n in self._numbers]
            if any(backend in placement.cpu_builds for placement in self.placements):
                tell_of_cpu_build(backend)
        return range(before, len(self._numbers))


def _serve_in_pieces(
    serves: Callable[[Placement, Connection], None], placement: Placement, port: Connection
) -> None:
    serves(placement, PiecewiseConnection(port))


def _put_when_whole(
    inbox: queue.SimpleQueue[tuple[int, object]], slot: int, assembler: Assembler, received: object
) -> None:
    """Take a piece on the worker's own thread, so that the worker sends no faster than that."""
    if isinstance(received, SessionEnded):
        assembler.clear()
    for message in assembler.take(received):
        inbox.put((slot, message))


class InlineExecutor:
    """Trains in the caller's process. It has one slot, whose commands run inside `receive`."""

    def __init__(self) -> None:
        devices = current().devices
        if devices != ("cpu",) and keras_backend() in cpu_builds():
            devices = ("cpu",)
        self.placements: Sequence[Placement] = [Placement(devices, threads=1)]
        self.is_packed, self.started_at = False, time.monotonic()
        self._commands: deque[object] = deque()
        self._trainer: Any = None
        self._connection: _InlineConnection | None = None

    def serialize(self, obj: object) -> Serialized:
        """Copy only what holds a model, since a debugger should see the user's own objects."""
        try:
            payload = serialize(obj)
        except CannotTravel:
            return _Unserialized(obj)
        return payload if payload.holds_keras else _Unserialized(obj)

    def serialize_data(self, arrays: object) -> Serialized:
        return _Unserialized(arrays)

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

            self._connection = _InlineConnection(self._commands, deliver)
            self._trainer = Trainer(self._connection, self._connection.receive(), is_inline=True)
            deliver(0, Ready())
        else:
            self._trainer.obey_next()

    def close(self) -> None:
        """Cut the ties to the run and its data, since Keras's objects wait for a collection."""
        for each in filter(None, (self._trainer, self._connection)):
            vars(each).clear()


@dataclass(frozen=True)
class _InlineConnection:
    commands: deque[object]
    deliver: Deliver

    def send(self, obj: object) -> None:
        self.deliver(0, obj)

    def receive(self) -> Any:
        return self.commands.popleft()

    def poll(self) -> bool:
        return bool(self.commands)


@dataclass(frozen=True)
class _Unserialized:
    obj: object

    def open(self) -> Any:
        return self.obj


@dataclass(frozen=True)
class _ReadOnly:
    payload: Payload

    def open(self) -> Any:
        return self.payload.open(read_only=True)
