"""Keeps the state of a run from its events, in constant time for each. It reads no clock."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from manyfit.runs import Trial, progress
from manyfit.runs.ranking import ranked

_LEADERS = 3


class Ranking(Protocol):
    """The metric by which a run ranks its trials."""

    monitor: str
    #: None until a model has shown which way is better.
    mode: str | None


@dataclass
class RunningTrial:
    """The progress of a trial that has started and not ended."""

    device: str
    #: None where no end is known.
    epochs: int | None
    began: float
    #: None until the trial has reported, since a resumed trial does not begin at 0.
    epoch: int | None = None
    logs: dict[str, Any] = field(default_factory=dict)
    #: Since `began`: how many epochs ended, and when the first and the last did.
    epochs_seen: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    #: The seconds for an epoch in a member's last generation.
    earlier_epoch_seconds: float | None = None

    @property
    def epoch_seconds(self) -> float | None:
        """The seconds for an epoch. The first epoch compiles, so it counts only while alone."""
        if self.epochs_seen > 1:
            return (self.last_at - self.first_at) / (self.epochs_seen - 1)
        return self.first_at - self.began if self.epochs_seen else self.earlier_epoch_seconds


class RunState:
    """The running, waiting and ended trials of a run, as a live display shows them."""

    def __init__(self, trials: int, ranking: Ranking, now: float) -> None:
        self.total, self.ranking, self.began = trials, ranking, now
        self.running: dict[str, RunningTrial] = {}
        #: Members of a population between two generations.
        self.resting: dict[str, RunningTrial] = {}
        #: The number of ended trials by status, with those of earlier calls.
        self.ended: Counter[str] = Counter()
        self.leaders: list[Trial] = []
        self.has_workers = False
        self._added = 0
        #: The epochs of each trial that is neither running nor ended, and their sum.
        self._waiting: dict[str, int] = {}
        self._epochs_waiting = 0
        self._is_open_ended = False
        #: The epochs that this call's trials have done, and when the first of them began.
        self._epochs_done, self._working_since = 0, now
        #: The epochs that this call's ended trials ran, and were allowed.
        self._epochs_used = self._epochs_allowed = 0
        self._planned = self._epochs_planned = 0

    @property
    def ended_count(self) -> int:
        return sum(self.ended.values())

    @property
    def is_at_rest(self) -> bool:
        """True between two generations, when the user's own code may be running."""
        return bool(self.resting) and not self.running

    def update(self, event: progress.Progress, now: float) -> None:
        match event:
            case progress.EpochEnded(name, epoch, logs) if name in self.running:
                trial = self.running[name]
                trial.epoch, trial.logs, trial.last_at = epoch, logs, now
                trial.first_at = trial.first_at if trial.epochs_seen else now
                trial.epochs_seen += 1
                self._epochs_done += 1
            case progress.TrialsAdded(epochs, kept):
                self._added += len(epochs) + len(kept)
                self.total = max(self.total, self._added)
                self._is_open_ended |= not all(map(known_epochs, epochs.values()))
                self._planned += len(epochs)
                self._epochs_planned += sum(epochs.values())
                for name, count in epochs.items():
                    self._set_waiting(name, count)
                for earlier in kept:
                    self._count(earlier)
            case progress.WorkerStarted() if not self.has_workers:
                self.has_workers, self._working_since = True, now
            case progress.TrialStarted(name, device, epochs):
                self._set_waiting(name, 0)
                trial = RunningTrial(device, known_epochs(epochs), now)
                if before := self.resting.pop(name, None):
                    trial.epoch, trial.logs = before.epoch, before.logs
                    trial.earlier_epoch_seconds = before.epoch_seconds
                self.running[name] = trial
            case progress.TrialRested(name) if name in self.running:
                self.resting[name] = self.running.pop(name)
            case progress.TrialPostponed(name) if name in self.running:
                trial = self.running.pop(name)
                self._set_waiting(name, max((trial.epochs or 0) - (trial.epoch or 0), 0))
            case progress.TrialEnded(ended):
                self._set_waiting(ended.name, 0)
                self.resting.pop(ended.name, None)
                if last := self.running.pop(ended.name, None):
                    self._epochs_used += last.epoch or 0
                    self._epochs_allowed += last.epochs or 0
                self._count(ended)

    def seconds_left(self, now: float) -> float | None:
        """Estimate the seconds left, taking waiting trials to stop as early as ended ones did."""
        if self._is_open_ended or not self._epochs_done:
            return None
        ahead = [(t, max((t.epochs or 0) - (t.epoch or 0), 0)) for t in self.running.values()]
        own = [
            max(left * t.epoch_seconds - (now - t.last_at), 0)
            for t, left in ahead
            if t.epoch_seconds is not None
        ]
        to_come = (self.total - self._added) * self._epochs_planned / max(self._planned, 1)
        share = self._epochs_used / self._epochs_allowed if self._epochs_used else 1.0
        waiting = (self._epochs_waiting + to_come) * share
        if not waiting and len(own) == len(ahead):
            return max(own, default=0.0)
        each = (now - self._working_since) / self._epochs_done
        return max([(waiting + share * sum(left for _, left in ahead)) * each, *own])

    def _set_waiting(self, name: str, epochs: int) -> None:
        self._epochs_waiting += epochs - self._waiting.pop(name, 0)
        if epochs:
            self._waiting[name] = epochs

    def _count(self, trial: Trial) -> None:
        self.ended[trial.status] += 1
        if trial.status == "completed":
            self.leaders = ranked([*self.leaders, trial], self.ranking.mode)[:_LEADERS]


def known_epochs(epochs: int) -> int | None:
    """Return the number of epochs, or None if the trial has no known end."""
    return epochs if 0 < epochs < progress.ENDLESS else None


def format_epoch(epoch: int | None, epochs: int | None) -> str:
    done = "-" if epoch is None else str(epoch)
    return done if epochs is None else f"{done}/{epochs}"
