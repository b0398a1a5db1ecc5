"""Takes the trials of one program through an epoch's batches, each of which is read once."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.base import Control
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.stacked_steps import StackedSteps, trying_to_stack
from manyfit.training.engines.undoing import restore, states_of


class GroupLoop:
    """Has the trials take each chunk one by one or, if told so, stacked into one program."""

    def __init__(self, runners: Sequence[Runner], control: Control[Any]) -> None:
        self._runners, self._control = runners, control
        self._leader = runners[0]
        #: The runners that have neither stopped nor failed.
        self._running = list(runners)

    def run(self, *, stacks: bool) -> None:
        is_alone = len(self._runners) == 1  # Then its data may be its own, and need its scope too.
        with self._control.scope(self._leader.trial) if is_alone else contextlib.nullcontext():
            chunks = self._read()
            self._each(Runner.begin)
            rest = self._take_stacked(chunks) if stacks else chunks
            for chunk in rest or self._read():
                if len(self._running) > 1:
                    chunk = self._leader.steps.uploaded(chunk)
                self._take_one_by_one(chunk)
                if not self._running:
                    break

    def _read(self) -> Iterator[Chunk]:
        leader = self._leader
        for follower in self._runners[1:]:
            follower.steps.source.follow(leader.steps.source, leader.epoch)
        return leader.chunks(lambda step: self._each(lambda runner: runner.announce(step)))

    def _take_one_by_one(self, chunk: Chunk) -> None:
        self._each(lambda runner: runner.take(chunk, self._control.between_steps), chunk)

    def _each(self, act: Callable[[Runner], None], chunk: Chunk | None = None) -> None:
        control = self._control
        for runner in self._running:
            if control.is_live(runner.trial):
                needs_scope = runner.may_run_python(chunk)
                guard = failing_together([runner], control)
                with control.scope(runner.trial) if needs_scope else guard:
                    act(runner)
        self._running = [r for r in self._running if control.is_live(r.trial) and not r.has_ended]

    def _take_stacked(self, chunks: Iterator[Chunk]) -> Iterator[Chunk] | None:
        """Take chunks until one of them needs the trials apart, and return the other chunks.

        Return None if the epoch has to be read again. Every model is then as it was.
        """
        all_steps, count, rest = [runner.steps for runner in self._runners], 0, None
        with trying_to_stack(all_steps):
            stacked, left_over = StackedSteps(all_steps), []
            for chunk in chunks:
                if not self._can_stack(chunk, count):
                    left_over.append(chunk)
                    break
                stacked.run(chunk)
                count += chunk.count
            stacked.wait()
            rest = itertools.chain(left_over, chunks)
        if rest is None or not self._keep(stacked):
            return None
        self._each(lambda runner: runner.on_stacked(count, len(all_steps)))
        return rest

    def _can_stack(self, chunk: Chunk, taken: int) -> bool:
        for runner in self._runners:
            if runner.is_training:
                self._control.between_steps(runner.trial)
            if runner.is_stopped or runner.steps.hooks.steps_allowed() <= taken + chunk.count:
                return False
        return self._leader.steps.is_usual(chunk)

    def _keep(self, stacked: StackedSteps) -> bool:
        """Give the models their state, unless one should have halted at some step of the stack."""
        halting = [runner.trial.model for runner in self._runners if runner.steps.hooks.halt]
        trials = [runner.trial for runner in self._runners]
        states = states_of(trials) if halting else []
        stacked.sync()
        if all(math.isfinite(model.get_metrics_result().get("loss", 0)) for model in halting):
            return True
        restore(trials, states)
        return False


@contextlib.contextmanager
def failing_together(runners: Sequence[Runner], control: Control[Any]) -> Iterator[None]:
    """End these trials on an error. A compiled step runs no Python of theirs, so needs no scope."""
    try:
        yield
    except Exception:
        for runner in runners:
            if control.is_live(runner.trial):
                with control.scope(runner.trial):
                    raise
