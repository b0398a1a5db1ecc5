"""A trial's end of a pipeline."""

from __future__ import annotations

import contextlib
import hmac
import math
import os
import pickle
import socket
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from manyfit.cluster import tunnel
from manyfit.training.batches.pipeline import encoding, messages


@dataclass(frozen=True)
class DatasetClient:
    """What travels to the workers in place of a data set. See `Source` for what it tells."""

    address: tuple[str, int]
    password: bytes = field(repr=False)
    #: The pipeline's answer, without which nothing from that address is unpickled.
    countersign: bytes = field(repr=False)
    length: int | None
    has_single_rows: bool
    is_torch: bool
    signature: bytes | None = field(repr=False)
    #: On whose loopback interface that address is.
    home: str | None = field(default_factory=tunnel.here, repr=False)

    def batches_in_a_pass(self, batch_size: int) -> int | None:
        if self.length is not None and self.has_single_rows:
            return math.ceil(self.length / batch_size)
        return self.length


class Reader:
    """One trial. From its making until `leave`, the pipeline keeps for it what others read."""

    def __init__(self, tap: DatasetClient) -> None:
        self._tap, self._name = tap, os.urandom(8).hex()
        #: TensorFlow reads on threads of its own, and may begin a pass that Keras never wants.
        self._links: dict[socket.socket, messages.Hello] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _hang_up_all, self._links)
        self._connect(messages.Hello(self._name))

    def read(
        self, request: messages.PassRequest, *, is_peek: bool = False
    ) -> Generator[Any, None, None]:
        """One pass."""
        if not self._links:
            self._connect(messages.Hello(self._name))
        link = self._connect(messages.Hello(self._name, request, is_peek))
        try:
            # Two are asked for at first, so that one is always on its way.
            asking = b"." if is_peek else b".."
            while (message := self._ask(link, asking)) and message != encoding.END:
                yield encoding.decode(message)
                asking = b"."
        finally:
            self._links.pop(
                link, None
            )  # Without the lock: the garbage collector may be the caller.
            _hang_up(link)

    def end_passes(self) -> None:
        """Give up those that are being read, for which batches are kept until then."""
        with self._lock:
            for link, hello in self._links.copy().items():
                if hello.request is not None:
                    self._links.pop(link, None)
                    _hang_up(link)

    def leave(self) -> None:
        """Until the next `read`."""
        with self._lock:
            _hang_up_all(self._links)

    def _ask(self, link: socket.socket, asking: bytes) -> bytearray | None:
        try:
            messages.write(link, asking)
            return messages.receive(link)
        except OSError as error:
            if link not in self._links:  # It was given up.
                return None
            raise _lost() from error

    def _connect(self, hello: messages.Hello) -> socket.socket:
        link = socket.socket()
        with self._lock:
            self._links[link] = hello
            try:
                messages.prepare(link)
                tunnel.connect(link, self._tap.address, self._tap.home)
                messages.write(link, self._tap.password)
                messages.send(link, pickle.dumps(hello))
                answer = messages.read(link, messages.SECRET_BYTES)
                if not hmac.compare_digest(answer, self._tap.countersign):
                    raise ConnectionRefusedError("Something else has taken its address.")
            except OSError as error:
                _hang_up(link)
                del self._links[link]
                raise _lost() from error
        return link


def _lost() -> RuntimeError:
    return RuntimeError(
        "This trial cannot reach the process that runs its data set, which may have run out of "
        "memory. Pass a function that returns the data set, and each trial runs its own."
    )


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)  # Also for a thread that is reading, and forked children.
    link.close()


def _hang_up_all(links: dict[socket.socket, messages.Hello]) -> None:
    for link in links.copy():
        links.pop(link, None)
        _hang_up(link)
