"""Carries a worker's connections to the caller's loopback ports over its host's channel.

    worker --loopback--> AgentTunnel ==channel==> CallerTunnel --loopback--> server

The worker finds the agent's port and secret in its environment. Once it has named the caller's
port, the tunnel only copies bytes, so the server there still checks a secret of its own.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from manyfit.cluster.loopback import Endpoint, LoopbackServer, SocketConnection
from manyfit.cluster.messages import OpenTunnel, TunnelData

_VARIABLE = "MANYFIT_TUNNEL"
_THREAD_NAME = "manyfit-tunnel"
#: Small against a packet of the channel, so that a large batch holds up no other message for long.
_READ_BYTES = 2**20


def host_id() -> str | None:
    """Return a value that is equal in all processes that share this loopback interface."""
    return os.environ.get(_VARIABLE)


def connect(server: Endpoint, server_host: str | None) -> SocketConnection:
    """Return an authenticated connection to a server whose `host_id()` is `server_host`."""
    if (tunnel := host_id()) is None or tunnel == server_host:
        connection = SocketConnection.to(server.port)
    else:
        port, secret = tunnel.split(":")
        connection = SocketConnection.to(int(port))
        connection.authenticate(bytes.fromhex(secret))
        connection.send(server.port)
    connection.authenticate(server.secret)
    return connection


class _TunnelEnd:
    """Copies bytes between local connections and the channel.

    Nothing slows a fast sender, so the protocol inside must ask for each message.
    """

    def __init__(self, post: Callable[[object], None]) -> None:
        self._post = post
        self._inboxes: dict[int, queue.SimpleQueue[bytes]] = {}

    def deliver(self, message: TunnelData) -> None:
        if inbox := self._inboxes.get(message.connection):
            inbox.put(message.data)

    def close(self) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(b"")

    def _copy_both_ways(self, number: int, connection: SocketConnection) -> None:
        with connection:
            reader = _start_thread(self._copy_to_channel, number, connection)
            with suppress(OSError):
                while data := self._inboxes[number].get():
                    connection.write(data)
            connection.shutdown()
            reader.join()
        del self._inboxes[number]

    def _copy_to_channel(self, number: int, connection: SocketConnection) -> None:
        with suppress(OSError):
            while data := connection.socket.recv(_READ_BYTES):
                self._post(TunnelData(number, data))
        self._post(TunnelData(number, b""))
        self._inboxes[number].put(b"")


class CallerTunnel(_TunnelEnd):
    def open(self, message: OpenTunnel) -> None:
        try:
            connection = SocketConnection.to(message.port)
        except OSError:
            self._post(TunnelData(message.connection, b""))
        else:
            self._inboxes[message.connection] = queue.SimpleQueue()
            _start_thread(self._copy_both_ways, message.connection, connection)


class AgentTunnel(_TunnelEnd):
    def __init__(self, post: Callable[[object], None]) -> None:
        super().__init__(post)
        self._numbers = itertools.count()
        self._server = LoopbackServer(self._serve, _THREAD_NAME)
        endpoint = self._server.endpoint
        #: The variables that the host's workers need in their environment.
        self.variables = {_VARIABLE: f"{endpoint.port}:{endpoint.secret.hex()}"}

    def close(self) -> None:
        self._server.close()
        super().close()

    def _serve(self, connection: SocketConnection) -> None:
        number, port = next(self._numbers), connection.recv()
        self._inboxes[number] = queue.SimpleQueue()
        self._post(OpenTunnel(number, port))
        self._copy_both_ways(number, connection)


def _start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=_THREAD_NAME, daemon=True)
    thread.start()
    return thread
