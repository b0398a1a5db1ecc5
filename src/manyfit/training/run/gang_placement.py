"""Chooses the workers that make up a gang, and refuses what no hosts can meet. See `gangs`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from manyfit.devices import Placement
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.gang import BACKENDS, wrong_framework
from manyfit.training.spec.options import whole_number

_USE_A_CLUSTER = (
    'Pass `cluster="ray"` or `cluster="mpi"`, or for the GPUs of this host `gpus_per_task`.'
)


def check_for_gangs(arguments: Arguments) -> None:
    """Refuse arguments that rule out gangs, before any worker starts."""
    asked = f"hosts_per_task={arguments.hosts_per_task}"
    if arguments.processes == 0 or (arguments.cluster is None and arguments.pool is None):
        raise ValueError(f"{asked} needs workers on a cluster. {_USE_A_CLUSTER}")
    if arguments.split == "model":
        raise ValueError(
            f'{asked} divides each batch among the hosts, and split="model" works only among the '
            "GPUs of one host. Leave out one of the two."
        )
    if arguments.processes is not None:
        workers = whole_number("processes", arguments.processes, 1)
        if workers < arguments.hosts_per_task:
            raise ValueError(
                f"{asked} needs a worker on each host, and processes={workers} allows fewer. "
                "Raise `processes`, or leave it out."
            )
    if (backend := keras_backend()) not in BACKENDS:
        raise wrong_framework(f"its {backend} backend")


def check_hosts(placements: Sequence[Placement], size: int) -> None:
    """Refuse workers among which there is no gang of this size."""
    hosts = dict.fromkeys(placement.host for placement in placements)
    if None in hosts:
        raise ValueError(
            f"hosts_per_task={size} needs a cluster, and this pool has none. {_USE_A_CLUSTER}"
        )
    if not gangs_among(dict(enumerate(placements)), size):
        raise ValueError(
            f"hosts_per_task={size} needs {size} hosts with the same kind of device, and there are "
            f"workers only on {', '.join(dict.fromkeys(each.label for each in placements))}. Lower "
            "it, or add hosts that have what `devices` and `gpus_per_task` ask for."
        )


def gangs_among(free: Mapping[int, Placement], size: int) -> list[list[int]]:
    """Return as many sets of these slots as there can be, each on `size` different hosts."""
    kinds: dict[bool, dict[str | None, list[int]]] = {}
    for slot, placement in free.items():
        kinds.setdefault(bool(placement.uuids), {}).setdefault(placement.host, []).append(slot)
    gangs = []
    for hosts in kinds.values():
        while len(hosts) >= size and all(
            fullest := sorted(hosts.values(), key=len, reverse=True)[:size]
        ):
            gangs.append(sorted(slots.pop(0) for slots in fullest))
    return gangs


def as_one(members: Sequence[Placement]) -> Placement:
    """Return the placement of a gang, in which each device is named with its host."""
    names = tuple(f"{member.host}/{device}" for member in members for device in member.devices)
    return replace(members[0], devices=names, host=None)
