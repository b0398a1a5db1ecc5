"""Trials of one program on their way through an epoch's batches, each of which is read once."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.choice import Engine
from manyfit.training.engines.compiled import Compiled
from manyfit.training.engines.steps import Stacked, Steps, trying_to_stack

#: A block of work on one trial, which ends that trial alone if it raises.
Turn = Callable[[Engine], contextlib.AbstractContextManager[None]]


class Member(NamedTuple):
    engine: Engine
    compiled: Compiled
    steps: Steps


class Lap:
    """The members take each stack of batches in turn or, if told so, stacked into one program."""

    def __init__(self, members: Sequence[Member], turn: Turn) -> None:
        self._members, self._turn = members, turn
        self._trains = members[0].steps.phase == "train"
        self._hungry = list(members)
        self._paces: list[float] = []

    @property
    def pace(self) -> float | None:
        """The seconds of one member's step in turn, if enough were seen. The first may compile."""
        return statistics.median(self._paces[1:]) if self._paces[1:] else None

    def run(self, *, stacks: bool) -> None:
        lead = self._members[0]
        epoch = lead.engine.trial.epoch if self._trains else 0
        rest = self._take_stacked(lead.steps.stacks(epoch)) if stacks else None
        for stack in lead.steps.stacks(epoch) if rest is None else rest:
            self._take_in_turn(stack)
            if not self._hungry:
                break

    def _take_stacked(self, stacks: Iterator[Chunk]) -> Iterator[Chunk] | None:
        """Until a member stops, or a batch is short. What is left; None if nothing has changed."""
        all_steps, rest = [member.steps for member in self._members], None
        with trying_to_stack(all_steps):
            stacked, left_over = Stacked(all_steps), []
            for stack in stacks:
                if len(self._staying()) < len(all_steps) or not all_steps[0].is_whole(stack):
                    left_over.append(stack)
                    break
                stacked.run(stack)
            stacked.wait()
            rest = itertools.chain(left_over, stacks)
        if rest is not None:
            stacked.sync()
            for member in self._members if self._trains else ():
                member.engine.note_stacking(len(all_steps))
        return rest

    def _staying(self) -> list[Member]:
        """Between two stacks, where a trial may be told to stop."""
        if not self._trains:
            return self._hungry
        for member in self._hungry:
            member.engine.trial.on_batch()
        return [m for m in self._hungry if not m.engine.trial.model.stop_training]

    def _take_in_turn(self, stack: Chunk) -> None:
        staying = self._staying()
        if len(self._hungry) > 1:
            stack = self._members[0].steps.as_tensors(stack)
        began = time.perf_counter()
        for member in self._hungry:
            if not member.engine.is_gone:
                needs_turn = member.compiled.steps_need_a_turn
                with self._turn(member.engine) if needs_turn else failing(self._turn, member):
                    # Told to stop, Keras takes one more step.
                    last = dataclasses.replace(stack, count=1)
                    member.steps.run(stack if member in staying else last)
        self._paces.append((time.perf_counter() - began) / (stack.count * len(self._hungry)))
        self._hungry = [member for member in staying if not member.engine.is_gone]


@contextlib.contextmanager
def failing(turn: Turn, *members: Member) -> Iterator[None]:
    """An error ends these. A compiled step runs none of the user's code, so needs no turn."""
    try:
        yield
    except Exception:
        for member in members:
            if not member.engine.is_gone:
                with turn(member.engine):
                    raise
