"""A trial's end of a pipeline."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from manyfit.cluster import tunnel
from manyfit.cluster.loopback import Endpoint, SocketConnection
from manyfit.training.batches.chunks import Chunk, chunked
from manyfit.training.batches.pipeline import encoding
from manyfit.training.batches.pipeline.messages import Hello, PassRequest

_UNREACHABLE = (
    "This trial cannot reach the process that runs its data set, which may have run out of "
    "memory. Pass a function that returns the data set, and each trial runs its own."
)


@dataclass(frozen=True)
class DatasetClient:
    """Travels to the workers in place of a data set. `Source` describes the last four fields."""

    endpoint: Endpoint
    #: The `tunnel.host_id()` of the pipeline's process.
    host_id: str | None = field(repr=False)
    length: int | None
    has_single_rows: bool
    is_torch: bool
    signature: bytes | None = field(repr=False)

    def batches_in_a_pass(self, batch_size: int) -> int | None:
        if self.length is not None and self.has_single_rows:
            return math.ceil(self.length / batch_size)
        return self.length


class BatchReader:
    """Reads passes for one trial. While it is connected, the pipeline keeps batches for it."""

    def __init__(self, client: DatasetClient) -> None:
        self._client, self._name = client, os.urandom(8).hex()
        #: TensorFlow reads on threads of its own, and may begin a pass that Keras never wants.
        self._connections: dict[SocketConnection, Hello] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._connections)
        self._connect(Hello(self._name))

    def read(self, request: PassRequest, *, is_peek: bool = False) -> Generator[Any, None, None]:
        """Yield the batches of one pass."""
        if not self._connections:
            self._connect(Hello(self._name))
        connection = self._connect(Hello(self._name, request, is_peek))
        try:
            # Ask for two batches at first, so that one is always on its way.
            count = 1 if is_peek else 2
            while (message := self._ask(connection, count)) != encoding.END_OF_PASS:
                yield encoding.decode(message)
                count = 1
        finally:
            # Without the lock, since the garbage collector may be the caller.
            self._connections.pop(connection, None)
            connection.close()

    def chunks(self, request: PassRequest) -> Generator[Chunk, None, None]:
        """Yield the batches of one pass, many at a time. Their arrays must not be written to."""
        with contextlib.closing(self.read(request)) as batches:
            yield from chunked(batches, 64)

    def end_passes(self) -> None:
        """Abandon the passes that are being read, so that no more batches are kept for them."""
        with self._lock:
            for connection, hello in self._connections.copy().items():
                if hello.request is not None:
                    self._connections.pop(connection, None)
                    connection.close()

    def disconnect(self) -> None:
        """Disconnect from the pipeline until the next `read`."""
        with self._lock:
            _close_all(self._connections)

    def _ask(self, connection: SocketConnection, count: int) -> bytes:
        """Ask for `count` more messages, and return the next one that arrives."""
        try:
            for _ in range(count):
                connection.send_bytes(b"")
            return connection.recv_bytes()
        except OSError as error:
            if connection not in self._connections:  # The pass was abandoned.
                return encoding.END_OF_PASS
            raise RuntimeError(_UNREACHABLE) from error

    def _connect(self, hello: Hello) -> SocketConnection:
        with self._lock:
            try:
                connection = tunnel.connect(self._client.endpoint, self._client.host_id)
                connection.send(hello)
                connection.recv_bytes()
            except OSError as error:
                raise RuntimeError(_UNREACHABLE) from error
            self._connections[connection] = hello
        return connection


def _close_all(connections: dict[SocketConnection, Hello]) -> None:
    for connection in connections.copy():
        connections.pop(connection, None)
        connection.close()
