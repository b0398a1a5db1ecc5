"""The caller's side of a worker on another host."""

from __future__ import annotations

import queue
import threading
from typing import TYPE_CHECKING, Any, cast

from manyfit.cluster import messages
from manyfit.data import Segment
from manyfit.serialization.inheritance import Inheritance
from manyfit.system.process.exit import Exit
from manyfit.workers.death import Death
from manyfit.workers.messages import Message, Setup, Undelivered
from manyfit.workers.output import Printer

if TYPE_CHECKING:
    from manyfit.cluster.hosts import RemoteHost


class RemoteWorker:
    """A `Worker`. Its host's thread calls `take` and `lose`."""

    def __init__(self, host: RemoteHost, number: int) -> None:
        self._host, self._number = host, number
        self.output = Printer()
        self._inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        self._sent = 0
        self._is_gone = False
        self._death: Death | None = None
        self._buried = threading.Event()

    def send(self, message: Message) -> None:
        for payload in message.payloads:
            self._host.shipper.ship(payload.segments, is_wanted=lambda: not self._is_gone)
        if self._is_gone or self._host.loss is not None:
            raise Undelivered
        mail = messages.Mail.of(self._number, message)
        self._sent += 1
        if isinstance(message.detail, Inheritance):
            self._host.bequeath(message.detail, lambda heritage: mail._replace(detail=heritage))
        elif isinstance(message.detail, Setup):  # Its inheritance went with the launch.
            bare = message.detail._replace(inheritance=cast("Any", None))
            self._host.line.post(mail._replace(detail=bare))
        else:
            self._host.line.post(mail)

    def receive(self) -> Message:
        item = self._inbox.get()
        if isinstance(item, Message):
            return item
        if isinstance(item, MemoryError):
            self._host.shipper.start_over()
            raise MemoryError(f"Host {self._host.name} has no room for the data. {item}")
        self._inbox.put(EOFError())
        raise item

    def kill(self) -> None:
        self._is_gone = True
        self._host.line.post(messages.Kill(self._number))

    def finish(self, grace: float) -> Death:
        self._host.line.post(messages.Finish(self._number, grace))
        self._buried.wait()
        assert self._death is not None
        return self._death

    def take(self, letter: object) -> None:
        match letter:
            case messages.Mail():
                try:
                    self._inbox.put(letter.message(Segment.named))
                except KeyError:
                    self._inbox.put(RuntimeError(_DROPPED))
            case messages.Output(_, _, None):
                self.output.finish_lines()
            case messages.Output(_, stream, bytes(data)):
                self.output.feed(stream, data)
            case messages.Refusal(_, error):
                self._inbox.put(error)
            case messages.HungUp(_, delivered):
                self._is_gone = True
                self._inbox.put(Undelivered() if delivered < self._sent else EOFError())
            case messages.Buried(_, death):
                self._death = death
                self._buried.set()

    def lose(self, how: str) -> None:
        """Nobody can tell what the worker had read, so all that was sent counts as begun."""
        self._is_gone = True
        self._inbox.put(EOFError())
        self.output.finish_lines()
        self._death = Death(Exit(1), "", how)
        self._buried.set()


_DROPPED = (
    "A task on another host returned a view of a shared array that the caller no longer has. "
    "Return a copy of it."
)
