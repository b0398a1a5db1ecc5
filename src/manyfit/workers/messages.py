"""All that a caller and a worker say to each other.

    caller                              worker
    Start         ------------------>   runs the initializer
                  <------------------   Took and Notice, if that reads a manager's queue
                  <------------------   Done
    Apply, Map or Converse  -------->
                  <------------------   Listening, in a conversation only
    Say           <----------------->   Say, likewise
                  <------------------   Done, or Exiting and the end of the stream
    Stop          ------------------>

The user's objects are in `payloads`, closed, so one that cannot be opened spoils only its own task.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from manyfit.serialization import Failure, Payload
    from manyfit.serialization.inheritance import Inheritance

Kind = Literal[
    "start", "took", "notice", "apply", "map", "map_apart", "map_together", "converse", "say",
    "stop", "listening", "done", "exiting",
]  # fmt: skip


class Message(NamedTuple):
    kind: Kind
    payloads: Sequence[Payload] = ()
    detail: Any = None
    """A `Setup` to start, an `Outcome` when done, and for a task its `Inheritance` if it is new."""


class Setup(NamedTuple):
    number: int
    """Counts the workers of one pool, replacements too, from 1."""
    devices: tuple[str, ...]
    inheritance: Inheritance
    legacy: Sequence[bytes] = ()
    """What the initializer took from queues in the worker that this one replaces."""
    cpu_builds: frozenset[str] = frozenset()
    """As in its `Placement`."""


class Notice(NamedTuple):
    """A warning for the caller, who gives one for each topic and pool."""

    topic: str
    text: str


class Outcome(NamedTuple):
    failure: Failure | None = None
    warnings: Sequence[Notice] = ()
    bloated: bool = False
    """The worker has grown so much that it should be replaced."""
    has_lost_cuda: bool = False
    """A sticky error has left CUDA unusable, so the worker has to be replaced."""
    begun: int = 0
    """Of a chunk, the calls that have begun. Without CUDA a worker begins no more."""
    fell_back: Sequence[str] = ()
    """The frameworks that have computed on the CPU in a worker with GPUs."""


class Undelivered(EOFError):
    """The other end is gone, and certainly has not read all that was sent to it."""


class Messenger(Protocol):
    """Either end. One thread may send while another receives."""

    def send(self, message: Message) -> None:
        """Raises `Undelivered` if the other end is gone."""

    def receive(self) -> Message:
        """Raises `EOFError` if the other end is gone, also half-way through a message."""
