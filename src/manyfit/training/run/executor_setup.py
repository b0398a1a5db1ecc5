"""Which workers a call of `fit` gets, and the scheduler for them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator

from manyfit.devices import Placement
from manyfit.devices.placement import CONTEXT_BYTES
from manyfit.pool import Pool
from manyfit.scheduler import Device, Scheduler
from manyfit.training.run.executors import Executor, InlineExecutor, PoolExecutor
from manyfit.training.run.gang_placement import check_for_gangs
from manyfit.training.run.gangs import gangs_in
from manyfit.training.spec.arguments import Arguments


@contextlib.contextmanager
def start_executor(trials: int, arguments: Arguments) -> Iterator[Executor]:
    pool, processes, devices = arguments.pool, arguments.processes, arguments.devices
    per_gpu, gpus_per_task, cluster = arguments.per_gpu, arguments.gpus_per_task, arguments.cluster
    if arguments.hosts_per_task > 1:
        with _hire_gangs(trials, arguments) as gangs:
            yield gangs
        return
    if processes == 0:
        with contextlib.closing(InlineExecutor()) as inline:
            yield inline
        return
    is_packed = pool is None and processes is None and per_gpu == "auto"
    with contextlib.ExitStack() as stack:
        if pool is None:
            pool = stack.enter_context(
                Pool._for_trials(trials, processes, devices, per_gpu, gpus_per_task, cluster)
            )
        executor = stack.enter_context(PoolExecutor(pool, at_most=trials, is_packed=is_packed))
        yield _started(executor)


@contextlib.contextmanager
def _hire_gangs(trials: int, given: Arguments) -> Iterator[Executor]:
    check_for_gangs(given)
    pool, size = given.pool, given.hosts_per_task
    with contextlib.ExitStack() as stack:
        if pool is None:
            count = max(
                1, trials if given.processes is None else min(trials, given.processes // size)
            )
            per_gpu = 1 if given.per_gpu == "auto" else given.per_gpu  # Nothing packs a gang.
            where = given.devices, per_gpu, given.gpus_per_task, given.cluster
            workers = count * size
            pool = stack.enter_context(
                Pool._for_trials(workers, given.processes and workers, *where, gangs=count)
            )
        yield _started(stack.enter_context(gangs_in(pool, size, at_most=trials)))


def _started(executor: Executor) -> Executor:
    for slot in range(len(executor.placements)):
        executor.start(slot)
    return executor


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
    sharing: dict[Placement, list[int]] = {}
    for slot in among:
        sharing.setdefault(executor.placements[slot], []).append(slot)
    # One that does not tell its size gets no limits, so any size will do for dividing it.
    largest = max(placement.memory or 0 for placement in executor.placements)
    for placement, slots in sharing.items():
        memory = placement.memory or largest or len(slots)
        is_packed = executor.is_packed and placement.memory is not None
        limit = placement.memory_limit  # A pool may have more workers than there are trials.
        share = memory // len(slots) if limit is None else limit + CONTEXT_BYTES
        yield Device(tuple(slots), memory, None if is_packed else share)


def _grace(timeout: float | None, executor: Executor) -> float:
    """The time to validate and save after a `timeout`, of which a long trial needs more."""
    if timeout is None or isinstance(executor, InlineExecutor):  # The caller is never killed.
        return math.inf
    return min(max(timeout / 4, 5.0), 120.0)
