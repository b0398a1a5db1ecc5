"""Hands out a pipeline's batches, on the loopback interface, to those who know its secret."""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import socket
import threading
import time

from manyfit.training.batches.pipeline import messages
from manyfit.training.batches.pipeline.client import DatasetClient
from manyfit.training.batches.pipeline.passes import Passes
from manyfit.training.batches.pipeline.sources import Source
from manyfit.training.batches.pipeline.store import Limits

#: A data set that is stuck in the middle of a batch cannot be interrupted, and is left to it.
_SECONDS_TO_END = 3.0
_SECONDS_FOR_THE_SECRET = 60.0


class Pipeline:
    """Each connection has a thread of its own, so one that is not read holds up no other."""

    def __init__(self, source: Source, limits: Limits | None = None, trials: int = 0) -> None:
        self.passes = Passes(source, limits or Limits(), trials)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(0.5)  # In case that the knock in `close` does not get through.
        self.tap = DatasetClient(
            self._listener.getsockname(),
            os.urandom(messages.SECRET_BYTES),
            os.urandom(messages.SECRET_BYTES),
            source.length,
            source.has_single_rows,
            source.is_torch,
            source.signature,
        )
        self._links: dict[socket.socket, threading.Thread] = {}
        self._closing = threading.Event()
        self._door = threading.Thread(target=self._accept, name="manyfit-pipeline", daemon=True)
        self._door.start()

    def close(self) -> None:
        self._closing.set()
        threads = self.passes.close()
        with contextlib.suppress(OSError):
            socket.create_connection(self.tap.address, timeout=1).close()
        self._door.join()
        self._listener.close()
        for link, thread in list(self._links.items()):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            threads.append(thread)
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                link, _ = self._listener.accept()
            except OSError:  # Nobody came, or there is no descriptor to spare just now.
                self._closing.wait(0.001)
                continue
            self._links[link] = thread = threading.Thread(
                target=self._serve, args=(link,), name="manyfit-pipeline-reader", daemon=True
            )
            thread.start()

    def _serve(self, link: socket.socket) -> None:
        try:
            with link, contextlib.suppress(OSError):  # The trial has left, or died.
                link.settimeout(_SECONDS_FOR_THE_SECRET)
                if hmac.compare_digest(
                    messages.read(link, messages.SECRET_BYTES), self.tap.password
                ):
                    messages.prepare(link)
                    self._talk(link, pickle.loads(messages.receive(link)))
        finally:
            del self._links[link]

    def _talk(self, link: socket.socket, hello: messages.Hello) -> None:
        if hello.request is None:
            with self.passes.training(hello.reader):
                messages.write(link, self.tap.countersign)
                link.recv(1)
            return
        with self.passes.seat(hello) as seat:
            messages.write(link, self.tap.countersign)
            while link.recv(1):
                messages.send(link, self.passes.take(seat))
