"""All that a caller and a worker say to each other.

caller                              worker
Start         ------------------>   runs the initializer
              <------------------   Took, TookTooMany and Notice, if that reads a queue
              <------------------   Done
Inherit       ------------------>   before a task, if the caller's settings have changed
Apply, Map or OpenSession  ----->
              <------------------   Listening, in a session only
Say           <----------------->   Say, likewise
              <------------------   Done, or Exiting and the end of the stream
Stop          ------------------>
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from manyfit.serialization import Failure, Payload
    from manyfit.serialization.inheritance import Inheritance

#: The number of a message's class, and its fields but for the payloads. Pickling the class by its
#: name would cost more than all the rest of a small message.
Header = tuple[int, list[Any]]


@dataclass
class Message:
    #: The user's objects, serialized, so that one which fails to open fails only its own task.
    payloads: Sequence[Payload] = field(default=(), kw_only=True)

    def header(self) -> Header:
        _payloads, *fields = vars(self).values()
        return _NUMBERS[type(self)], fields

    @staticmethod
    def from_header(header: Header, payloads: Sequence[Payload]) -> Message:
        number, fields = header
        return _CLASSES[number](*fields, payloads=payloads)


@dataclass
class Start(Message):
    """Sets a new worker up. Its payload, if it has one, is the initializer with its arguments."""

    #: Counts the workers of one pool, replacements too, from 1.
    number: int
    devices: tuple[str, ...]
    inheritance: Inheritance
    #: What the initializer took from queues in the worker that this one replaces.
    taken_before: Sequence[bytes]
    #: The frameworks that may compute on the CPU, as in the worker's `Placement`.
    cpu_builds: frozenset[str]


@dataclass
class Took(Message):
    """Reports an item that the initializer has taken from a manager's queue."""

    index: int
    item: bytes


class TookTooMany(Message):
    """Reports that the initializer takes more items than a replacement should be given."""


@dataclass
class Notice(Message):
    """A warning for the caller, who gives one for each topic and pool."""

    topic: str
    text: str


@dataclass
class Inherit(Message):
    inheritance: Inheritance


class Apply(Message):
    """Asks for one call. Its payload is the function with its arguments and keywords."""


class MapMode(enum.Enum):
    #: Each call has a payload, and gets its own copy of the function.
    SEPARATE = enum.auto()
    #: The calls have one payload, and each gets its own copy of that and of the function.
    COPIED = enum.auto()
    #: The calls have one payload, and share one copy of that and of the function.
    SHARED = enum.auto()


@dataclass
class Map(Message):
    """Asks for a chunk's calls. Its payloads are the function, and then lists of arguments."""

    mode: MapMode
    count: int
    #: How many of the calls have begun in earlier workers.
    skipped: int = 0


class OpenSession(Message):
    """Asks for a session. Its payload is the function that is given the `Port`."""


class Listening(Message):
    """Tells that the worker has begun a session."""


class Say(Message):
    """Carries one object of a session, in either direction."""


@dataclass
class Done(Message):
    """Tells how a task or the initializer ended. Each payload is a list of results."""

    failure: Failure | None
    warnings: Sequence[Notice]
    #: The worker has grown so much that it should be replaced.
    has_grown: bool = False
    #: A sticky error has left CUDA unusable, so the worker has to be replaced.
    has_lost_cuda: bool = False
    #: How many calls of a chunk have begun. Without CUDA a worker begins no more.
    begun: int = 0
    #: The frameworks that have computed on the CPU in a worker with GPUs.
    fell_back: Sequence[str] = ()


@dataclass
class Exiting(Message):
    #: The `repr` of what a task has passed to `sys.exit`.
    code: str


class Stop(Message):
    """Tells the worker to exit."""


Request = Apply | Map | OpenSession
_CLASSES = Message.__subclasses__()
_NUMBERS = {cls: number for number, cls in enumerate(_CLASSES)}


class Undelivered(EOFError):
    """The other end is gone, and certainly has not read all that was sent to it."""


class Messenger(Protocol):
    """Either end of a connection. One thread may send while another receives."""

    def send(self, message: Message) -> None:
        """Send a message, or raise `Undelivered` if the other end is gone."""

    def receive(self) -> Message:
        """Wait for a message, or raise `EOFError` if the other end goes, even half-way."""
