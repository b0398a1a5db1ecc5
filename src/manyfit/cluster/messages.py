"""All that the caller and a host's agent say to each other.

    caller                            agent
    HostRequest    --------------->
                   <---------------   HostReply
    LaunchWorker   --------------->
    WriteBlock     --------------->   for each block of shared memory that the host lacks
    WorkerInherit  --------------->
    WorkerMessage  <-------------->   WorkerMessage
                   <---------------   WorkerOutput, WorkerError, `folders.FolderChanges`
                   <---------------   OpenTunnel
    TunnelData     <-------------->   TunnelData
    KillWorker     --------------->
                   <---------------   WorkerDisconnected
    FinishWorker   --------------->
                   <---------------   WorkerExited
    DropSegment    --------------->

`worker` is a number that the caller has chosen.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from manyfit.serialization import Payload
from manyfit.workers.messages import Header, Message

if TYPE_CHECKING:
    from manyfit.data import Segment
    from manyfit.devices import Placement
    from manyfit.serialization.inheritance import Inheritance
    from manyfit.workers.death import Death


class HostRequest(NamedTuple):
    """Asks the agent to call one of manyfit's own functions."""

    number: int
    function: Callable[[], Any]


class HostReply(NamedTuple):
    number: int
    value: Any
    error: Exception | None
    warnings: Sequence[str]


class ModuleFile(NamedTuple):
    modified: int
    text: bytes


class InheritanceWithModules(NamedTuple):
    inheritance: Inheritance
    #: By folder of the search path, in order: the files that the host has not been sent yet.
    modules: Mapping[str, Mapping[str, ModuleFile]]


class LaunchWorker(NamedTuple):
    worker: int
    placement: Placement
    inheritance: InheritanceWithModules


class WorkerInherit(NamedTuple):
    """An `Inherit` for a worker, with the user's modules that it needs."""

    worker: int
    inheritance: InheritanceWithModules


class WriteBlock(NamedTuple):
    segment: str
    size: int
    #: The bytes of all the segment's blocks that are being sent now.
    needed: int
    offset: int
    data: bytes


class DropSegment(NamedTuple):
    segment: str


class WorkerMessage(NamedTuple):
    """A message between the pool and a worker, with its payloads still serialized."""

    worker: int
    header: Header
    #: The frames of each payload, and the ids of its segments.
    payloads: Sequence[tuple[Sequence[Any], Sequence[str]]]

    @classmethod
    def wrap(cls, worker: int, message: Message) -> WorkerMessage:
        payloads = [
            ([pickle.PickleBuffer(frame) for frame in p.frames], [s.id for s in p.segments])
            for p in message.payloads
        ]
        return cls(worker, message.header(), payloads)

    def unwrap(self, segment_named: Callable[[str], Segment]) -> Message:
        payloads = [Payload(frames, map(segment_named, ids)) for frames, ids in self.payloads]
        return Message.from_header(self.header, payloads)


class WorkerError(NamedTuple):
    """Tells that a message could not be passed to the worker, or be read from it."""

    worker: int
    error: Exception


class WorkerOutput(NamedTuple):
    worker: int
    stream: str
    #: None where a task has ended, which also ends any unfinished line.
    data: bytes | None


class KillWorker(NamedTuple):
    worker: int


class WorkerDisconnected(NamedTuple):
    worker: int
    #: How many messages the worker may have read.
    delivered: int


class FinishWorker(NamedTuple):
    worker: int
    grace: float


class WorkerExited(NamedTuple):
    worker: int
    death: Death


class OpenTunnel(NamedTuple):
    """Tells that a worker wants a connection to a loopback port of the caller."""

    connection: int
    port: int


class TunnelData(NamedTuple):
    connection: int
    #: Empty when the connection has ended.
    data: bytes
