"""Objects of any size, in order, over an engine that carries packets of bytes."""

from __future__ import annotations

import io
import pickle
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

#: Far below MPI's 2 GiB, and small enough for any Ray's object store.
PACKET = 4 * 2**20


class Transport(Protocol):
    """Either end. One thread sends, and another receives. Both raise `EOFError` after a loss."""

    def send(self, packet: bytes) -> None:
        """Waits while the other end is far behind. An empty packet is the last."""

    def receive(self) -> bytes | bytearray: ...


class HostChannel:
    """Letters that are posted while a packet is on its way share the next one."""

    def __init__(self, wire: Transport) -> None:
        self._wire = wire
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="manyfit-line", daemon=True)
        self._sender.start()

    def post(self, letter: object) -> None:
        """It never blocks, so a finalizer may call it. After the end, the letter is dropped."""
        if self._sender.is_alive():
            self._outbox.put(letter)

    def catch_up(self) -> None:
        """Wait until what was posted is on its way, so that a fast sender piles up nothing."""
        reached = threading.Event()
        self.post(reached)
        while self._sender.is_alive() and not reached.wait(0.2):
            pass

    def close(self, patience: float | None = None) -> None:
        """Send what was posted, and then the end."""
        self.post(None)
        self._sender.join(patience)

    def __iter__(self) -> Iterator[Any]:
        """The other end's letters, until it closes. Raises `EOFError` if it is lost."""
        incoming = io.BufferedReader(_Incoming(self._wire))
        while incoming.peek(1):
            yield pickle.load(incoming)

    def _send_all(self) -> None:
        outgoing = _Outgoing(self._wire)
        with suppress(EOFError):  # The reader learns of it too.
            try:
                while (letter := self._outbox.get()) is not None:
                    if isinstance(letter, threading.Event):
                        letter.set()
                    else:
                        pickle.dump(letter, outgoing, 5)
                    del letter
                    if self._outbox.empty():
                        outgoing.flush()
                outgoing.flush()
            finally:
                self._wire.send(b"")


class _Outgoing:
    def __init__(self, wire: Transport) -> None:
        self._wire = wire
        self._parts: list[memoryview] = []
        self._room = PACKET

    def write(self, data: Any) -> None:
        rest = pickle.PickleBuffer(data).raw()
        while rest:
            part, rest = rest[: self._room], rest[self._room :]
            self._parts.append(part)
            self._room -= len(part)
            if not self._room:
                self.flush()

    def flush(self) -> None:
        if self._parts:
            packet, self._parts, self._room = b"".join(self._parts), [], PACKET
            self._wire.send(packet)


class _Incoming(io.RawIOBase):
    def __init__(self, wire: Transport) -> None:
        self._wire = wire
        self._unread = memoryview(b"")
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and not self._has_ended:
            self._unread = memoryview(self._wire.receive())
            self._has_ended = not self._unread
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count
