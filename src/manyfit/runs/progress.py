"""The events of a run, for the display and the journal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manyfit.runs.trial import Trial

#: The `epochs` of a trial that goes on until it is told to stop, as a population's member does.
ENDLESS = 10**9


@dataclass(frozen=True)
class TrialsAdded:
    """The run has been given trials."""

    #: The name of each trial that is to be trained, and its last epoch.
    epochs: Mapping[str, int]
    #: The trials that an earlier call has finished.
    kept: Sequence[Trial]


@dataclass(frozen=True)
class WorkerStarted:
    """A worker has imported Keras, which took so many seconds."""

    worker: int
    device: str
    seconds: float


@dataclass(frozen=True)
class TimeSpent:
    """A worker has spent more seconds, which are listed by activity."""

    worker: int
    seconds: Mapping[str, float]
    #: The trial that has ended or paused after them. In a group, they are the whole group's.
    trial: str | None = None


@dataclass(frozen=True)
class TrialStarted:
    """A trial has started, or goes on after it was postponed or had rested."""

    name: str
    device: str
    epochs: int
    worker: int = 0


@dataclass(frozen=True)
class TrialRested:
    """A member of a population has done what was wanted of it for now."""

    name: str


@dataclass(frozen=True)
class EpochEnded:
    name: str
    #: Counted from 1, as Keras shows it.
    epoch: int
    logs: dict[str, Any]


@dataclass(frozen=True)
class TrialEnded:
    trial: Trial


@dataclass(frozen=True)
class TrialPostponed:
    """A trial has been interrupted, and will start again from its last checkpoint."""

    name: str
    reason: str


Progress = (
    TrialsAdded
    | WorkerStarted
    | TimeSpent
    | TrialStarted
    | TrialRested
    | EpochEnded
    | TrialPostponed
    | TrialEnded
)
