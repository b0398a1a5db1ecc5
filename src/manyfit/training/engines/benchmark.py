"""Two ways to take the same steps, timed on real batches and then undone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import to_numpy
from manyfit.training.compat.model_state import assign, variables_of
from manyfit.training.engines.group_pass import Member
from manyfit.training.engines.steps import Stacked, trying_to_stack
from manyfit.training.engines.stock import fit_rows
from manyfit.training.engines.tracing import Unsupported
from manyfit.training.trainer.live_trial import LiveTrial

# The fastest counts. The first may compile.
_ROUNDS = 3
_STEPS_OF_A_STACKED_ROUND = 16


class Timing(NamedTuple):
    #: The seconds of one model's step on the compiled engine.
    pace: float
    #: Those of a step of the other way: of the whole stack, or of stock Keras.
    rival: float
    #: Whether the two were seen to leave every variable and generator the same, to the bit.
    is_exact: bool = False


def against_stacking(members: Sequence[Member]) -> Timing | None:
    """None where they cannot be stacked. It must be nobody's turn."""
    trials, all_steps = [m.engine.trial for m in members], [m.steps for m in members]
    stack = next(all_steps[0].stacks(0))
    stack = dataclasses.replace(stack, count=min(stack.count, _STEPS_OF_A_STACKED_ROUND))

    def in_turn() -> float:
        seconds = 0.0
        for trial, steps in zip(trials, all_steps, strict=True):
            with trial.global_state.entered():
                seconds += _timed(functools.partial(steps.run, stack), steps.wait)
                steps.sync()
        return seconds / len(members)

    def shortest_lap() -> None:
        stacked = Stacked(all_steps)
        stacked.run(stack)
        stacked.sync()

    with _undone(trials), trying_to_stack(all_steps):
        stacked = Stacked(all_steps)
        # By turns, so that a slow spell of the machine falls on both.
        rounds = [
            (_timed(lambda: stacked.run(stack), stacked.wait), in_turn()) for _ in range(_ROUNDS)
        ]
        rival, pace = (min(seconds) for seconds in zip(*rounds, strict=True))
        outcome = _outcome(trials)
        stacked.sync()
        is_exact = _outcome(trials) == outcome
        setting_up = max(_timed(shortest_lap, all_steps[0].wait) - rival, 0.0)
        rival = rival / stack.count + setting_up / all_steps[0].in_an_epoch
        return Timing(pace / stack.count, rival, is_exact)
    return None


def against_keras(member: Member, stacks: int) -> Timing | None:
    """On the first so many stacks of an epoch, whose gathering counts. It must be nobody's turn."""
    trial, steps, feed = member.engine.trial, member.steps, member.steps.feed
    rows = feed.rows_of(0)
    if not (count := min(stacks * steps.length, len(rows) // feed.batch_size)):
        return None

    def compiled() -> None:
        trial.model.reset_metrics()
        for stack in itertools.islice(filter(steps.is_whole, steps.stacks(0)), stacks):
            steps.run(stack)
        steps.wait()
        steps.sync()

    def pace_of(way: Callable[[], None]) -> float:
        with _undone([trial]), trial.global_state.entered():
            return min(_timed(way, steps.wait) for _ in range(_ROUNDS)) / count

    def stock() -> None:
        try:
            fit_rows(trial, feed, rows[: count * feed.batch_size])
        except Exception as error:  # It may lack the memory.
            raise Unsupported from error

    with contextlib.suppress(Unsupported):
        return Timing(pace_of(compiled), pace_of(stock))
    return None


def _timed(run: Callable[[], None], wait: Callable[[], None]) -> float:
    began = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - began


def _state_of(trial: LiveTrial) -> list[Any]:
    return [*variables_of(trial.model), *trial.model.metrics_variables]


def _outcome(trials: Sequence[LiveTrial]) -> bytes:
    digest = hashlib.sha256()
    for trial in trials:
        with trial.global_state.entered():
            digest.update(RandomState.capture().digest())
            for variable in _state_of(trial):
                digest.update(to_numpy(variable).tobytes())
    return digest.digest()


@contextlib.contextmanager
def _undone(trials: Sequence[LiveTrial]) -> Iterator[None]:
    before = []
    for trial in trials:
        with trial.global_state.entered():
            before.append(([*map(to_numpy, _state_of(trial))], RandomState.capture()))
    try:
        yield
    finally:
        for trial, (values, randomness) in zip(trials, before, strict=True):
            with trial.global_state.entered():
                assign(_state_of(trial), values)
                randomness.install()
