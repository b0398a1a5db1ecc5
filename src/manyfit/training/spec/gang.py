"""What a member of a gang knows before it imports a framework. See `run.gangs`."""

from __future__ import annotations

import socket
from dataclasses import dataclass

from manyfit.training.spec import messages
from manyfit.training.spec.errors import SetupError

BACKENDS = ("jax", "tensorflow")
#: After one of these messages, the others may wait in a collective that its sender never enters.
FAILURES = (messages.Failed, messages.Skipped, messages.GpuUnusable)


@dataclass(frozen=True)
class GangAddress:
    """A member's first message, which tells where the others can reach it."""

    #: A port that is free on the member's host.
    port: int
    #: True if the member has imported a framework, which may be too far on to join others.
    has_framework: bool


@dataclass(frozen=True)
class GangMembers:
    """The coordinator's answer to each member, once all have sent their `GangAddress`."""

    rank: int
    #: Each member's host and port, by rank.
    members: tuple[tuple[str, int], ...]

    @property
    def addresses(self) -> list[str]:
        return [f"[{host}]:{n}" if ":" in host else f"{host}:{n}" for host, n in self.members]


@dataclass(frozen=True)
class Membership:
    """The place of this process in its gang."""

    peers: GangMembers
    #: Keeps the port from other processes. Close it just before the framework binds it.
    reservation: socket.socket


#: Set in a member of a gang, which never trains anything else.
membership: Membership | None = None


def wrong_framework(which: str) -> SetupError:
    """Return the error for a Keras or a backend that cannot train on several hosts."""
    return SetupError(
        f"`hosts_per_task` needs Keras 3 on JAX or TensorFlow, and this is {which}. Leave it out: "
        "`gpus_per_task` distributes a model over the GPUs of one host."
    )
