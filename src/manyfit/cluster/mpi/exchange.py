"""Packets between ranks. One thread makes all calls, and sleeps where MPI would spin."""

from __future__ import annotations

import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from manyfit.cluster.host_channel import PACKET
from manyfit.system.process import last_words

_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.01
_LONGEST_PAUSE_OF_THE_IDLE = 0.1
#: A pause is this part of the time that has passed in silence.
_PART = 0.1
_MOST_UNREAD = 8 * PACKET


def wait_for(request: Any, patience: float = math.inf) -> bool:
    began = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - began) > patience:
            return False
        time.sleep(min(_SHORTEST_PAUSE + _PART * waited, _LONGEST_PAUSE_OF_THE_IDLE))
    return True


def abort(world: Any, complaint: str | None = None) -> NoReturn:
    """End all ranks, after printing this or else the error that is being handled."""
    last_words.deliver(traceback.format_exc() if complaint is None else complaint)
    world.Abort(1)
    os._exit(1)


class _Wire(NamedTuple):
    """It never tells of a loss, since the launcher then ends every rank."""

    send: Callable[[bytes], None]
    receive: Callable[[], bytearray]


class Exchange:
    def __init__(self, mpi: Any, world: Any) -> None:
        self._mpi, self._world = mpi, world
        self._outbox: queue.SimpleQueue[tuple[int, bytes, threading.Event] | None]
        self._outbox = queue.SimpleQueue()
        self._inboxes: dict[int, queue.SimpleQueue[bytearray]] = {}
        self._unread, self._counting = 0, threading.Lock()
        self._thread = threading.Thread(target=self._run, name="manyfit-mpi", daemon=True)
        self._thread.start()

    def wire(self, rank: int) -> Any:
        inbox = self._inbox_of(rank)

        def send(packet: bytes) -> None:
            sent = threading.Event()
            self._outbox.put((rank, packet, sent))
            sent.wait()

        def receive() -> bytearray:
            packet = inbox.get()
            self._count(-len(packet))
            return packet

        return _Wire(send, receive)

    def close(self) -> None:
        self._outbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._exchange()
        except BaseException:
            abort(self._world)

    def _exchange(self) -> None:
        sending: dict[threading.Event, tuple[Any, bytes]] = {}
        last_busy = time.monotonic()
        while True:
            done = [sent for sent, (request, _) in sending.items() if request.Test()]
            for sent in done:
                del sending[sent]
                sent.set()
            if is_busy := self._receive() or bool(done):
                last_busy = time.monotonic()
            pause = min(_SHORTEST_PAUSE + _PART * (time.monotonic() - last_busy), _LONGEST_PAUSE)
            try:
                order = self._outbox.get(timeout=0 if is_busy else pause)
            except queue.Empty:
                continue
            if order is None:
                return
            rank, packet, sent = order
            sending[sent] = self._world.Isend(packet, rank), packet
            last_busy = time.monotonic()

    def _receive(self) -> bool:
        status = self._mpi.Status()
        if self._unread > _MOST_UNREAD or not (message := self._world.Improbe(status=status)):
            return False
        packet = bytearray(status.Get_count())
        message.Recv(packet)
        self._count(len(packet))
        self._inbox_of(status.Get_source()).put(packet)
        return True

    def _inbox_of(self, rank: int) -> queue.SimpleQueue[bytearray]:
        return self._inboxes.setdefault(rank, queue.SimpleQueue())

    def _count(self, size: int) -> None:
        with self._counting:
            self._unread += size
