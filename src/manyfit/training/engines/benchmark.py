"""Measures whether a group is faster as one stacked program, on real batches that are undone."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from manyfit.devices.gpus import visible_gpus
from manyfit.system import timings
from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import chunked
from manyfit.training.compat.keras_api import BACKEND, is_on_a_gpu, keras
from manyfit.training.engines.base import Trainable
from manyfit.training.engines.group_size import worth_benchmarking_stacking
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.stacked_steps import StackedSteps, shape_of, trying_to_stack
from manyfit.training.engines.undoing import restore, states_of

#: A smaller gain may be noise.
_MARGIN = 1.15
#: The fastest round counts, since the first may compile.
_ROUNDS = 3
_STEPS_OF_A_ROUND = 16


class Timing(NamedTuple):
    #: The seconds of one model's step, and of a step of the whole stack.
    alone: float
    stacked: float
    #: Whether both ways left every variable and generator the same, to the bit.
    is_exact: bool

    def favours_stacking(self, group_size: int, *, on_a_gpu: bool) -> bool:
        # On a CPU, groups must not show in a result. A GPU rounds differently in each run anyway.
        return (self.is_exact or on_a_gpu) and self.stacked * _MARGIN < self.alone * group_size


class StackingBenchmark:
    """Decides once for each program and width, from a timing that this machine remembers."""

    def __init__(self) -> None:
        #: None stands for a group that cannot be stacked.
        self._timings: dict[tuple[object, ...], Timing | None] = {}

    def stacking_pays(self, runners: Sequence[Runner]) -> bool:
        """Tell whether a group should take these steps stacked. Call this outside of any scope."""
        owner, steps, size = runners[0].owner, runners[0].steps, len(runners)
        assert steps.usual is not None
        # A validation leaves only sums, whose bits could agree by chance.
        if steps.phase == "test" and not (owner.largest_stack > 1 or is_on_a_gpu()):
            return False
        key = "stacking", steps.usual.trace.fingerprint, *shape_of([r.steps for r in runners])
        if key not in self._timings:
            if not worth_benchmarking_stacking(owner, steps, size):
                return False
            self._timings[key] = _recall_or_measure((*key, *_setting()), runners)
        timing = self._timings[key]
        return timing is not None and timing.favours_stacking(size, on_a_gpu=is_on_a_gpu())


def measure(runners: Sequence[Runner]) -> Timing | None:
    """Time both ways, and leave the trials as they were. Return None if they cannot be stacked."""
    trials, all_steps = [r.trial for r in runners], [r.steps for r in runners]
    all_traced = [steps.usual for steps in all_steps if steps.usual]
    length = all_traced[0].length
    # A sample, since reading a pipeline would move it on.
    chunk = next(
        chunked([all_steps[0].source.samples()[0]] * min(length, _STEPS_OF_A_ROUND), length)
    )
    leaves, chunks = chunk.window(0, length), [chunk] * len(runners)

    def one_by_one() -> float:
        seconds = 0.0
        for trial, (trace, _, program) in zip(trials, all_traced, strict=True):
            with trial.global_state.entered():
                run = functools.partial(trace.run, program, leaves, chunk.count)
                seconds += _timed(run, trace.wait)
        return seconds / len(runners)

    def shortest_stacked_pass() -> None:
        stacked = StackedSteps(all_steps)
        stacked.run(chunks, chunk.count)
        stacked.sync()

    with _undone(trials), trying_to_stack(all_steps):
        stacked = StackedSteps(all_steps)
        # The two alternate, so that a slow spell of the machine falls on both.
        rounds = [
            (_timed(lambda: stacked.run(chunks, chunk.count), stacked.wait), one_by_one())
            for _ in range(_ROUNDS)
        ]
        together, alone = (min(seconds) for seconds in zip(*rounds, strict=True))
        outcome = _digests_of(trials)
        stacked.sync()
        is_exact = _digests_of(trials) == outcome
        setting_up = max(_timed(shortest_stacked_pass, all_traced[0].trace.wait) - together, 0.0)
        together = together / chunk.count + setting_up / all_steps[0].source.steps_per_epoch
        return Timing(alone / chunk.count, together, is_exact)
    return None


def _recall_or_measure(key: tuple[object, ...], runners: Sequence[Runner]) -> Timing | None:
    match timings.recall(key):
        case [alone, stacked, is_exact]:
            return Timing(alone, stacked, bool(is_exact))
    with spending("compiling"):
        timing = measure(runners)
    if timing is not None:
        timings.remember(key, [*map(float, timing)])
    return timing


def _setting() -> tuple[object, ...]:
    """Return what a timing depends on, beside the program and the processor."""
    versions = keras.__version__, BACKEND, str(sys.modules[BACKEND].__version__)
    variables = [os.environ.get(name) for name in ("XLA_FLAGS", "OMP_NUM_THREADS")]
    return *versions, variables, [gpu.name for gpu in visible_gpus()]


def _timed(run: Callable[[], object], wait: Callable[[], None]) -> float:
    began = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - began


def _digests_of(trials: Sequence[Trainable]) -> list[bytes]:
    """Copy one trial's state at a time."""
    return [states_of([trial])[0].digest() for trial in trials]


@contextlib.contextmanager
def _undone(trials: Sequence[Trainable]) -> Iterator[None]:
    states = states_of(trials)
    try:
        yield
    finally:
        restore(trials, states)
