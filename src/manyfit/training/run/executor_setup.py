"""Chooses the workers that a call of `fit` gets, and makes the scheduler for them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator

from manyfit.cluster.allocation import ResourceRequest
from manyfit.devices import Placement
from manyfit.devices.placement import CONTEXT_BYTES
from manyfit.pool import Pool, pool_for
from manyfit.scheduler import Device, Scheduler
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.run.executors import Executor, InlineExecutor, PoolExecutor
from manyfit.training.run.gang_placement import check_for_gangs
from manyfit.training.run.gangs import gangs_in
from manyfit.training.spec.arguments import Arguments

# A trial that is told to stop has this share of its time limit to validate and save, since a long
# trial needs more for that, but no fewer and no more seconds than these.
_GRACE_SHARE = 1 / 4
_SHORTEST_GRACE, _LONGEST_GRACE = 5.0, 120.0


@contextlib.contextmanager
def start_executor(trials: int, given: Arguments) -> Iterator[Executor]:
    """Start the workers for so many trials, and let them go at the end of the block."""
    with contextlib.ExitStack() as stack:
        executor: Executor
        if given.hosts_per_task > 1:
            check_for_gangs(given)
            pool = given.pool or stack.enter_context(_pool_for_gangs(trials, given))
            executor = stack.enter_context(gangs_in(pool, given.hosts_per_task, at_most=trials))
        elif given.processes == 0:
            executor = stack.enter_context(contextlib.closing(InlineExecutor()))
        else:
            is_packed = given.pool is None and given.processes is None and given.per_gpu == "auto"
            pool = given.pool or stack.enter_context(
                _new_pool(given, given.processes, given.per_gpu, at_most=trials)
            )
            executor = stack.enter_context(PoolExecutor(pool, at_most=trials, is_packed=is_packed))
        for slot in range(len(executor.placements)):
            executor.start(slot)
        yield executor


def _pool_for_gangs(trials: int, given: Arguments) -> Pool:
    size = given.hosts_per_task
    gangs = max(1, trials if given.processes is None else min(trials, given.processes // size))
    per_gpu = 1 if given.per_gpu == "auto" else given.per_gpu  # Nothing packs a gang.
    workers = gangs * size
    return _new_pool(given, given.processes and workers, per_gpu, at_most=workers, gangs=gangs)


def _new_pool(
    given: Arguments,
    processes: int | None,
    per_gpu: int | str,
    at_most: int,
    gangs: int | None = None,
) -> Pool:
    where = processes, given.devices, per_gpu, given.gpus_per_task
    return pool_for(ResourceRequest(*where, max(1, at_most), gangs, keras_backend()), given.cluster)


def scheduler_for(executor: Executor, arguments: Arguments, capacity: int) -> Scheduler:
    timeout, budget = arguments.timeout, arguments.time_budget
    return Scheduler(
        [],
        list(devices_of(executor, range(len(executor.placements)))),
        capacity=capacity,
        timeout=timeout,
        ends_at=executor.started_at + (budget or math.inf),
        grace=_grace(timeout or budget, executor),
    )


def devices_of(executor: Executor, among: Iterable[int]) -> Iterator[Device]:
    """Yield the scheduler's devices for these slots of an executor."""
    sharing: dict[Placement, list[int]] = {}
    for slot in among:
        sharing.setdefault(executor.placements[slot], []).append(slot)
    # A device that does not tell its size gets no limits, so any size will do for dividing it.
    largest = max(placement.memory or 0 for placement in executor.placements)
    for placement, slots in sharing.items():
        memory = placement.memory or largest or len(slots)
        is_packed = executor.is_packed and placement.memory is not None
        limit = placement.memory_limit  # A pool may have more workers than there are trials.
        share = memory // len(slots) if limit is None else limit + CONTEXT_BYTES
        yield Device(tuple(slots), memory, None if is_packed else share)


def _grace(timeout: float | None, executor: Executor) -> float:
    """Return the seconds between asking a trial to stop and killing its worker."""
    if timeout is None or isinstance(executor, InlineExecutor):  # The caller is never killed.
        return math.inf
    return min(max(timeout * _GRACE_SHARE, _SHORTEST_GRACE), _LONGEST_GRACE)
