"""Takes the trials of one program through an epoch's batches, each of which is read once."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import methodcaller
from typing import Any, cast

from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.base import Control
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.stacked_steps import StackedSteps, trying_to_stack
from manyfit.training.engines.tracing import StackShape
from manyfit.training.engines.undoing import restore, states_of


class GroupLoop:
    """Has the trials take each chunk one by one or, given a shape, stacked into one program."""

    def __init__(self, runners: Sequence[Runner], control: Control[Any]) -> None:
        self._runners, self._control = runners, control
        #: The runners that have the same batches, as those of one fold have. The first one reads.
        self._teams = _teams_of(runners)

    def run(self, shape: StackShape | None) -> None:
        is_alone = len(self._runners) == 1  # Then its data may be its own, and need its scope too.
        with self._control.scope(self._runners[0].trial) if is_alone else contextlib.nullcontext():
            readers = self._read()
            self._each(self._runners, Runner.begin)
            rests = self._take_stacked(readers, shape) if shape else readers
            for team, chunks in zip(self._teams, rests or self._read(), strict=True):
                self._take_one_by_one(team, chunks)
        for runner in self._runners if len(self._teams) > 1 else ():
            runner.steps.together = "on its own rows in"

    def _read(self) -> list[Iterator[Chunk]]:
        return [*map(self._read_for, self._teams)]

    def _read_for(self, team: list[Runner]) -> Iterator[Chunk]:
        leader = team[0]
        for follower in team[1:]:
            follower.steps.source.follow(leader.steps.source, leader.epoch)
        return leader.chunks(lambda step: self._each(team, lambda runner: runner.announce(step)))

    def _take_one_by_one(self, team: list[Runner], chunks: Iterator[Chunk]) -> None:
        for chunk in chunks:
            if len(self._running(team)) > 1:
                chunk = team[0].steps.uploaded(chunk)
            self._each(team, methodcaller("take", chunk, self._control.between_steps), chunk)
            if not self._running(team):
                break

    def _running(self, runners: Sequence[Runner]) -> list[Runner]:
        """Return those that have neither stopped nor failed."""
        return [r for r in runners if self._control.is_live(r.trial) and not r.has_ended]

    def _each(
        self, runners: Sequence[Runner], act: Callable[[Runner], None], chunk: Chunk | None = None
    ) -> None:
        control = self._control
        for runner in self._running(runners):
            if control.is_live(runner.trial):
                needs_scope = runner.may_run_python(chunk)
                guard = failing_together([runner], control)
                with control.scope(runner.trial) if needs_scope else guard:
                    act(runner)

    def _take_stacked(
        self, readers: list[Iterator[Chunk]], shape: StackShape
    ) -> list[Iterator[Chunk]] | None:
        """Take chunks until one of them needs the trials apart, and return the other chunks.

        Return None if the epoch has to be read again. Every model is then as it was.
        """
        all_steps, count, rests = [runner.steps for runner in self._runners], 0, None
        team_of = {runner: n for n, team in enumerate(self._teams) for runner in team}
        with trying_to_stack(all_steps):
            stacked, are_in_step = StackedSteps(all_steps, shape), True
            while are_in_step:
                chunks = [next(reader, None) for reader in readers]
                if common := self._steps_to_stack(chunks, count):
                    stacked.run([cast(Chunk, chunks[team_of[r]]) for r in self._runners], common)
                count += common
                left = [
                    [c.part(common, c.count) if common else c] if c and c.count > common else []
                    for c in chunks
                ]
                are_in_step = common > 0 and not any(left)
            stacked.wait()
            rests = [*map(itertools.chain, left, readers)]
        if rests is None or not self._keep(stacked):
            return None
        self._each(self._runners, lambda runner: runner.on_stacked(count, len(all_steps), shape))
        return list(rests)

    def _steps_to_stack(self, chunks: Sequence[Chunk | None], taken: int) -> int:
        """Return how many batches of each team's next chunk a stack can take."""
        is_usual = self._runners[0].steps.is_usual
        count = min(chunk.count if chunk and is_usual(chunk) else 0 for chunk in chunks)
        for runner in self._runners if count else ():
            if runner.is_training:
                self._control.between_steps(runner.trial)
            if runner.is_stopped or runner.steps.hooks.steps_allowed() <= taken + count:
                return 0
        return count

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


def _teams_of(runners: Sequence[Runner]) -> list[list[Runner]]:
    if len(runners) == 1:
        return [list(runners)]
    teams: dict[Hashable, list[Runner]] = {}
    for runner in runners:
        teams.setdefault(runner.steps.source.key, []).append(runner)
    return list(teams.values())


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
