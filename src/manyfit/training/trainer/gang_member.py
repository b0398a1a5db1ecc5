"""Where a worker enters a run as one member of a gang, before it imports a framework."""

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
from manyfit.training.spec.gang import FAILURES, GangAddress, GangMembers, GangRank
from manyfit.training.trainer import serving


def serve(placement: Placement, line: messages.Connection) -> None:
    """What each member runs, in place of `serving.serve`."""
    family = socket.AF_INET6 if ":" in placement.address else socket.AF_INET
    reservation = socket.socket(family)
    reservation.bind((placement.address, 0))
    is_used = "jax" in sys.modules or "tensorflow" in sys.modules
    line.send(GangAddress(reservation.getsockname()[1], is_used))
    roster: GangMembers = line.receive()
    gang.seat = GangRank(roster, reservation)
    # Else gRPC takes the traffic between the hosts to a web proxy that the environment names.
    os.environ["no_grpc_proxy"] = ",".join(host for host, _ in roster.members)  # noqa: SIM112
    serving.serve(placement, _Helper(line, roster.rank, placement) if roster.rank else _First(line))


class _First:
    """The first member's line, on which a `Stop` is seen early only if its trial is running.

    The others learn of it between two steps. Were it seen during another trial, the first would
    leave out a training in which they wait for it.
    """

    def __init__(self, line: messages.Connection) -> None:
        self._line = line
        self._waiting: deque[Any] = deque()
        self._running: tuple[int, ...] = ()

    def send(self, obj: object) -> None:
        self._line.send(obj)

    def receive(self) -> Any:
        command = self._waiting.popleft() if self._waiting else self._line.receive()
        if isinstance(command, decisions.Advance):
            self._running = command.trials
        return command

    def poll(self) -> bool:
        while self._line.poll():
            self._waiting.append(self._line.receive())
        for place, command in enumerate(self._waiting):
            if isinstance(command, decisions.Stop) and command.trial in self._running:
                del self._waiting[place]
                self._waiting.appendleft(command)
                return True
        return False


class _Helper:
    """The line of each member but the first, which speaks for all while nothing goes wrong."""

    def __init__(self, line: messages.Connection, rank: int, placement: Placement) -> None:
        self._line, self._rank, self._is_remote = line, rank, placement.is_remote

    def send(self, obj: object) -> None:
        if isinstance(obj, (messages.Ready, *FAILURES)):
            self._line.send(obj)

    def receive(self) -> Any:
        command = self._line.receive()
        if not isinstance(command, messages.OpenTrial):
            return command
        folder = command.directory
        if not self._is_remote:  # The user's callbacks may write there. A remote one has its own.
            folder /= f"host-{self._rank}"
            folder.mkdir(exist_ok=True)
        # It waits for no `Verdict`, which the first may have no reason to ask for.
        return dataclasses.replace(command, directory=folder, rungs=())

    def poll(self) -> bool:
        """A `Stop` reaches each at another step. The first acts on it, and the others follow."""
        return False
