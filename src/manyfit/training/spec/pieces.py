"""Sends the large spools of a message ahead of it, piece by piece.

No process then holds more than a few pieces of what a worker sends, and a message whose sender dies
half-way is never seen.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from manyfit.runs.spool import PIECE_BYTES, Spool
from manyfit.training.spec.messages import Connection

_numbers = itertools.count()


@dataclass(frozen=True)
class _Piece:
    spool: int
    data: bytearray


@dataclass(frozen=True)
class _SentAhead:
    spool: int


def send_in_pieces(message: object, send: Callable[[object], None]) -> None:
    def send_ahead(spool: Spool) -> object:
        if len(spool) <= PIECE_BYTES:
            return spool
        number = next(_numbers)
        for data in spool:
            send(_Piece(number, data))
        return _SentAhead(number)

    send(_replacing(Spool, send_ahead, message))


class Assembler:
    """Puts together again what one sender has sent in pieces."""

    def __init__(self) -> None:
        self._spools: dict[int, Spool] = {}

    def take(self, received: object) -> Iterator[Any]:
        """Yield the message that this completes, if there is one."""
        if isinstance(received, _Piece):
            self._spools.setdefault(received.spool, Spool()).append(received.data)
        elif self._spools:
            yield _replacing(_SentAhead, lambda sent: self._spools.pop(sent.spool), received)
        else:
            yield received

    def clear(self) -> None:
        self._spools.clear()


class PiecewiseConnection:
    """A worker's `Connection`, whose other end sends in pieces and has an `Assembler`."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._assembler = connection, Assembler()

    def send(self, obj: object) -> None:
        send_in_pieces(obj, self._connection.send)

    def receive(self) -> Any:
        while True:
            for message in self._assembler.take(self._connection.receive()):
                return message

    def poll(self) -> bool:
        return self._connection.poll()


def _replacing(kind: type, change: Callable[[Any], object], value: Any) -> Any:
    """Return a dataclass with each `kind` changed that it has as a field, or a field's field."""
    if type(value) is kind:
        return change(value)
    if not hasattr(type(value), "__dataclass_fields__"):
        return value
    changes = {
        name: new
        for name, old in vars(value).items()
        if (new := _replacing(kind, change, old)) is not old
    }
    return dataclasses.replace(value, **changes) if changes else value
