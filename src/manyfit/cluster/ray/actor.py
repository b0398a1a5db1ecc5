"""The actor on each node, and the transport to it: one call for each packet, either way."""

from __future__ import annotations

import queue
import threading
from typing import Any

from manyfit.cluster import versions
from manyfit.devices.gpus import visible_gpus

#: Enough to fill one packet while another is on its way. Beyond that, the sender waits.
_PACKETS_AHEAD = 2


class AgentActor:
    """Runs a node's agent. On the caller's own node it only holds the resources."""

    def __init__(self) -> None:
        self._transport = _AgentTransport()

    def describe(self, serves: bool) -> tuple[dict[str, str], list[str]]:
        """Return the node's versions, and the UUIDs of the GPUs that Ray has given the actor."""
        if serves:
            # Imported here, so that all hosts import at once and the caller sees any error.
            from manyfit.cluster.agent import serve

            self._agent = threading.Thread(target=serve, args=(self._transport,), daemon=True)
        return versions.installed(), [gpu.uuid for gpu in visible_gpus()]

    def put(self, packet: bytes) -> None:
        if self._agent.ident is None:
            self._agent.start()
        self._transport.incoming.put(packet)

    def take(self) -> bytes:
        return self._transport.outgoing.get()


class _AgentTransport:
    """A `Transport` that never reports a loss: Ray ends the actor along with its caller."""

    def __init__(self) -> None:
        self.incoming: queue.Queue[bytes] = queue.Queue(_PACKETS_AHEAD)
        self.outgoing: queue.Queue[bytes] = queue.Queue(_PACKETS_AHEAD)

    def send(self, packet: bytes) -> None:
        self.outgoing.put(packet)

    def receive(self) -> bytes:
        return self.incoming.get()


class CallerTransport:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def send(self, packet: bytes) -> None:
        try:
            self._call(self._actor.put, packet)
        except EOFError:
            if self._ray.is_initialized():
                self._ray.kill(self._actor)  # A packet is missing, so the receiver must fail too.
            raise

    def receive(self) -> bytes:
        packet: bytes = self._call(self._actor.take)
        return packet

    def _call(self, method: Any, *arguments: bytes) -> Any:
        if not self._ray.is_initialized():  # The call would start a new one.
            raise EOFError("Ray was shut down")
        try:
            return self._ray.get(method.remote(*arguments))
        except Exception as error:  # Nothing is tried again, since it may have arrived.
            raise EOFError(f"Ray reports {type(error).__name__}") from error
