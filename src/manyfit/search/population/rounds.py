"""The members' states, and the rounds that bring their trials in line with them.

A change only replaces a member's state here. It travels with the next round that needs it, as a
rule the next generation's training, so a whole generation's changes cost no round of their own.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from manyfit.runs.text import headline
from manyfit.search.population.changes import Changes
from manyfit.search.population.population_run import PopulationRun
from manyfit.search.population.state import MemberState, Trained
from manyfit.training.spec.member_commands import (
    DescribeVariables,
    MemberCommand,
)


class Rounds:
    """It starts the run. Members are known by their trials' numbers."""

    def __init__(self, run: PopulationRun) -> None:
        run.__enter__()
        self.run, self.is_open = run, True
        self.changes = Changes(run, self.ask_anyone)
        self.epoch: int = run.trial_table.plan[0].spec.options["initial_epoch"]
        self.states = [MemberState(planned.params) for planned in run.trial_table.plan]
        #: What each member's trial has.
        self._settled = list(self.states)
        #: Whether a trial has changed since the directory was told.
        self._is_unmarked = False

    @property
    def active(self) -> list[int]:
        """Those that go on: all but the ones that have ended and not been replaced since."""
        ended = self.run.trial_table.trials
        return [n for n in range(len(self.states)) if n not in ended or self._has_changed(n)]

    def name(self, member: int) -> str:
        return self.run.trial_table.plan[member].spec.name

    def ask(self, errands: Mapping[int, MemberCommand]) -> dict[int, Any]:
        """The answers of those that last, as they are with all their changes."""
        if not errands:
            return {}
        answers = zip(errands, self.ask_many(list(errands.items())), strict=True)
        return {n: answer for n, answer in answers if answer is not None}

    def ask_many(self, errands: Sequence[tuple[int, MemberCommand]]) -> list[Any]:
        """Like `ask`, with several for one member. None for each that was not answered."""
        futures = self._settle(list(dict.fromkeys(n for n, _ in errands)), errands=errands)
        return list(map(_unless_ended, futures))

    def ask_anyone(self, member: int, errand: MemberCommand) -> Any:
        """For an errand that does not depend on a member's state. No change travels with it."""
        self.check_is_open()
        for n in (member, *range(len(self.states))):
            if n not in self.run.trial_table.trials:
                with self._closing_on_error():
                    answer = self.run.send(n, errand)
                    self._advance([n], self.epoch)
                if not answer.cancelled():
                    return answer.result()
        raise RuntimeError("All members have ended. Call `finish()` for their trials.")

    def close(self, *exc_info: Any) -> None:
        if self.is_open:
            self.is_open = False
            del self.changes  # It refers back to this object, which would keep the data in memory.
            self.run.__exit__(*(exc_info or (None, None, None)))

    def check_is_open(self) -> None:
        if not self.is_open:
            raise RuntimeError(
                "This population has finished, or an error has ended it. To go on from its last "
                f"generation, make another with directory={str(self.run.directory.path)!r}."
            )

    def _settle(
        self, members: Sequence[int], to_epoch: int | None = None, errands: Iterable[Any] = ()
    ) -> list[Future[Any]]:
        """One round: the members get their changes, do the errands, and train to an epoch."""
        self.check_is_open()
        run, old, new = self.run, self._settled, self.states
        changed = [n for n in members if self._has_changed(n)]
        with self._closing_on_error():
            in_place = {n: self.changes.fits_in_place(n, old[n], new[n]) for n in changed}
            layouts = {}
            for n in members:
                if n in in_place:
                    stays = in_place[n] and n not in run.trial_table.trials
                    graft = self.changes.prepare(n, old[n], new[n], self.epoch, stays)
                    run.trial_table.schedules[n] = list(new[n].schedule)
                    layouts[n] = run.send(n, graft)
                elif new[n].layout is None:
                    layouts[n] = run.send(n, DescribeVariables())
                old[n] = new[n]
            answers = [run.send(n, errand) for n, errand in errands]
            self._is_unmarked |= bool(changed)
            goal = self.epoch if to_epoch is None else to_epoch
            self._advance(members, goal)
            for n in members:
                if n in layouts and (layout := _unless_ended(layouts[n])):
                    self._note(n, layout=layout)
                if n not in run.trial_table.trials and (n in in_place or to_epoch is not None):
                    self._take_snapshot(n, goal)
        return answers

    def _advance(self, members: Sequence[int], goal: int | None) -> None:
        trials = self.run.trial_table.trials
        if not (going := [n for n in members if n not in trials]):
            return
        self.run.advance(dict.fromkeys(going, goal))
        if len(trials) == len(self.states) and all(t.status == "failed" for t in trials.values()):
            self.run.trial_table.results()  # It raises the first error.
        for trial in (trials[n] for n in going if n in trials):
            if trial.error:
                warnings.warn(
                    f"{trial.name} has ended, and the others go on: {headline(trial.error)}",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _take_snapshot(self, member: int, epoch: int) -> None:
        state, snapshot = self.states[member], self.run.trial_table.snapshot(member)
        if epoch == self.run.trial_table.plan[member].spec.options["initial_epoch"]:
            return
        if snapshot is None or snapshot.epoch != epoch:
            raise ValueError(
                f"{self.name(member)} cannot be copied or rebuilt, since something has changed its "
                "model beyond the variables: for example, a callback that compiles it or freezes "
                "a layer. Make that a parameter of the builder, and change it with `set`."
            )
        trained = Trained(snapshot, state.params)
        self._note(
            member, trained=trained, weights=None, restarts_optimizer=False, amends_history=False
        )

    def _note(self, member: int, **facts: Any) -> None:
        """Learn something of a member, which is no change to send it."""
        is_settled = not self._has_changed(member)
        self.states[member] = replace(self.states[member], **facts)
        if is_settled:
            self._settled[member] = self.states[member]

    def _has_changed(self, member: int) -> bool:
        return self.states[member] is not self._settled[member]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After half a round, only the directory knows a state that all members were in."""
        try:
            yield
        except BaseException:
            self.close(*sys.exc_info())
            raise


def _unless_ended(answer: Future[Any]) -> Any:
    return answer.result() if answer.done() and not answer.cancelled() else None
