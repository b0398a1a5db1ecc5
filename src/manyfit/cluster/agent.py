"""Works for the caller on one host: starts its workers, and keeps what they have in common."""

from __future__ import annotations

import warnings
from contextlib import suppress

from manyfit.cluster import messages
from manyfit.cluster.host_channel import HostChannel, Transport
from manyfit.cluster.replication import ReplicaStore
from manyfit.cluster.tunnel import AgentTunnel
from manyfit.cluster.worker_environment import WorkerEnvironment
from manyfit.cluster.worker_relay import WorkerRelay
from manyfit.workers.messages import Setup


def serve(wire: Transport) -> None:
    """Until the caller closes the line or is lost. No worker and no file outlasts that."""
    line = HostChannel(wire)
    try:
        _Agent(line).run()
    finally:
        line.close()


class _Agent:
    """One thread reads the letters, and waits for no worker."""

    def __init__(self, line: HostChannel) -> None:
        self._line = line
        self._store = ReplicaStore()
        self._tunnel = AgentTunnel(line.post)
        self._surroundings = WorkerEnvironment(self._tunnel.variables)
        self._relays: dict[int, WorkerRelay] = {}

    def run(self) -> None:
        try:
            with suppress(EOFError):
                for letter in self._line:
                    self._obey(letter)
        finally:
            for relay in self._relays.values():
                relay.kill()
                relay.finish(0)
            for relay in self._relays.values():
                relay.thread.join()
            self._tunnel.close()
            self._surroundings.close()

    def _obey(self, letter: object) -> None:
        match letter:
            case messages.Mail():
                self._deliver(letter)
            case messages.Block():
                self._store.write(letter)
            case messages.Drop(segment):
                self._store.drop(segment)
            case messages.TunnelData():
                self._tunnel.deliver(letter)
            case messages.Launch(worker, placement, heritage):
                self._relays = {n: r for n, r in self._relays.items() if r.thread.is_alive()}
                inheritance = self._surroundings.localize(heritage)
                self._relays[worker] = WorkerRelay(
                    worker, placement, inheritance, self._line, self._surroundings
                )
            case messages.Kill(worker) if worker in self._relays:
                self._relays[worker].kill()
            case messages.Finish(worker, grace):
                self._relays[worker].finish(grace)
            case messages.Question():
                self._line.post(_answer(letter))

    def _deliver(self, mail: messages.Mail) -> None:
        relay, detail = self._relays[mail.worker], mail.detail
        if isinstance(detail, messages.Heritage):
            detail = self._surroundings.localize(detail)
        elif isinstance(detail, Setup):
            detail = detail._replace(inheritance=relay.inheritance)
        try:
            relay.send(mail._replace(detail=detail).message(self._store.named))
        except MemoryError as error:
            self._line.post(messages.Refusal(mail.worker, error))


def _answer(question: messages.Question) -> messages.Answer:
    value = failure = None
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        try:
            value = question.ask()
        except Exception as error:
            failure = (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error))
    return messages.Answer(question.number, value, failure, [str(w.message) for w in given])
