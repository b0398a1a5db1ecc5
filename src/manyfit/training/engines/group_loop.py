"""Takes the trials of one program through an epoch's batches, each of which is read once."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from manyfit.training.batches.base import Chunk
from manyfit.training.engines.base import Control, Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.steps import StackedSteps, Steps, trying_to_stack


class Runner(NamedTuple):
    """One trial of a group, with the steps that it takes now."""

    compiled: CompiledTrial
    steps: Steps

    @property
    def trial(self) -> Trainable:
        return self.compiled.trial


class GroupLoop:
    """Has the trials take each chunk one by one or, if told so, stacked into one program."""

    def __init__(self, runners: Sequence[Runner], control: Control[Any]) -> None:
        self._runners, self._control = runners, control
        self._is_training = runners[0].steps.phase == "train"
        #: The runners that have neither stopped nor failed.
        self._running = list(runners)

    def run(self, *, stacks: bool) -> None:
        first = self._runners[0]
        epoch = first.trial.epoch if self._is_training else 0
        rest = self._take_stacked(first.steps.chunks(epoch)) if stacks else None
        for chunk in first.steps.chunks(epoch) if rest is None else rest:
            self._take_one_by_one(chunk)
            if not self._running:
                break

    def _take_stacked(self, chunks: Iterator[Chunk]) -> Iterator[Chunk] | None:
        """Take chunks until a trial stops or a batch is short, and return the other chunks.

        Return None if the stack has failed, which leaves every model as it was.
        """
        all_steps, rest = [runner.steps for runner in self._runners], None
        with trying_to_stack(all_steps):
            stacked, left_over = StackedSteps(all_steps), []
            for chunk in chunks:
                if len(self._going_on()) < len(all_steps) or not all_steps[0].is_whole(chunk):
                    left_over.append(chunk)
                    break
                stacked.run(chunk)
            stacked.wait()
            rest = itertools.chain(left_over, chunks)
        if rest is not None:
            stacked.sync()
            for compiled, _ in self._runners if self._is_training else ():
                compiled.largest_stack = max(compiled.largest_stack, len(all_steps))
        return rest

    def _take_one_by_one(self, chunk: Chunk) -> None:
        going_on, control = self._going_on(), self._control
        if len(self._running) > 1:
            chunk = self._runners[0].steps.as_tensors(chunk)
        for runner in self._running:
            if not control.is_live(runner.trial):
                continue
            needs_scope = runner.compiled.steps_need_scope
            with (
                control.scope(runner.trial) if needs_scope else failing_together([runner], control)
            ):
                # Told to stop, Keras takes one more step.
                runner.steps.run(
                    chunk if runner in going_on else dataclasses.replace(chunk, count=1)
                )
        self._running = [runner for runner in going_on if control.is_live(runner.trial)]

    def _going_on(self) -> list[Runner]:
        """Let the trials be stopped between two chunks, and return those that are not."""
        if not self._is_training:
            return self._running
        for runner in self._running:
            self._control.between_steps(runner.trial)
        return [runner for runner in self._running if not runner.trial.model.stop_training]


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
