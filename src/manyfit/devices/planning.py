"""Turns what the user asked for into one placement for each worker."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from manyfit.devices.capacity import UNBOUNDED, gpu_capacity, host_capacity, is_mostly_held
from manyfit.devices.frameworks import cpu_builds, tell_of_cpu_build
from manyfit.devices.gpus import Devices, chosen_gpus
from manyfit.devices.nvml import Gpu
from manyfit.devices.placement import CONTEXT_BYTES, Placement
from manyfit.system.process.usage import usable_cores

#: Past this, more processes on a GPU only wait for each other.
_MOST_PACKED = 8


class HostShare(NamedTuple):
    """The cores and GPUs that a cluster has granted on one host."""

    cores: int
    uuids: tuple[str, ...]


class _GpuGroup(NamedTuple):
    """The GPUs that a worker gets together."""

    devices: tuple[str, ...]
    uuids: tuple[str, ...]
    memory: int | None
    capacity: int
    why: str
    """Why there is no more room, as sentences."""


def plan(
    processes: int | None = None,
    devices: Devices = None,
    per_gpu: int | str = 1,
    gpus_per_task: int = 1,
    *,
    at_most: int | None = None,
    may_pack: bool = False,
    share: HostShare | None = None,
    backend: str | None = None,
) -> list[Placement]:
    """Place the workers. `at_most` caps their number, which leaves each more threads.

    A caller that packs by measurement passes `may_pack`. For `per_gpu="auto"` it gets the most
    workers that it may ever use, and sets their memory limits itself.

    A caller whose workers compute with Keras passes its `backend`. Unless GPUs were asked for, a
    build of it without CUDA gets the workers of a machine without GPUs.
    """
    sharing, size = checked_counts(processes, per_gpu, gpus_per_task, may_pack=may_pack)
    packs = isinstance(per_gpu, str)
    most = UNBOUNDED if at_most is None else max(1, at_most)

    gpus = chosen_gpus(devices, None if share is None else share.uuids)
    lacking = cpu_builds() if gpus and devices is None and size == 1 else frozenset()
    if backend is not None and backend in lacking:
        tell_of_cpu_build(backend)
        gpus = {}
    groups = _group(_with_room(gpus, named=devices is not None), size)
    cores = usable_cores() if share is None else share.cores
    if not groups:
        count = min(processes, most) if processes else _fit_host(min(cores, most), at_least=1)
        return [Placement(("cpu",), _threads(cores, count), cpu_builds=lacking)] * count
    if processes:
        assigned = _assign_exactly(groups, min(processes, most))
    elif packs:
        assigned = _assign_packed(groups, cores, most)
    else:
        assigned = _assign_per_gpu(groups, sharing, most)
    limits = {group: None if packs else _limit(group, n) for group, n in Counter(assigned).items()}
    threads = _threads(cores, len(assigned))
    return [
        Placement(g.devices, threads, g.uuids, g.memory, limits[g], cpu_builds=lacking)
        for g in assigned
    ]


def checked_counts(
    processes: int | None, per_gpu: int | str, gpus_per_task: int, *, may_pack: bool
) -> tuple[int, int]:
    """Check the counts, and return the most workers on a GPU and the GPUs of each worker."""
    if processes is not None and operator.index(processes) < 1:
        raise ValueError("Number of processes must be at least 1")
    packs = isinstance(per_gpu, str) and per_gpu == "auto"
    if packs and not may_pack:
        raise ValueError(
            "`per_gpu` must be a whole number for a `Pool`, which cannot measure a task or run it "
            'again. Only `fit` takes "auto".'
        )
    sharing = _MOST_PACKED if packs else _positive("per_gpu", per_gpu)
    return sharing, _positive("gpus_per_task", gpus_per_task)


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"`{name}` must be a whole number from 1 up, not {value!r}.")
    return operator.index(value)


def _threads(cores: int, workers: int) -> int:
    # Equal shares, even if a core stays idle: the number of threads can change a float sum.
    return max(1, cores // workers)


def _with_room(gpus: dict[str, Gpu], *, named: bool) -> dict[str, Gpu]:
    """Return the GPUs that admit a worker. Raise if one that the user named does not."""
    full = {name: _why(name, gpu) for name, gpu in gpus.items() if not gpu_capacity(gpu).workers}
    if full and (named or len(full) == len(gpus)):
        lines = [*full.values(), 'To run without a GPU, pass devices="cpu".']
        raise RuntimeError("\n".join(["There is no room for a worker.", *lines]))
    for name, gpu in gpus.items():
        if name in full:
            _warn(f"{full[name]} It is not used.")
        elif is_mostly_held(gpu):
            _warn(f"{_why(name, gpu)} Only the free memory is planned with.")
    return {name: gpu for name, gpu in gpus.items() if name not in full}


def _why(name: str, gpu: Gpu) -> str:
    capacity = gpu_capacity(gpu)
    return f"{name} ({gpu.name}) {capacity.reason}. {capacity.remedy}"


def _group(gpus: dict[str, Gpu], size: int) -> list[_GpuGroup]:
    if size > 1 and len(gpus) < size:
        raise ValueError(
            f"gpus_per_task={size} needs {size} GPUs, and this pool has {len(gpus)}. "
            + ("Lower it, or name more in `devices`." if gpus else "Without GPUs, leave it out.")
        )
    if size > 1 and any(gpu.uuid.startswith("MIG-") for gpu in gpus.values()):
        raise ValueError(
            f"gpus_per_task={size} cannot work on MIG instances, since CUDA gives a process only "
            "one. Name whole GPUs in `devices`."
        )
    groups = []
    for start in range(0, len(gpus) - size + 1, size):
        names = tuple(gpus)[start : start + size]
        free = [free for name in names if (free := gpus[name].free) is not None]
        capacity, tightest = min((gpu_capacity(gpus[name]).workers, name) for name in names)
        uuids = tuple(gpus[name].uuid for name in names)
        memory = min(free) if len(free) == size else None
        groups.append(_GpuGroup(names, uuids, memory, capacity, _why(tightest, gpus[tightest])))
    return groups


def _assign_exactly(groups: Sequence[_GpuGroup], count: int) -> list[_GpuGroup]:
    """Return the GPUs of exactly `count` workers, or raise if there is no room for them."""
    assigned = _round_robin(groups, [group.capacity for group in groups], count)
    if len(assigned) < count:
        lines = [f"There is room for {len(assigned)} of the {count} workers."]
        lines += [group.why for group in groups]
        raise RuntimeError("\n".join([*lines, 'Lower `processes`, or pass devices="cpu".']))
    return assigned


def _assign_per_gpu(groups: Sequence[_GpuGroup], per_gpu: int, most: int) -> list[_GpuGroup]:
    """Return the GPUs of `per_gpu` workers on each GPU, or of as many as have room."""
    assigned = _round_robin(groups, [min(group.capacity, per_gpu) for group in groups], most)
    for group in groups:
        if group.capacity < per_gpu and len(assigned) < most:
            _warn(f"{group.why} It gets {group.capacity} of the {per_gpu} workers of `per_gpu`.")
    return assigned


def _assign_packed(groups: Sequence[_GpuGroup], cores: int, most: int) -> list[_GpuGroup]:
    """Return the GPUs of as many workers as a caller that packs by measurement may use."""
    capacities = [
        1 if group.memory is None else min(group.capacity, _MOST_PACKED) for group in groups
    ]
    count = min(sum(capacities), max(cores, len(groups)), most)
    return _round_robin(groups, capacities, _fit_host(count, at_least=len(groups)))


def _round_robin(
    groups: Sequence[_GpuGroup], capacities: Sequence[int], count: int
) -> list[_GpuGroup]:
    """Assign up to `count` workers, in rounds of one for each group that has room left."""

    rounds = (
        group
        for taken in range(max(capacities))
        for group, capacity in zip(groups, capacities, strict=True)
        if taken < capacity
    )
    return list(itertools.islice(rounds, count))


def _fit_host(count: int, *, at_least: int) -> int:
    """Cut a number of workers that the user has not chosen to what the host's memory holds."""
    if count <= at_least:
        return count
    capacity = host_capacity()
    fitting = max(at_least, capacity.workers)
    if fitting < count:
        workers = "1 worker" if fitting == 1 else f"{fitting} workers"
        _warn(f"Using {workers} instead of {count}: {capacity.reason}. {capacity.remedy}")
    return min(count, fitting)


def _limit(group: _GpuGroup, workers: int) -> int | None:
    """Return the memory limit of each of the workers that share a group of GPUs."""
    if workers == 1:
        return None
    if group.memory is None:
        _warn(
            f"The driver does not tell the memory of {', '.join(group.devices)}, so its {workers} "
            "workers get no limit. Each takes what it needs, and one can crowd out the others."
        )
        return None
    return group.memory // workers - CONTEXT_BYTES


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)
