"""The agent's side of one worker."""

from __future__ import annotations

import queue
import threading
import time

from manyfit.cluster import messages
from manyfit.cluster.host_channel import HostChannel
from manyfit.cluster.worker_environment import WorkerEnvironment
from manyfit.devices import Placement
from manyfit.serialization.inheritance import Inheritance
from manyfit.system.process.exit import Exit
from manyfit.workers.death import Death
from manyfit.workers.launch import LocalWorker
from manyfit.workers.messages import Message, Undelivered

#: A worker that says more than this at once waits for the line, as it would for a pipe.
_MUCH = 1 << 15
#: Seconds. A send to a dead worker fails at once, but one to a worker that is stuck never ends.
_LAST_SEND = 5


class WorkerRelay:
    """One thread owns the worker and sends to it, and another listens. No method blocks."""

    def __init__(
        self,
        number: int,
        placement: Placement,
        inheritance: Inheritance,
        line: HostChannel,
        surroundings: WorkerEnvironment,
    ) -> None:
        self._number, self._placement, self.inheritance = number, placement, inheritance
        self._line, self._surroundings = line, surroundings
        #: Messages, and last the seconds of grace.
        self._outbox: queue.SimpleQueue[Message | float] = queue.SimpleQueue()
        self._worker: LocalWorker | None = None
        self._is_killed = False
        #: Rather too many than too few, since what was not delivered is sent to another worker.
        self._delivered = 0
        self._sending = threading.Lock()
        self.thread = threading.Thread(target=self._run, name="manyfit-relay", daemon=True)
        self.thread.start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._is_killed = True  # `_run` sets the worker and then reads this, so one sees the other.
        if (worker := self._worker) is not None:
            worker.kill()

    def finish(self, grace: float) -> None:
        self._outbox.put(grace)

    def feed(self, stream: str, data: bytes) -> None:
        """The worker's output."""
        self._post(messages.Output(self._number, stream, data), len(data))

    def finish_lines(self) -> None:
        self._line.post(messages.Output(self._number, "", None))

    def _run(self) -> None:
        try:
            self._worker = worker = LocalWorker(self._placement, self.inheritance, self)
        except Exception as error:
            self._line.post(messages.HungUp(self._number, 0))
            while isinstance(self._outbox.get(), Message):
                pass
            self._line.post(messages.Buried(self._number, Death(Exit(1), repr(error))))
            return
        if self._is_killed:
            worker.kill()
        listener = threading.Thread(target=self._listen, args=(worker,), daemon=True)
        listener.start()
        grace = self._send_all(worker)
        deadline = time.monotonic() + grace
        listener.join(grace)
        if listener.is_alive():
            worker.kill()
            listener.join()
        death = worker.finish(max(0, deadline - time.monotonic()))
        self._surroundings.send_back(self._line.post)
        self._line.post(messages.Buried(self._number, death))

    def _send_all(self, worker: LocalWorker) -> float:
        while isinstance(item := self._outbox.get(), Message):
            with self._sending:
                self._delivered += 1
                try:
                    worker.send(item)
                except Undelivered:
                    self._delivered -= 1
            del item  # Else its segments would stay until the next message.
        return item

    def _listen(self, worker: LocalWorker) -> None:
        unread = 0
        try:
            while True:
                self._pass_on(worker.receive(), worker)
        except EOFError as error:
            unread = isinstance(error, Undelivered)
        except Exception as error:
            self._line.post(messages.Refusal(self._number, RuntimeError(repr(error))))
        is_settled = self._sending.acquire(timeout=_LAST_SEND)
        delivered = self._delivered - unread
        if is_settled:
            self._sending.release()
        self._line.post(messages.HungUp(self._number, delivered))

    def _pass_on(self, message: Message, worker: LocalWorker) -> None:
        worker.drain()  # The run may end with this message, and its logs with it.
        if message.kind == "done":
            self._surroundings.send_back(self._line.post)
        size = sum(payload.size for payload in message.payloads)
        self._post(messages.Mail.of(self._number, message), size)

    def _post(self, letter: object, size: int) -> None:
        self._line.post(letter)
        if size > _MUCH:
            self._line.catch_up()
