"""Measures whether a group is faster as one stacked program, on real batches that are undone."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from manyfit.devices.gpus import visible_gpus
from manyfit.system import timings
from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import chunked
from manyfit.training.compat.keras_api import BACKEND, is_on_a_gpu, keras
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.base import Trainable
from manyfit.training.engines.runner import Owner, Runner
from manyfit.training.engines.stacked_steps import StackedSteps, shape_of, trying_to_stack
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import StackShape
from manyfit.training.engines.undoing import inside, restore, states_of

#: A smaller gain may be noise.
_MARGIN = 1.15
#: The fastest round counts, since the first may compile.
_ROUNDS = 3
_STEPS_OF_A_ROUND = 16
#: A model with more bytes of variables keeps a CPU busy with its own arithmetic.
MOST_STATE_TO_STACK = 8 << 20
#: On a GPU, a group that has shrunk gets a narrower stack if it has so many seconds ahead.
_SECONDS_TO_NARROW = 10

Member = tuple[Owner, Steps]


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
        #: For each program, the timings by width. None stands for a stack that has failed.
        self._timings: defaultdict[object, dict[int, Timing | None]] = defaultdict(dict)

    def stack_for(self, runners: Sequence[Runner]) -> StackShape | None:
        """Return the stack in which a group should take these steps, if it should."""
        owner, shape = runners[0].owner, shape_of([runner.steps for runner in runners])
        if runners[0].is_training:
            return self._stack_that_pays([(r.owner, r.steps) for r in runners], shape)
        if (width := owner.stack_width) is None:
            return None  # A validation leaves only sums, whose bits could agree by chance.
        if is_on_a_gpu():
            return shape._replace(width=max(width, shape.width))
        return self._stack_that_pays([(r.owner, r.steps) for r in runners], shape)

    def rehearse(
        self, owner: Owner, steps: Steps, size: int, *, own_batches: bool
    ) -> StackShape | None:
        """Return the stack that a group would train in, from copies of its first member."""
        shape = shape_of([steps] * size)._replace(has_own_batches=own_batches)
        return self._stack_that_pays([(owner, steps)] * size, shape)

    def _stack_that_pays(self, members: Sequence[Member], shape: StackShape) -> StackShape | None:
        (owner, steps), size = members[0], len(members)
        assert steps.usual is not None
        program = steps.usual.trace.fingerprint, shape._replace(width=0)
        known = self._timings[program]
        width = min((known_width for known_width in known if known_width >= shape.width), default=0)
        is_new = width != shape.width and is_worth_trying(owner, steps, size)
        if is_new and width and is_on_a_gpu():  # A wider stack takes little longer there.
            wider = known[width]
            has_won = wider and wider.favours_stacking(width, on_a_gpu=True)
            seconds = wider.stacked * _steps_left(owner, steps) if wider and has_won else 0
            is_new = seconds > _SECONDS_TO_NARROW
        if is_new:
            # A GPU's stack is not compared bit by bit, so one model can stand for all.
            tried = [members[0]] * size if is_on_a_gpu() else members
            key, width = ("stacking", *program, shape.width, *_setting()), shape.width
            known[width] = _recall_or_measure(key, tried, shape)
        timing = known.get(width)
        pays = timing and timing.favours_stacking(size, on_a_gpu=is_on_a_gpu())
        return shape._replace(width=width) if pays else None


def is_worth_trying(owner: Owner, steps: Steps, group_size: int) -> bool:
    """Tell whether enough steps remain to repay compiling and timing a stacked program."""
    models = group_size + owner.circumstances.similar_waiting
    needed = owner.tuning.steps_to_try_stacking["gpu" if is_on_a_gpu() else BACKEND]
    if models * _steps_left(owner, steps) < needed or steps.why_not_stacked:
        return False
    is_small = is_on_a_gpu() or state_bytes(owner.trial) <= MOST_STATE_TO_STACK
    return is_small and steps.usual is not None and steps.usual.trace.suits_stacking


def state_bytes(trial: Trainable) -> int:
    return 1 + sum(4 * int(math.prod(variable.shape)) for variable in variables_of(trial.model))


def measure(members: Sequence[Member], shape: StackShape) -> Timing | None:
    """Time both ways, and leave the trials as they were. Return None if they cannot be stacked."""
    all_steps, distinct = [steps for _, steps in members], list(dict.fromkeys(members))
    trials = [owner.trial for owner, _ in distinct]
    all_traced = [steps.usual for _, steps in distinct if steps.usual]
    length = all_traced[0].length
    # A sample, since reading a pipeline would move it on.
    chunk = next(
        chunked([all_steps[0].source.samples()[0]] * min(length, _STEPS_OF_A_ROUND), length)
    )
    chunk = all_steps[0].uploaded(chunk)
    leaves, chunks = chunk.window(0, length), [chunk] * len(members)

    def one_by_one() -> float:
        seconds = 0.0
        for trial, (trace, _, program) in zip(trials, all_traced, strict=True):
            with inside(trial.global_state):
                run = functools.partial(trace.run, program, leaves, chunk.count)
                seconds += _timed(run, trace.wait)
        return seconds / len(trials)

    def shortest_stacked_pass() -> None:
        stacked = StackedSteps(all_steps, shape)
        stacked.run(chunks, chunk.count)
        stacked.sync()

    with _undone(trials), trying_to_stack(all_steps):
        stacked = StackedSteps(all_steps, shape)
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


def _steps_left(owner: Owner, steps: Steps) -> int:
    trial = owner.trial
    # A member of a population has no end, and is taken to have come half of its way.
    epochs: int = trial.epoch + 1 if trial.is_held else trial.options["epochs"] - trial.epoch
    return epochs * steps.source.steps_per_epoch


def _recall_or_measure(
    key: tuple[object, ...], members: Sequence[Member], shape: StackShape
) -> Timing | None:
    match timings.recall(key):
        case [alone, stacked, is_exact]:
            return Timing(alone, stacked, bool(is_exact))
    with spending("compiling"):
        timing = measure(members, shape)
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
