"""How much of each host a request takes. Pure: the hosts themselves plan the details."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from manyfit.devices import Devices, Placement, Share, plan
from manyfit.devices.planning import checked


@dataclass(frozen=True)
class ResourceRequest:
    """The arguments of `plan`, for a whole cluster or for one host."""

    processes: int | None = None
    devices: Devices = None
    per_gpu: int | str = 1
    gpus_per_task: int = 1
    #: For `fit`: it has no use for more workers than this.
    trials: int | None = None
    #: Where workers train in gangs, of one on each host: the gangs, and so the most on a host.
    gangs: int | None = None
    #: For `fit`: Keras's backend.
    backend: str | None = None

    def __post_init__(self) -> None:
        checked(self.processes, self.per_gpu, self.gpus_per_task, may_pack=self.trials is not None)
        if isinstance(self.devices, Iterable) and not isinstance(self.devices, str):
            named = tuple(self.devices)
            object.__setattr__(self, "devices", "cpu" if named == ("cpu",) else named)

    @property
    def names_gpus(self) -> bool:
        return self.devices not in (None, "cpu")

    @property
    def limit(self) -> int | None:
        """The most workers, if not as many as fit."""
        return min((n for n in (self.processes, self.trials) if n is not None), default=None)

    def of(self, workers: int | None) -> ResourceRequest:
        """The same, for so many of its workers."""
        return replace(self, processes=self.processes and workers, trials=self.trials and workers)

    def plan(self, share: Share | None = None) -> list[Placement]:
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
    resources: Resources
    request: ResourceRequest


def settle(request: ResourceRequest, hosts: Mapping[str, Resources]) -> ResourceRequest:
    """The request, with `devices="cpu"` if no host has a GPU. Raises if no host can meet it."""
    if request.devices is None and not any(host.gpus for host in hosts.values()):
        request = replace(request, devices="cpu")
    on_cpu = request.devices == "cpu"
    if any(_seats(request, host) for host in hosts.values()) and not (
        on_cpu and request.gpus_per_task > 1
    ):
        return request
    wanted = (
        "a core" if on_cpu and request.gpus_per_task == 1 else _count(request.gpus_per_task, "GPU")
    )
    raise ValueError(
        f"A worker needs {wanted} of one host, and no host has that:\n{listing(hosts)}\n"
        "Lower `gpus_per_task`, change `devices`, or add a host."
    )


def deal(request: ResourceRequest, free: Mapping[str, Resources]) -> dict[str, Claim]:
    """Spread the workers over the hosts, in proportion to what each has free."""
    seats = {name: count for name, host in free.items() if (count := _seats(request, host))}
    seats = {name: min(count, request.gangs or count) for name, count in seats.items()}
    if request.limit is None:
        return {name: _claim(request, free[name]) for name in seats}
    total = sum(seats.values())
    parts = {name: divmod(request.limit * count, total) for name, count in seats.items()}
    left = request.limit - sum(whole for whole, _ in parts.values())
    rounded_up = sorted(parts, key=lambda name: (parts[name][0] > 0, -parts[name][1]))[:left]
    workers = {name: whole + (name in rounded_up) for name, (whole, _) in parts.items()}
    return {name: _claim(request.of(n), free[name]) for name, n in workers.items() if n}


def listing(hosts: Mapping[str, Resources]) -> str:
    return "\n".join(
        f"  {name}: {_count(host.cores, 'core')}, {_count(host.gpus, 'GPU')}"
        for name, host in hosts.items()
    )


def _seats(request: ResourceRequest, host: Resources) -> int:
    return host.cores if request.devices == "cpu" else host.gpus // request.gpus_per_task


def _claim(request: ResourceRequest, free: Resources) -> Claim:
    if request.devices == "cpu":
        return Claim(Resources(min(free.cores, request.processes or free.cores), 0), request)
    seats = _seats(request, free)
    gpus = min(seats, request.limit or seats) * request.gpus_per_task
    # The GPUs that are left to others keep their part of the cores.
    return Claim(Resources(free.cores * gpus // free.gpus, gpus), request)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
