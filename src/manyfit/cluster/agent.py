"""The agent serves the caller on one host: it starts workers, and keeps what they share."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace

from manyfit.cluster import messages
from manyfit.cluster.host_channel import HostChannel, Transport
from manyfit.cluster.replication import ReplicaStore
from manyfit.cluster.tunnel import AgentTunnel
from manyfit.cluster.worker_environment import WorkerEnvironment
from manyfit.cluster.worker_relay import WorkerRelay
from manyfit.workers.messages import Inherit, Start


def serve(transport: Transport) -> None:
    """Serve until the caller closes the channel or is lost, then remove all workers and files."""
    channel = HostChannel(transport)
    try:
        _Agent(channel).run()
    finally:
        channel.close()


class _Agent:
    """Handles the caller's messages on one thread, which never waits for a worker."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel = channel
        self._replicas = ReplicaStore()
        self._tunnel = AgentTunnel(channel.post)
        self._environment = WorkerEnvironment(self._tunnel.variables)
        self._relays: dict[int, WorkerRelay] = {}

    def run(self) -> None:
        try:
            with suppress(EOFError):
                for message in self._channel:
                    self._handle(message)
        finally:
            for relay in self._relays.values():
                relay.kill()
                relay.finish(0)
            for relay in self._relays.values():
                relay.thread.join()
            self._tunnel.close()
            self._environment.close()

    def _handle(self, message: object) -> None:
        match message:
            case messages.WorkerMessage():
                self._deliver(message)
            case messages.WriteBlock():
                self._replicas.write(message)
            case messages.DropSegment(segment):
                self._replicas.drop(segment)
            case messages.TunnelData():
                self._tunnel.deliver(message)
            case messages.LaunchWorker(worker, placement, inheritance):
                self._relays = {n: r for n, r in self._relays.items() if r.thread.is_alive()}
                localized = self._environment.localize(inheritance)
                self._relays[worker] = WorkerRelay(
                    worker, placement, localized, self._channel, self._environment
                )
            case messages.WorkerInherit(worker, inheritance):
                self._relays[worker].send(Inherit(self._environment.localize(inheritance)))
            case messages.KillWorker(worker) if worker in self._relays:
                self._relays[worker].kill()
            case messages.FinishWorker(worker, grace):
                self._relays[worker].finish(grace)
            case messages.HostRequest():
                self._channel.post(_reply_to(message))

    def _deliver(self, wrapped: messages.WorkerMessage) -> None:
        relay = self._relays[wrapped.worker]
        try:
            message = wrapped.unwrap(self._replicas.named)
        except MemoryError as error:
            self._channel.post(messages.WorkerError(wrapped.worker, error))
            return
        if isinstance(message, Start):
            message = replace(message, inheritance=relay.inheritance)
        relay.send(message)


def _reply_to(request: messages.HostRequest) -> messages.HostReply:
    value = failure = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = request.function()
        except Exception as error:
            failure = (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error))
    return messages.HostReply(request.number, value, failure, [str(w.message) for w in caught])
