"""The interface between a pool and the place where its workers run, and its local form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from manyfit.devices import Placement, mps
from manyfit.serialization.inheritance import Inheritance
from manyfit.system.process.child import start_interpreter
from manyfit.system.process.ranks import without_rank_variables
from manyfit.workers.channel import Channel
from manyfit.workers.death import Death
from manyfit.workers.messages import Done, Message, Messenger
from manyfit.workers.mps_clients import MpsClient
from manyfit.workers.output import Forwarder, Sink


class Worker(Messenger, Protocol):
    """A process that answers as `messages` describes, and cannot outlive its caller.

    What it prints reaches the caller's streams before the `Done` that follows it.
    """

    def kill(self) -> None:
        """Kill the process, so that `send` and `receive` soon raise.

        Any thread may call this at any time, and it does not block.
        """

    def finish(self, grace: float) -> Death:
        """Wait for the end, force it after `grace` seconds and free all. This is the last call."""


Launcher = Callable[[Placement, Inheritance], Worker]


class LocalWorker:
    """A fresh interpreter on this machine."""

    def __init__(
        self, placement: Placement, inheritance: Inheritance, sink: Sink | None = None
    ) -> None:
        environment = placement.environment(without_rank_variables(inheritance.environment()))
        self._mps = MpsClient(environment) if placement.uuids and mps.daemon_runs() else None
        if self._mps:
            environment = self._mps.environment
        self._child = start_interpreter("manyfit.workers.main", environment)
        self._channel = Channel(self._child.link)
        try:
            self._output = Forwarder(self._child.stdout, self._child.stderr, sink)
        except BaseException:
            self._child.finish(grace=0)
            raise

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def receive(self) -> Message:
        message = self._channel.receive()
        if isinstance(message, Done):
            self._output.catch_up()
            self._channel.release_segments()
        return message

    def drain(self) -> None:
        """Forward what the worker has printed so far."""
        self._output.drain()

    def kill(self) -> None:
        if self._mps:
            self._mps.disconnect_then(self._child.kill)
        else:
            self._child.kill()

    def finish(self, grace: float) -> Death:
        if self._mps:
            self._mps.wait()
        status = self._child.finish(grace)
        self._channel.release_segments()
        return Death(status, self._output.close())
