"""The caller's side of a worker on another host."""

from __future__ import annotations

import queue
import threading
from dataclasses import replace
from functools import partial
from typing import Any, cast

from manyfit.cluster import messages
from manyfit.cluster.host_channel import HostChannel
from manyfit.cluster.replication import Replicator
from manyfit.cluster.user_modules import ModuleSender
from manyfit.data import Segment
from manyfit.system.process.exit import Exit
from manyfit.workers.death import Death
from manyfit.workers.messages import Inherit, Message, Start, Undelivered
from manyfit.workers.output import Printer


class RemoteWorker:
    """A `Worker` on another host, whose `RemoteHost` calls `handle` and `lose`."""

    def __init__(
        self,
        number: int,
        host_name: str,
        channel: HostChannel,
        replicator: Replicator,
        modules: ModuleSender,
    ) -> None:
        self._number, self._host_name = number, host_name
        self._channel, self._replicator, self._modules = channel, replicator, modules
        self.output = Printer()
        self._inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        self._sent = 0
        #: Once this is set, `send` raises `Undelivered`.
        self.is_gone = False
        self._death: Death | None = None
        self._exited = threading.Event()

    def send(self, message: Message) -> None:
        for payload in message.payloads:
            self._replicator.send(payload.segments, is_wanted=lambda: not self.is_gone)
        if self.is_gone:
            raise Undelivered
        self._sent += 1
        match message:
            case Inherit(inheritance):
                self._modules.post(inheritance, partial(messages.WorkerInherit, self._number))
                return
            case Start():  # The inheritance went with the launch.
                message = replace(message, inheritance=cast("Any", None))
        self._channel.post(messages.WorkerMessage.wrap(self._number, message))

    def receive(self) -> Message:
        item = self._inbox.get()
        if isinstance(item, Message):
            return item
        if isinstance(item, MemoryError):
            self._replicator.reset()
            raise MemoryError(f"Host {self._host_name} has no room for the data. {item}")
        self._inbox.put(EOFError())
        raise item

    def kill(self) -> None:
        self.is_gone = True
        self._channel.post(messages.KillWorker(self._number))

    def finish(self, grace: float) -> Death:
        self._channel.post(messages.FinishWorker(self._number, grace))
        self._exited.wait()
        assert self._death is not None
        return self._death

    def handle(self, message: object) -> None:
        match message:
            case messages.WorkerMessage():
                try:
                    self._inbox.put(message.unwrap(Segment.named))
                except KeyError:
                    self._inbox.put(RuntimeError(_DROPPED))
            case messages.WorkerOutput(_, _, None):
                self.output.finish_lines()
            case messages.WorkerOutput(_, stream, bytes(data)):
                self.output.feed(stream, data)
            case messages.WorkerError(_, error):
                self._inbox.put(error)
            case messages.WorkerDisconnected(_, delivered):
                self.is_gone = True
                self._inbox.put(Undelivered() if delivered < self._sent else EOFError())
            case messages.WorkerExited(_, death):
                self._death = death
                self._exited.set()

    def lose(self, reason: str) -> None:
        """End the worker with its host. Any task that was sent to it counts as begun."""
        self.is_gone = True
        self._inbox.put(EOFError())
        self.output.finish_lines()
        self._death = Death(Exit(1), "", reason)
        self._exited.set()


_DROPPED = (
    "A task on another host returned a view of a shared array that the caller no longer has. "
    "Return a copy of it."
)
