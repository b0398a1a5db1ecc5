"""Keeps the members' states, and sends their changes to the trials in rounds.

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
from manyfit.training.spec.member_commands import DescribeVariables, MemberCommand


class Rounds:
    """Starts the run, and talks with its members, which are known by their trials' numbers."""

    def __init__(self, run: PopulationRun) -> None:
        run.__enter__()
        self.run, self.is_open = run, True
        self.changes = Changes(run, self.ask_any_member)
        self.epoch: int = run.trial_table[0].planned.spec.options["initial_epoch"]
        self.states = [MemberState(record.planned.params) for record in run.trial_table]
        #: The state that each member's trial has.
        self._sent_states = list(self.states)
        #: Whether a trial has changed since the last commit.
        self._is_uncommitted = False

    @property
    def active(self) -> list[int]:
        """The members that go on: all but those that have ended and not been replaced since."""
        records = enumerate(self.run.trial_table)
        return [n for n, record in records if not record.has_ended or self._has_changed(n)]

    def name(self, member: int) -> str:
        return self.run.trial_table[member].planned.spec.name

    def ask(self, commands: Mapping[int, MemberCommand]) -> dict[int, Any]:
        """Send members their changes and a command each, and return the answers that came."""
        if not commands:
            return {}
        answers = zip(commands, self.ask_many(list(commands.items())), strict=True)
        return {n: answer for n, answer in answers if answer is not None}

    def ask_many(self, commands: Sequence[tuple[int, MemberCommand]]) -> list[Any]:
        """Return the answers to commands, of which a member may get several. None for no answer."""
        futures = self._run_round(list(dict.fromkeys(n for n, _ in commands)), commands=commands)
        return list(map(_unless_ended, futures))

    def ask_any_member(self, member: int, command: MemberCommand) -> Any:
        """Return the answer to a command that depends on no state. No change travels with it."""
        self.check_is_open()
        for n in (member, *range(len(self.states))):
            if not self.run.trial_table[n].has_ended:
                with self._closing_on_error():
                    answer = self.run.send(n, command)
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

    def _run_round(
        self, members: Sequence[int], to_epoch: int | None = None, commands: Iterable[Any] = ()
    ) -> list[Future[Any]]:
        """Have the members take their changes, carry out the commands, and train to an epoch."""
        self.check_is_open()
        run, old, new = self.run, self._sent_states, self.states
        changed = [n for n in members if self._has_changed(n)]
        with self._closing_on_error():
            in_place = {n: self.changes.fits_in_place(n, old[n], new[n]) for n in changed}
            layouts = {}
            for n in members:
                if n in in_place:
                    stays = in_place[n] and not run.trial_table[n].has_ended
                    update = self.changes.prepare(n, old[n], new[n], self.epoch, stays)
                    run.trial_table[n].schedule = list(new[n].schedule)
                    layouts[n] = run.send(n, update)
                elif new[n].layout is None:
                    layouts[n] = run.send(n, DescribeVariables())
                old[n] = new[n]
            answers = [run.send(n, command) for n, command in commands]
            self._is_uncommitted |= bool(changed)
            goal = self.epoch if to_epoch is None else to_epoch
            self._advance(members, goal)
            for n in members:
                if n in layouts and (layout := _unless_ended(layouts[n])):
                    self._note(n, layout=layout)
                if not run.trial_table[n].has_ended and (n in in_place or to_epoch is not None):
                    self._take_snapshot(n, goal)
        return answers

    def _advance(self, members: Sequence[int], goal: int | None) -> None:
        table = self.run.trial_table
        if not (going := [n for n in members if not table[n].has_ended]):
            return
        self.run.advance(dict.fromkeys(going, goal))
        if all(record.result and record.result.status == "failed" for record in table):
            table.results()  # This raises the first error.
        for trial in table.results_among(going).values():
            if trial.error:
                warnings.warn(
                    f"{trial.name} has ended, and the others go on: {headline(trial.error)}",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _take_snapshot(self, member: int, epoch: int) -> None:
        state, snapshot = self.states[member], self.run.trial_table.snapshot(member)
        if epoch == self.run.trial_table[member].planned.spec.options["initial_epoch"]:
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
        """Record facts about a member, which are no change that its trial has to be sent."""
        is_sent = not self._has_changed(member)
        self.states[member] = replace(self.states[member], **facts)
        if is_sent:
            self._sent_states[member] = self.states[member]

    def _has_changed(self, member: int) -> bool:
        return self.states[member] is not self._sent_states[member]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close the run on an error. After half a round only the directory has a sound state."""
        try:
            yield
        except BaseException:
            self.close(*sys.exc_info())
            raise


def _unless_ended(answer: Future[Any]) -> Any:
    return answer.result() if answer.done() and not answer.cancelled() else None
