"""Connections over the loopback interface, between processes that share a secret.

`multiprocessing.connection` frames the messages and checks the secret. Its `Listener` is not used,
since that checks inside `accept`, where one silent client would hold up all others.
"""

from __future__ import annotations

import io
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

_HOST = "127.0.0.1"
_SECRET_BYTES = 32
#: Seconds for which a silent client may occupy a thread. A real one may be on a busy machine.
_HANDSHAKE_TIMEOUT = 60.0
#: Seconds after which a server notices that it is closed, if its wake-up call did not get through.
_ACCEPT_TIMEOUT = 0.5
#: Windows takes the size of a read as a 32-bit number.
_MAX_READ = 2**30
# A script may have made SIGPIPE fatal, and the other side's death must not kill it.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
# Each side proves itself with a key of its own, so that no proof can be replayed as the other's.
_CLIENT, _SERVER = b"client", b"server"


@dataclass(frozen=True)
class Endpoint:
    """All that a client needs to use a `LoopbackServer`."""

    port: int
    secret: bytes = field(repr=False)


class SocketConnection(Connection):
    """A `Connection` that moves its bytes through a socket object, not a bare descriptor.

    The stock class can raise SIGPIPE, has no timeout, and allocates the whole rest of a message
    for each read, which slows large messages.
    """

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        super().__init__(stream.fileno())
        stream.settimeout(None)  # Whatever `socket.setdefaulttimeout` says.
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to(cls, port: int) -> SocketConnection:
        """Connect to a loopback port. Call `authenticate` before trusting what it sends."""
        return cls(socket.create_connection((_HOST, port), timeout=None))

    def authenticate(self, secret: bytes, *, as_server: bool = False) -> None:
        """Have both sides prove that they know the secret, or close and raise `OSError`."""
        first, second = answer_challenge, deliver_challenge
        if as_server:
            first, second = second, first
        try:
            first(self, secret + _CLIENT)
            second(self, secret + _SERVER)
        except Exception as error:  # What nonsense raises depends on the version of Python.
            self.close()
            raise ConnectionRefusedError("The other side has not proven the secret.") from error

    def write(self, data: bytes | memoryview) -> None:
        """Send bytes without framing them."""
        self.socket.sendall(data, _NO_SIGNAL)

    def shutdown(self) -> None:
        """End the connection for a thread that is reading it, and for forked children too."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shutdown()
        super().close()

    _send = write

    def _recv(self, size: int) -> io.BytesIO:
        message = io.BytesIO(bytes(size))
        with message.getbuffer() as buffer:
            filled = 0
            while filled < size:
                count = self.socket.recv_into(buffer[filled : filled + _MAX_READ])
                if count == 0:
                    raise ConnectionResetError("The other side has closed the connection.")
                filled += count
        return message

    def _close(self) -> None:
        self.socket.close()


class LoopbackServer:
    """Calls `handle` with each client that proves the secret, on a thread for that client."""

    def __init__(self, handle: Callable[[SocketConnection], None], name: str) -> None:
        self._handle, self._name = handle, name
        self._listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(_ACCEPT_TIMEOUT)
        self.endpoint = Endpoint(self._listener.getsockname()[1], os.urandom(_SECRET_BYTES))
        self._clients: dict[SocketConnection, threading.Thread] = {}
        self._closing = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name=name, daemon=True)
        self._acceptor.start()

    def close(self) -> list[threading.Thread]:
        """End all connections, and return the threads that may still be handling them."""
        self._closing.set()
        with suppress(OSError):  # Wake the thread that waits in `accept`.
            socket.create_connection((_HOST, self.endpoint.port), _ACCEPT_TIMEOUT).close()
        self._acceptor.join()
        self._listener.close()
        clients = self._clients.copy()
        for connection in clients:
            connection.shutdown()
        return list(clients.values())

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                connection = SocketConnection(self._listener.accept()[0])
            except OSError:  # Nobody came, or there is no descriptor to spare just now.
                self._closing.wait(0.001)
                continue
            self._clients[connection] = thread = threading.Thread(
                target=self._serve, args=(connection,), name=self._name, daemon=True
            )
            thread.start()

    def _serve(self, connection: SocketConnection) -> None:
        try:
            with connection, suppress(OSError):  # The client is refused, has left, or has died.
                connection.socket.settimeout(_HANDSHAKE_TIMEOUT)
                connection.authenticate(self.endpoint.secret, as_server=True)
                connection.socket.settimeout(None)
                self._handle(connection)
        finally:
            del self._clients[connection]
