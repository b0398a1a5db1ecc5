"""Serves a data set's batches to the trials, over the loopback interface."""

from __future__ import annotations

import functools
import time

from manyfit.cluster import tunnel
from manyfit.cluster.loopback import LoopbackServer, SocketConnection
from manyfit.data import Locator
from manyfit.training.batches.pipeline.client import DatasetClient
from manyfit.training.batches.pipeline.messages import BYTES, Hello, Place
from manyfit.training.batches.pipeline.passes import Passes
from manyfit.training.batches.pipeline.sources import Source
from manyfit.training.batches.pipeline.store import Limits, StoredChunk

#: Seconds. A data set that is stuck in the middle of a batch cannot be interrupted, and is left.
_CLOSE_TIMEOUT = 3.0


class Pipeline:
    """Runs one data set for all trials. A trial that stops reading holds up only its own thread."""

    def __init__(self, source: Source, limits: Limits | None = None, trials: int = 0) -> None:
        self.passes = Passes(source, limits or Limits(), trials)
        # No method of this object, whose cycle would keep the data set in memory after the run.
        self._server = LoopbackServer(functools.partial(_serve, self.passes), "manyfit-pipeline")
        self.client = DatasetClient(
            self._server.endpoint,
            tunnel.host_id(),
            source.length,
            source.has_single_rows,
            source.is_torch,
            source.signature,
        )

    def close(self) -> None:
        threads = [*self.passes.close(), *self._server.close()]
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _serve(passes: Passes, connection: SocketConnection) -> None:
    """Answer one connection, until it is closed and so raises `OSError`."""
    hello: Hello = connection.recv()
    if hello.request is None:
        with passes.training(hello):
            connection.send_bytes(b"")
            connection.recv_bytes()
        return
    with passes.reading(hello) as cursor:
        connection.send_bytes(b"")
        taken = None
        while True:
            if connection.recv_bytes() == BYTES:
                assert isinstance(taken, StoredChunk)
                connection.send_bytes(taken.bytes())
            elif isinstance(taken := passes.take(cursor), StoredChunk):
                connection.send(Place(Locator.of(taken.segment), taken.offset))
            else:
                connection.send(taken)
