"""All that a caller and a worker say to each other.

    caller                              worker
    Start         ------------------>   runs the initializer
                  <------------------   Took and Notice, if that reads a manager's queue
                  <------------------   Done
    Apply, Map or Converse  -------->
                  <------------------   Listening, in a session only
    Say           <----------------->   Say, likewise
                  <------------------   Done, or Exiting and the end of the stream
    Stop          ------------------>

The user's objects are in `payloads`, serialized, so one that fails to open fails only its own task.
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
    """What a worker is told when it starts."""

    number: int
    """Counts the workers of one pool, replacements too, from 1."""
    devices: tuple[str, ...]
    inheritance: Inheritance
    taken_before: Sequence[bytes] = ()
    """What the initializer took from queues in the worker that this one replaces."""
    cpu_builds: frozenset[str] = frozenset()
    """The frameworks that may compute on the CPU, as in the worker's `Placement`."""


class Notice(NamedTuple):
    """A warning for the caller, who gives one for each topic and pool."""

    topic: str
    text: str


class Outcome(NamedTuple):
    """How a task or the initializer ended, and the state that it left the worker in."""

    failure: Failure | None = None
    warnings: Sequence[Notice] = ()
    has_grown: bool = False
    """The worker has grown so much that it should be replaced."""
    has_lost_cuda: bool = False
    """A sticky error has left CUDA unusable, so the worker has to be replaced."""
    begun: int = 0
    """How many calls of a chunk have begun. Without CUDA a worker begins no more."""
    fell_back: Sequence[str] = ()
    """The frameworks that have computed on the CPU in a worker with GPUs."""


class Undelivered(EOFError):
    """The other end is gone, and certainly has not read all that was sent to it."""


class Messenger(Protocol):
    """Either end of a connection. One thread may send while another receives."""

    def send(self, message: Message) -> None:
        """Send a message, or raise `Undelivered` if the other end is gone."""

    def receive(self) -> Message:
        """Wait for a message, or raise `EOFError` if the other end goes, even half-way."""
