"""A task that keeps its worker and exchanges messages with it. `fit` is built on it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from manyfit.devices import Placement
from manyfit.pool.task import Ending, Task
from manyfit.serialization import Payload, serialize
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers import Port
from manyfit.workers.launch import Worker
from manyfit.workers.messages import OpenSession, Say


@dataclass(frozen=True)
class SessionEnded:
    """The last thing that a session's inbox gets."""

    error: BaseException | None


class Session(Task):
    """Runs `serve(port)` in the worker of one slot.

    `inbox` gets each object that `serve` sends, in order, and last, once, a `SessionEnded`. It
    must not block. It is called on a pool thread, or on the one that aborts or terminates.
    """

    def __init__(
        self,
        slot: int,
        serve: Callable[[Port], None],
        inbox: Callable[[object], None],
        placement: Placement | None = None,
    ) -> None:
        payload, inheritance = serialize(serve), Inheritance.for_training()
        super().__init__(OpenSession(payloads=[payload]), inheritance, "a trial", self._finish)
        self.slot, self.placement = slot, placement
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[Payload | None] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None
        self._delivering = threading.RLock()
        self._is_over = False

    def send(self, obj: object) -> None:
        """Serialize `obj` now, and deliver it when the worker listens; after the end, drop it."""
        if not self._is_over:
            self._outbox.put(serialize(obj))

    def on_listening(self, worker: Worker) -> None:
        # Another thread, or two large messages that cross would each wait for the other.
        sender = threading.Thread(
            target=self._send_all, args=(worker,), name="manyfit-sender", daemon=True
        )
        sender.start()
        self._sender = sender

    def on_message(self, payload: Payload) -> None:
        obj = payload.open()
        with self._delivering:
            if not self._is_over:
                self._inbox(obj)

    def unassign(self) -> None:
        if self._sender is not None:
            self._outbox.put(None)
            self._sender.join()  # The channel is the slot's alone again.
        super().unassign()

    def _send_all(self, worker: Worker) -> None:
        try:
            while (payload := self._outbox.get()) is not None:
                worker.send(Say(payloads=[payload]))
                del payload  # Else its snapshots would stay until the next message.
        except EOFError:
            pass  # The slot learns of it too.
        except BaseException:
            worker.kill()
            raise

    def _finish(self, ending: Ending) -> None:
        with self._delivering:
            self._is_over = True
            self._inbox(SessionEnded(ending if isinstance(ending, BaseException) else None))
