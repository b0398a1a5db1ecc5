"""The entry point of a worker that is a member of a gang, before it imports a framework."""

from __future__ import annotations

import dataclasses
import os
import socket
import sys
from collections import deque
from typing import Any

from manyfit.devices import Placement
from manyfit.scheduler import decisions
from manyfit.training.spec import gang, messages
from manyfit.training.spec.gang import FAILURES, GangAddress, GangMembers, Membership
from manyfit.training.trainer import serving


def serve(placement: Placement, connection: messages.Connection) -> None:
    """Exchange addresses with the other members, and then serve the run as any worker does."""
    family = socket.AF_INET6 if ":" in placement.address else socket.AF_INET
    reservation = socket.socket(family)
    reservation.bind((placement.address, 0))
    has_framework = "jax" in sys.modules or "tensorflow" in sys.modules
    connection.send(GangAddress(reservation.getsockname()[1], has_framework))
    peers: GangMembers = connection.receive()
    gang.membership = Membership(peers, reservation)
    # Else gRPC takes the traffic between the hosts to a web proxy that the environment names.
    os.environ["no_grpc_proxy"] = ",".join(host for host, _ in peers.members)  # noqa: SIM112
    serving.serve(
        placement,
        LaterMemberConnection(connection, peers.rank, placement)
        if peers.rank
        else FirstMemberConnection(connection),
    )


class FirstMemberConnection:
    """The first member's connection, which shows a `Stop` early only if its trial is running.

    The other members learn of the stop between two steps. Were it seen during another trial, the
    first would leave out a training in which they wait for it.
    """

    def __init__(self, connection: messages.Connection) -> None:
        self._connection = connection
        self._waiting: deque[Any] = deque()
        self._running: tuple[int, ...] = ()

    def send(self, obj: object) -> None:
        self._connection.send(obj)

    def receive(self) -> Any:
        command = self._waiting.popleft() if self._waiting else self._connection.receive()
        if isinstance(command, decisions.Advance):
            self._running = command.trials
        return command

    def poll(self) -> bool:
        while self._connection.poll():
            self._waiting.append(self._connection.receive())
        for place, command in enumerate(self._waiting):
            if isinstance(command, decisions.Stop) and command.trial in self._running:
                del self._waiting[place]
                self._waiting.appendleft(command)
                return True
        return False


class LaterMemberConnection:
    """The connection of each later member. While nothing fails, the first reports for all."""

    def __init__(self, connection: messages.Connection, rank: int, placement: Placement) -> None:
        self._connection, self._rank, self._is_remote = connection, rank, placement.is_remote

    def send(self, obj: object) -> None:
        if isinstance(obj, (messages.Ready, *FAILURES)):
            self._connection.send(obj)

    def receive(self) -> Any:
        command = self._connection.receive()
        if not isinstance(command, messages.OpenTrial):
            return command
        folder = command.directory
        if not self._is_remote:  # The user's callbacks may write there. A remote one has its own.
            folder /= f"host-{self._rank}"
            folder.mkdir(exist_ok=True)
        # This member waits for no `PruneReply`, which the first may have no reason to ask for.
        return dataclasses.replace(command, directory=folder, rungs=())

    def poll(self) -> bool:
        """Show no command early, since a `Stop` would reach each member at another step.

        The first member acts on it, and the others follow.
        """
        return False
