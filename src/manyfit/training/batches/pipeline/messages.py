"""What a trial and a pipeline say to each other.

A connection begins with a secret from each side, and the trial's `Hello`. After that, each byte
from the trial asks for one message: a batch, None at the end of the pass, or a `Failure`. To hang
up is to leave, so a trial that is killed needs nobody's help to do so.
"""

from __future__ import annotations

import socket
from dataclasses import dataclass

SECRET_BYTES = 32
#: The calls of a data set's `on_epoch_begin` and `on_epoch_end`, as letters of `PassRequest.hooks`.
BEGIN, END = "b", "e"
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class PassRequest:
    """The pass that a trial needs. Two that are equal can be served by one."""

    #: For a data set of single rows.
    batch_size: int | None = None
    #: The batches in an epoch, where that is not all of them.
    steps: int | None = None
    #: With `lap`, it decides the order. None does not shuffle.
    seed: int | None = None
    lap: int = 0
    #: The hooks that Keras would have called by now, had the trial a data set of its own.
    hooks: str = ""

    def may_lead_to(self, other: PassRequest) -> bool:
        """Whether a trial that asks for this may ask for `other` later."""
        return (
            (self.batch_size, self.steps, self.seed) == (other.batch_size, other.steps, other.seed)
            and self.lap <= other.lap
            and other.hooks.startswith(self.hooks)
        )


@dataclass(frozen=True)
class Hello:
    reader: str
    #: None for the connection that stays open, and silent, for as long as the trial trains.
    request: PassRequest | None = None
    #: A look at the first batches, after which the trial may still train on that pass.
    is_peek: bool = False


def prepare(link: socket.socket) -> None:
    link.settimeout(None)  # Whatever `socket.setdefaulttimeout` says.
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def write(link: socket.socket, data: bytes) -> None:
    # A script may have made SIGPIPE fatal, and the other side's death must not kill it.
    link.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))


def read(link: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        count = link.recv_into(missing[: 1 << 30])
        if count == 0:
            raise ConnectionResetError("The other side has hung up.")
        missing = missing[count:]
    return data


def send(link: socket.socket, message: bytes) -> None:
    length = len(message).to_bytes(_LENGTH_BYTES, "little")
    for piece in (length + message,) if len(message) < 1 << 16 else (length, message):
        write(link, piece)


def receive(link: socket.socket) -> bytearray:
    return read(link, int.from_bytes(read(link, _LENGTH_BYTES), "little"))
