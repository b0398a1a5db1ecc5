"""Sends packets between ranks. One thread makes all calls, and sleeps where MPI would spin."""

from __future__ import annotations

import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from manyfit.cluster.host_channel import PACKET_BYTES
from manyfit.system.process import final_output

#: Seconds between polls: short while packets flow, and long enough in silence to cost no CPU.
_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.01
#: A rank that only waits for the others delays no packet, so it may sleep longer.
_LONGEST_IDLE_PAUSE = 0.1
#: A pause is this fraction of the silence so far, which bounds the delay that it adds.
_PAUSE_FRACTION = 0.1
#: Beyond this nothing more is received, so that senders wait and memory stays bounded.
_MAX_UNREAD_BYTES = 8 * PACKET_BYTES


def wait_for(request: Any, timeout: float = math.inf) -> bool:
    """Sleep until an MPI request is done, and return False if the time is up first."""
    began = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - began) > timeout:
            return False
        time.sleep(min(_SHORTEST_PAUSE + _PAUSE_FRACTION * waited, _LONGEST_IDLE_PAUSE))
    return True


def abort(world: Any, text: str | None = None) -> NoReturn:
    """End all ranks, after printing the text or else the error that is being handled."""
    final_output.flush_to_launcher(traceback.format_exc() if text is None else text)
    world.Abort(1)
    os._exit(1)


class _RankTransport(NamedTuple):
    """A `Transport` that notices no loss by itself, since the launcher then ends every rank."""

    send: Callable[[bytes], None]
    receive: Callable[[], bytearray]


class Exchange:
    def __init__(self, mpi: Any, world: Any) -> None:
        self._mpi, self._world = mpi, world
        self._outbox: queue.SimpleQueue[tuple[int, bytes, threading.Event] | None]
        self._outbox = queue.SimpleQueue()
        self._inboxes: dict[int, queue.SimpleQueue[bytearray | None]] = {}
        self._unread, self._counting = 0, threading.Lock()
        self._thread = threading.Thread(target=self._run, name="manyfit-mpi", daemon=True)
        self._thread.start()

    def transport(self, rank: int) -> Any:
        inbox = self._inbox_of(rank)

        def send(packet: bytes) -> None:
            sent = threading.Event()
            self._outbox.put((rank, packet, sent))
            sent.wait()

        def receive() -> bytearray:
            if (packet := inbox.get()) is None:
                raise EOFError
            self._count(-len(packet))
            return packet

        return _RankTransport(send, receive)

    def cut_off(self, rank: int) -> None:
        """Have the transport from a rank report its loss. A signal handler may call this."""
        self._inbox_of(rank).put(None)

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
            pause = min(
                _SHORTEST_PAUSE + _PAUSE_FRACTION * (time.monotonic() - last_busy), _LONGEST_PAUSE
            )
            try:
                outgoing = self._outbox.get(timeout=0 if is_busy else pause)
            except queue.Empty:
                continue
            if outgoing is None:
                return
            rank, packet, sent = outgoing
            sending[sent] = self._world.Isend(packet, rank), packet
            last_busy = time.monotonic()

    def _receive(self) -> bool:
        status = self._mpi.Status()
        if self._unread > _MAX_UNREAD_BYTES or not (message := self._world.Improbe(status=status)):
            return False
        packet = bytearray(status.Get_count())
        message.Recv(packet)
        self._count(len(packet))
        self._inbox_of(status.Get_source()).put(packet)
        return True

    def _inbox_of(self, rank: int) -> queue.SimpleQueue[bytearray | None]:
        return self._inboxes.setdefault(rank, queue.SimpleQueue())

    def _count(self, size: int) -> None:
        with self._counting:
            self._unread += size
