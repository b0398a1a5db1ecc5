"""A trial's end of a pipeline."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.cluster import tunnel
from manyfit.cluster.loopback import Endpoint, SocketConnection
from manyfit.training.batches.chunks import Chunk, aligned_empty
from manyfit.training.batches.pipeline import encoding
from manyfit.training.batches.pipeline.messages import BYTES, NEXT, Hello, PassRequest, Place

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

    def excuse(self, trials: int) -> None:
        """Tell the pipeline that so many of its trials will not come, and need no pass kept."""
        with tunnel.connect(self.endpoint, self.host_id) as connection:
            connection.send(Hello("", absent=trials))
            connection.recv_bytes()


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
        """Yield the batches of one pass. Their arrays are the caller's own."""
        with self._pass(request, is_peek) as connection:
            for chunk in self._chunks_on(connection, is_peek):
                for index in range(chunk.count):
                    if connection not in self._connections:
                        return
                    yield encoding.own_batch(chunk, index)

    def chunks(self, request: PassRequest) -> Generator[Chunk, None, None]:
        """Yield the batches of one pass, many at a time. Their arrays must not be written to."""
        with self._pass(request, is_peek=False) as connection:
            yield from self._chunks_on(connection, is_peek=False)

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

    @contextlib.contextmanager
    def _pass(self, request: PassRequest, is_peek: bool) -> Iterator[SocketConnection]:
        if not self._connections:
            self._connect(Hello(self._name))
        connection = self._connect(Hello(self._name, request, is_peek))
        try:
            yield connection
        finally:
            # Without the lock, since the garbage collector may be the caller.
            self._connections.pop(connection, None)
            connection.close()

    def _chunks_on(self, connection: SocketConnection, is_peek: bool) -> Iterator[Chunk]:
        try:
            connection.send_bytes(NEXT)
            while isinstance(answer := connection.recv(), Place):
                chunk = encoding.decode(self._bytes_at(answer, connection))
                if is_peek:
                    yield chunk
                connection.send_bytes(NEXT)
                if not is_peek:  # The next one is on its way meanwhile.
                    yield chunk
        except OSError as error:
            if connection not in self._connections:  # The pass was abandoned.
                return
            raise RuntimeError(_UNREACHABLE) from error
        if answer is not None:
            raise answer.exception()

    def _bytes_at(self, place: Place, connection: SocketConnection) -> NDArray[np.uint8]:
        """Map a chunk and what follows it or, where that cannot be done, have it sent."""
        if tunnel.host_id() in (None, self._client.host_id):
            with contextlib.suppress(OSError):
                return place.locator.open().peek()[place.offset :]
        connection.send_bytes(BYTES)
        sent = np.frombuffer(connection.recv_bytes(), np.uint8)
        data: NDArray[np.uint8] = aligned_empty(sent.shape, np.uint8)
        data[:] = sent
        return data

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
