"""Carries objects of any size, in order, over a transport that takes packets of bytes."""

from __future__ import annotations

import io
import pickle
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

#: Far below MPI's 2 GiB, and small enough for any Ray's object store.
PACKET_BYTES = 4 * 2**20


class Transport(Protocol):
    """One end of a route for packets. One thread sends, another receives; a loss is `EOFError`."""

    def send(self, packet: bytes) -> None:
        """Send a packet, waiting while the other end is far behind. An empty one is the last."""

    def receive(self) -> bytes | bytearray: ...


class HostChannel:
    """One end of a channel. Messages posted while a packet is on its way share the next one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="manyfit-channel", daemon=True)
        self._sender.start()

    def post(self, message: object) -> None:
        """Queue a message, or drop it after the end. This never blocks, so finalizers may call."""
        if self._sender.is_alive():
            self._outbox.put(message)

    def wait_until_sent(self) -> None:
        """Wait until what was posted is on its way, so that a fast sender piles up nothing."""
        reached = threading.Event()
        self.post(reached)
        while self._sender.is_alive() and not reached.wait(0.2):
            pass

    def close(self, timeout: float | None = None) -> None:
        """Send what was posted, and then tell the other end that the channel is closed."""
        self.post(None)
        self._sender.join(timeout)

    def __iter__(self) -> Iterator[Any]:
        """Yield the other end's messages until it closes. Raise `EOFError` if it is lost."""
        incoming = io.BufferedReader(_PacketReader(self._transport))
        while incoming.peek(1):
            yield pickle.load(incoming)

    def _send_all(self) -> None:
        outgoing = _PacketWriter(self._transport)
        with suppress(EOFError):  # The receiving thread learns of the loss too.
            try:
                while (message := self._outbox.get()) is not None:
                    if isinstance(message, threading.Event):
                        message.set()
                    else:
                        pickle.dump(message, outgoing, 5)
                    del message
                    if self._outbox.empty():
                        outgoing.flush()
                outgoing.flush()
            finally:
                self._transport.send(b"")


class _PacketWriter:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._parts: list[memoryview] = []
        self._room = PACKET_BYTES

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
            packet, self._parts, self._room = b"".join(self._parts), [], PACKET_BYTES
            self._transport.send(packet)


class _PacketReader(io.RawIOBase):
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._unread = memoryview(b"")
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and not self._has_ended:
            self._unread = memoryview(self._transport.receive())
            self._has_ended = not self._unread
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count
