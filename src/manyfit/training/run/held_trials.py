"""Held trials stay in their workers, train bit by bit, and obey commands between two epochs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from manyfit.runs import Trial, progress
from manyfit.scheduler import decisions, events
from manyfit.serialization import Failure
from manyfit.training.run.coordinator import Coordinator
from manyfit.training.spec import messages
from manyfit.training.spec.trial import Serialized


class HeldCoordinator(Coordinator):
    """A coordinator whose trials get their pending commands each time that they advance."""

    holds_trials = True

    @functools.cached_property
    def commands(self) -> defaultdict[int, CommandQueue]:
        """The queue of each trial."""
        return defaultdict(CommandQueue)

    def cancel_commands(self, trial: int) -> None:
        if queue := self.commands.pop(trial, None):
            queue.cancel()

    def _on_report(self, slot: int, report: events.Report) -> None:
        match report:
            case messages.Checkpoint():
                self.commands[report.trial].on_checkpoint()
            case messages.CommandsDone():
                self.commands[report.trial].on_done(report.outcomes)
                return  # The scheduler need not know.
            case events.Paused():
                self._watch(progress.TrialRested(self._spec(report.trial).name))
        super()._on_report(slot, report)

    def _on_ended(self, index: int, trial: Trial) -> None:
        self.cancel_commands(index)
        super()._on_ended(index, trial)

    def _carry_out(self, decision: decisions.Decision) -> None:
        match decision:
            case decisions.Open(_, trial):
                self.commands[trial].on_open()
                self._open(decision)
            case decisions.Advance(slot, trials, to_epoch):
                for trial in trials:
                    self._announce(slot, trial, to_epoch or 0)
                    if unsent := self.commands[trial].take_unsent():
                        self._executor.send(slot, messages.RunCommands(trial, unsent))
                self._executor.send(slot, decision)
            case _:
                super()._carry_out(decision)


@dataclass
class CommandQueue:
    """One trial's commands, each kept until a checkpoint has its effect.

    A trial that is rebuilt from an earlier checkpoint gets them again.
    """

    _entries: list[tuple[Serialized, Future[Any]]] = field(default_factory=list)
    #: How many of them the trial's present attempt has been sent, and has done.
    _sent: int = 0
    _done: int = 0

    def add(self, command: Serialized) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._entries.append((command, outcome))
        return outcome

    def take_unsent(self) -> list[Serialized]:
        unsent, self._sent = self._entries[self._sent :], len(self._entries)
        return [command for command, _ in unsent]

    def on_open(self) -> None:
        self._sent = self._done = 0

    def on_done(self, outcomes: Sequence[Any]) -> None:
        for (_, future), outcome in zip(self._entries[self._done :], outcomes, strict=False):
            if future.done():
                continue
            if isinstance(outcome, Failure):
                future.set_exception(outcome.exception())
            else:
                future.set_result(outcome)
        self._done += len(outcomes)

    def on_checkpoint(self) -> None:
        del self._entries[: self._done]
        self._sent, self._done = self._sent - self._done, 0

    def cancel(self) -> None:
        for _, future in self._entries:
            future.cancel()
