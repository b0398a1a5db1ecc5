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
from manyfit.workers.messages import Done, Message, Undelivered

#: A worker that sends more than this at once waits for the channel, as it would for a pipe.
_LARGE_MESSAGE_BYTES = 1 << 15
#: Seconds. A send to a dead worker fails at once, but one to a worker that is stuck never ends.
_LAST_SEND_TIMEOUT = 5


class WorkerRelay:
    """Runs one worker for the agent, with a thread for each direction, so no method blocks."""

    def __init__(
        self,
        number: int,
        placement: Placement,
        inheritance: Inheritance,
        channel: HostChannel,
        environment: WorkerEnvironment,
    ) -> None:
        self._number, self._placement, self.inheritance = number, placement, inheritance
        self._channel, self._environment = channel, environment
        #: The messages for the worker, and at the end the seconds that it gets to exit.
        self._outbox: queue.SimpleQueue[Message | float] = queue.SimpleQueue()
        self._worker: LocalWorker | None = None
        self._is_killed = False
        #: This count errs on the high side, since an undelivered task goes to another worker.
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
        """Forward the worker's output, as its `Sink`."""
        self._post(messages.WorkerOutput(self._number, stream, data), len(data))

    def finish_lines(self) -> None:
        self._channel.post(messages.WorkerOutput(self._number, "", None))

    def _run(self) -> None:
        try:
            self._worker = worker = LocalWorker(self._placement, self.inheritance, self)
        except Exception as error:
            self._channel.post(messages.WorkerDisconnected(self._number, 0))
            while isinstance(self._outbox.get(), Message):
                pass
            self._channel.post(messages.WorkerExited(self._number, Death(Exit(1), repr(error))))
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
        self._environment.send_files(self._channel.post)
        self._channel.post(messages.WorkerExited(self._number, death))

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
                self._forward(worker.receive(), worker)
        except EOFError as error:
            unread = isinstance(error, Undelivered)
        except Exception as error:
            self._channel.post(messages.WorkerError(self._number, RuntimeError(repr(error))))
        is_settled = self._sending.acquire(timeout=_LAST_SEND_TIMEOUT)
        delivered = self._delivered - unread
        if is_settled:
            self._sending.release()
        self._channel.post(messages.WorkerDisconnected(self._number, delivered))

    def _forward(self, message: Message, worker: LocalWorker) -> None:
        worker.drain()  # The run may end with this message, and its logs with it.
        if isinstance(message, Done):
            self._environment.send_files(self._channel.post)
        size = sum(payload.size for payload in message.payloads)
        self._post(messages.WorkerMessage.wrap(self._number, message), size)

    def _post(self, message: object, size: int) -> None:
        self._channel.post(message)
        if size > _LARGE_MESSAGE_BYTES:
            self._channel.wait_until_sent()
