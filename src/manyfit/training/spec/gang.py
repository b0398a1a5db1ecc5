"""A worker that is one of a gang, from before it imports a framework. See `run.gangs`."""

from __future__ import annotations

import socket
from dataclasses import dataclass

from manyfit.training.spec import messages
from manyfit.training.spec.errors import SetupError

BACKENDS = ("jax", "tensorflow")
#: After one of these, the others may wait in a collective that this member will never enter.
FAILURES = (messages.Failed, messages.Skipped, messages.GpuUnusable)


@dataclass(frozen=True)
class GangAddress:
    """A member's first word."""

    #: One that is free on its host.
    port: int
    #: Whether it has imported a framework, which may be too far on to join others.
    is_used: bool


@dataclass(frozen=True)
class GangMembers:
    """The answer, when all have enlisted."""

    rank: int
    #: Each member's host and port, by rank.
    members: tuple[tuple[str, int], ...]

    @property
    def addresses(self) -> list[str]:
        return [f"[{host}]:{n}" if ":" in host else f"{host}:{n}" for host, n in self.members]


@dataclass(frozen=True)
class GangRank:
    roster: GangMembers
    #: Keeps the port from other processes. Close it just before the framework binds it.
    reservation: socket.socket


#: This process's, if it is a member. It never trains anything else.
seat: GangRank | None = None


def wrong_framework(which: str) -> SetupError:
    return SetupError(
        f"`hosts_per_task` needs Keras 3 on JAX or TensorFlow, and this is {which}. Leave it out: "
        "`gpus_per_task` spreads a model over the GPUs of one host."
    )
