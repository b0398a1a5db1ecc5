"""Carries a worker's connections to the caller's loopback ports over its host's line.

The agent listens on its own loopback interface, for those who know a secret from their environment.
"""

from __future__ import annotations

import hmac
import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from manyfit.cluster.messages import Dial, Traffic

_VARIABLE = "MANYFIT_TUNNEL"
_LOOPBACK = "127.0.0.1"
_SECRET_BYTES = 32
_SECONDS_FOR_THE_SECRET = 60.0
# A script may have made SIGPIPE fatal.
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


def here() -> str | None:
    """Equal in the processes that have one loopback interface."""
    return os.environ.get(_VARIABLE)


def connect(link: socket.socket, address: tuple[str, int], home: str | None) -> None:
    """Connect to a loopback address, of the process whose `here()` is `home`."""
    if (tunnel := here()) is None or tunnel == home:
        link.connect(address)
        return
    port, secret = tunnel.split(":")
    link.connect((_LOOPBACK, int(port)))
    link.sendall(bytes.fromhex(secret) + address[1].to_bytes(2, "big"), _QUIETLY)


class Connections:
    """Either end. What they carry must ask before it is sent more, since nothing holds it back."""

    def __init__(self, post: Callable[[object], None]) -> None:
        self._post = post
        self._inboxes: dict[int, queue.SimpleQueue[bytes]] = {}

    def dial(self, letter: Dial) -> None:
        try:
            link = socket.create_connection((_LOOPBACK, letter.port))
        except OSError:
            self._post(Traffic(letter.connection, b""))
        else:
            self._carry(letter.connection, link)

    def deliver(self, letter: Traffic) -> None:
        if inbox := self._inboxes.get(letter.connection):
            inbox.put(letter.data)

    def close(self) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(b"")

    def _carry(self, number: int, link: socket.socket, first: Dial | None = None) -> None:
        inbox = self._inboxes[number] = queue.SimpleQueue()
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if first is not None:
            self._post(first)

        def read() -> None:
            with suppress(OSError):
                while data := link.recv(2**20):
                    self._post(Traffic(number, data))
            self._post(Traffic(number, b""))
            inbox.put(b"")

        def write() -> None:
            with link:
                reader = _start(read)
                with suppress(OSError):
                    while data := inbox.get():
                        link.sendall(data, _QUIETLY)
                with suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
                reader.join()
            del self._inboxes[number]

        _start(write)


class Entrance(Connections):
    """The agent's end."""

    def __init__(self, post: Callable[[object], None]) -> None:
        super().__init__(post)
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(1)
        self._secret = os.urandom(_SECRET_BYTES)
        self._numbers = itertools.count()
        self._closing = threading.Event()
        #: For the workers' environment.
        self.variables = {_VARIABLE: f"{self._listener.getsockname()[1]}:{self._secret.hex()}"}
        _start(self._accept)

    def close(self) -> None:
        self._closing.set()
        super().close()

    def _accept(self) -> None:
        with self._listener:
            while not self._closing.is_set():
                try:
                    _start(self._admit, self._listener.accept()[0])
                except OSError:  # Nobody came, or there is no descriptor to spare just now.
                    self._closing.wait(0.001)

    def _admit(self, link: socket.socket) -> None:
        opening = b""
        link.settimeout(_SECONDS_FOR_THE_SECRET)
        with suppress(OSError):
            while (missing := _SECRET_BYTES + 2 - len(opening)) and (more := link.recv(missing)):
                opening += more
        if hmac.compare_digest(opening[:-2], self._secret):
            number = next(self._numbers)
            self._carry(number, link, Dial(number, int.from_bytes(opening[-2:], "big")))
        else:
            link.close()


def _start(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="manyfit-tunnel", daemon=True)
    thread.start()
    return thread
