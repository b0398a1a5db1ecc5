"""Decides how much of each host a request takes. Each host then plans its own workers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from manyfit.devices import Devices, HostShare, Placement, plan
from manyfit.devices.planning import checked_counts


@dataclass(frozen=True)
class ResourceRequest:
    """The arguments of `plan`, for a whole cluster or for one host."""

    processes: int | None = None
    devices: Devices = None
    per_gpu: int | str = 1
    gpus_per_task: int = 1
    #: The number of `fit`'s trials, beyond which it has no use for workers.
    trials: int | None = None
    #: The number of gangs. A gang has one worker on each host, so no host needs more workers.
    gangs: int | None = None
    #: The Keras backend of `fit`'s trials.
    backend: str | None = None

    def __post_init__(self) -> None:
        checked_counts(
            self.processes, self.per_gpu, self.gpus_per_task, may_pack=self.trials is not None
        )
        if isinstance(self.devices, Iterable) and not isinstance(self.devices, str):
            named = tuple(self.devices)
            object.__setattr__(self, "devices", "cpu" if named == ("cpu",) else named)

    @property
    def names_gpus(self) -> bool:
        return self.devices not in (None, "cpu")

    @property
    def limit(self) -> int | None:
        """The largest number of workers that is of use, or None for as many as fit."""
        return min((n for n in (self.processes, self.trials) if n is not None), default=None)

    def for_workers(self, workers: int | None) -> ResourceRequest:
        """Return the same request for a part of its workers."""
        return replace(self, processes=self.processes and workers, trials=self.trials and workers)

    def plan(self, share: HostShare | None = None) -> list[Placement]:
        return plan(
            self.processes,
            self.devices,
            self.per_gpu,
            self.gpus_per_task,
            at_most=self.trials,
            may_pack=self.trials is not None,
            share=share,
            backend=self.backend,
        )


class Resources(NamedTuple):
    cores: int
    gpus: int


class Claim(NamedTuple):
    """The resources to take on one host, and the request that they serve there."""

    resources: Resources
    request: ResourceRequest


def resolve(request: ResourceRequest, hosts: Mapping[str, Resources]) -> ResourceRequest:
    """Return the request, on the CPU if no host has a GPU. Raise if no host can meet it."""
    if request.devices is None and not any(host.gpus for host in hosts.values()):
        request = replace(request, devices="cpu")
    on_cpu = request.devices == "cpu"
    if any(_capacity(request, host) for host in hosts.values()) and not (
        on_cpu and request.gpus_per_task > 1
    ):
        return request
    wanted = (
        "a core" if on_cpu and request.gpus_per_task == 1 else _count(request.gpus_per_task, "GPU")
    )
    raise ValueError(
        f"A worker needs {wanted} of one host, and no host has that:\n{describe(hosts)}\n"
        "Lower `gpus_per_task`, change `devices`, or add a host."
    )


def allocate(request: ResourceRequest, free: Mapping[str, Resources]) -> dict[str, Claim]:
    """Spread the workers over the hosts, in proportion to what each has free."""
    capacity = {name: count for name, host in free.items() if (count := _capacity(request, host))}
    capacity = {name: min(count, request.gangs or count) for name, count in capacity.items()}
    if request.limit is None:
        return {name: _claim(request, free[name]) for name in capacity}
    total = sum(capacity.values())
    parts = {name: divmod(request.limit * count, total) for name, count in capacity.items()}
    left = request.limit - sum(whole for whole, _ in parts.values())
    rounded_up = sorted(parts, key=lambda name: (parts[name][0] > 0, -parts[name][1]))[:left]
    workers = {name: whole + (name in rounded_up) for name, (whole, _) in parts.items()}
    return {name: _claim(request.for_workers(n), free[name]) for name, n in workers.items() if n}


def describe(hosts: Mapping[str, Resources]) -> str:
    return "\n".join(
        f"  {name}: {_count(host.cores, 'core')}, {_count(host.gpus, 'GPU')}"
        for name, host in hosts.items()
    )


def _capacity(request: ResourceRequest, host: Resources) -> int:
    """Return the number of workers that get a core, or their GPUs, to themselves on a host."""
    return host.cores if request.devices == "cpu" else host.gpus // request.gpus_per_task


def _claim(request: ResourceRequest, free: Resources) -> Claim:
    if request.devices == "cpu":
        return Claim(Resources(min(free.cores, request.processes or free.cores), 0), request)
    capacity = _capacity(request, free)
    gpus = min(capacity, request.limit or capacity) * request.gpus_per_task
    # The GPUs that are left to others keep their part of the cores.
    return Claim(Resources(free.cores * gpus // free.gpus, gpus), request)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
