"""All that the caller and a host's agent say to each other.

    caller                              agent
    Question      ------------------>
                  <------------------   Answer
    Launch        ------------------>
    Block, for what the host lacks  ->
    Mail          <----------------->   Mail: the pool's messages, still closed
                  <------------------   Output, Files; Refusal, for a message that cannot be given
    Kill          ------------------>
                  <------------------   HungUp
    Finish        ------------------>
                  <------------------   Buried
    Drop          ------------------>

`worker` is a number that the caller has chosen.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from manyfit.serialization import Payload
from manyfit.workers.messages import Kind, Message

if TYPE_CHECKING:
    from manyfit.data import Segment
    from manyfit.devices import Placement
    from manyfit.serialization.inheritance import Inheritance
    from manyfit.workers.death import Death


class Question(NamedTuple):
    """A function of manyfit's own, to call there."""

    number: int
    ask: Callable[[], Any]


class Answer(NamedTuple):
    number: int
    value: Any
    error: Exception | None
    warnings: Sequence[str]


class Source(NamedTuple):
    modified: int
    text: bytes


class Heritage(NamedTuple):
    """An inheritance, with the user's modules."""

    inheritance: Inheritance
    #: By folder of the search path, in order: the files that the host has not been sent yet.
    sources: Mapping[str, Mapping[str, Source]]


class Launch(NamedTuple):
    worker: int
    placement: Placement
    heritage: Heritage


class Block(NamedTuple):
    segment: str
    size: int
    #: The bytes that are sent now, in all.
    needed: int
    offset: int
    data: bytes


class Drop(NamedTuple):
    segment: str


class Mail(NamedTuple):
    worker: int
    kind: Kind
    detail: Any
    #: The frames of each parcel, and the ids of its segments.
    payloads: Sequence[tuple[Sequence[Any], Sequence[str]]]

    @classmethod
    def of(cls, worker: int, message: Message) -> Mail:
        payloads = [
            ([pickle.PickleBuffer(frame) for frame in p.frames], [s.id for s in p.segments])
            for p in message.payloads
        ]
        return cls(worker, message.kind, message.detail, payloads)

    def message(self, segment_named: Callable[[str], Segment]) -> Message:
        payloads = [Payload(frames, map(segment_named, ids)) for frames, ids in self.payloads]
        return Message(self.kind, payloads, self.detail)


class Refusal(NamedTuple):
    worker: int
    error: Exception


class Output(NamedTuple):
    worker: int
    stream: str
    #: None where a task has ended, and with it any unfinished line.
    data: bytes | None


class Kill(NamedTuple):
    worker: int


class HungUp(NamedTuple):
    worker: int
    #: How many messages it may have read.
    delivered: int


class Finish(NamedTuple):
    worker: int
    grace: float


class Buried(NamedTuple):
    worker: int
    death: Death


class OpenTunnel(NamedTuple):
    """A worker connects to a loopback port of the caller."""

    connection: int
    port: int


class TunnelData(NamedTuple):
    connection: int
    #: Empty at the end.
    data: bytes
