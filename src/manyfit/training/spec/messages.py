"""What the coordinator and a worker say to each other.

The scheduler's `Advance`, `Close` and `Stop` go to the worker as they are. The worker's
reports are the scheduler's events, with what the coordinator has to keep added.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from manyfit.runs.details import Details
from manyfit.runs.spool import Spool
from manyfit.scheduler import events
from manyfit.serialization import Failure, Payload
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.trial import Serialized, TrialSpec
from manyfit.training.spec.tuning import Tuning

#: A file's size, and its two times of change. No write leaves all three as they were.
Stamp = tuple[int, int, int]


class Connection(Protocol):
    """A worker's end of its connection to the coordinator."""

    def send(self, obj: object) -> None: ...
    def receive(self) -> Any: ...
    def poll(self) -> bool: ...


@dataclass(frozen=True)
class Job:
    """What all trials have in common. It is the first thing that a worker is sent."""

    #: This opens as a `Data` without its `others`.
    data: Serialized
    monitor: str
    #: Whether the user named `monitor` or has something decided by it, so that a model needs it.
    requires_monitor: bool
    mode: str
    restore_best_weights: bool
    engine: str
    #: What the GPUs of a worker that has several divide: "data" or "model".
    split: str
    has_many_trials: bool
    #: Whether trials are advanced bit by bit, and so send a `Checkpoint` before each `Paused`.
    holds_trials: bool = False
    #: The key of the logs that get what the worker prints.
    logs: str = ""
    #: What `Observed.received` had for the trials that the directory holds.
    received: Mapping[str, str] = field(default_factory=dict)
    #: What the callbacks have in common with the data: see `shared_state.py`.
    shared_places: Mapping[Any, Any] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=Tuning)


@dataclass(frozen=True)
class OpenTrial:
    """Has the worker build a trial, from a snapshot if there is one."""

    trial: int
    attempt: int
    spec: TrialSpec
    directory: Path
    snapshot: SerializedSnapshot | None
    #: The epochs after which the trial waits for a `PruneReply`.
    rungs: Container[int] = ()
    #: Whether the trial ends where its snapshot is.
    is_pruned: bool = False
    #: This worker's share of the waiting trials of the same kind.
    similar_waiting: int = 0
    #: The epochs after which a trial that is `Identified` sends a snapshot, for others' use.
    milestones: Collection[int] = ()
    #: Whether another trial's parameters are the same, but for `epochs`.
    has_relatives: bool = False


@dataclass(frozen=True)
class TakeOver:
    """Has a trial that has not trained go on from the snapshot of one with its identity."""

    trial: int
    snapshot: SerializedSnapshot
    metric_values: Sequence[Any]


@dataclass(frozen=True)
class PruneReply:
    trial: int
    goes_on: bool


@dataclass(frozen=True)
class RunCommands:
    """Has a paused member of a population carry out these commands."""

    trial: int
    #: Each opens as a `MemberCommand`.
    commands: Sequence[Serialized]


@dataclass(frozen=True)
class Quit:
    pass


@dataclass(frozen=True)
class Ready:
    """The worker has imported Keras."""


@dataclass(frozen=True, kw_only=True)
class Identified(events.Opened):
    """The trial is open, and has not trained. Trials of one identity would take the same epochs."""

    identity: str


@dataclass(frozen=True)
class GpuUnusable(events.Report):
    """The trial was not opened, since the worker's framework cannot use its GPUs."""

    failure: Failure


@dataclass(frozen=True)
class Warned:
    """Carries a warning for the user."""

    text: str


@dataclass(frozen=True)
class EpochLogged(events.Report):
    #: The epochs done.
    epoch: int
    logs: dict[str, Any]
    #: The monitored one of the logs, and whether "min" or "max" is best, as far as they are known.
    score: float | None = None
    mode: str = "auto"
    #: Whether a `PruneRequest` follows.
    awaits_verdict: bool = False


class FileUse(NamedTuple):
    """The files that the user's code has opened."""

    #: By path, as it was opened: a relative one means the caller's working directory.
    read: dict[str, Stamp]
    #: Absolute paths.
    written: set[str]
    #: The patterns by which files were looked for. One that ends in a separator is a whole folder.
    listed: set[str]


@dataclass(frozen=True)
class Observed(events.Report):
    """What the trial has been seen to depend on since its last such report."""

    files: FileUse
    #: The digests of what its data functions gave, and the names of those that gave earlier
    #: trials something else.
    received: Mapping[str, str]
    changed: Sequence[str]
    #: The paths that the trial's callbacks need to themselves.
    outputs: Sequence[str]
    #: Whether callbacks that seem only to watch have changed what the model reads.
    callbacks_act: bool


@dataclass(frozen=True)
class Declared(events.Report):
    """The parameters of a trial whose builder declares them as it runs."""

    params: dict[str, Any]
    #: All that they could have been, in the form of whoever chooses the points.
    space: Any


@dataclass(frozen=True)
class PruneRequest(events.Report):
    """Asks for a `PruneReply`, once the trial's whole group has logged the epoch."""

    logged: EpochLogged


@dataclass(frozen=True)
class CommandsDone(events.Report):
    #: Each command's answer, or its `Failure`.
    outcomes: Sequence[Any]


@dataclass(frozen=True)
class SecondsSpent:
    """The worker's seconds since its last such report, by what they went to."""

    seconds: Mapping[str, float]
    #: The trial that has ended or paused after them.
    last_trial: int


@dataclass(frozen=True)
class Checkpoint(events.Report):
    """A snapshot of the epoch that was last logged. The trial goes on."""

    snapshot: SerializedSnapshot
    #: At a milestone, the values of the metrics' variables, which a trial that ends there has too.
    metric_values: Sequence[Any] | None = None


@dataclass(frozen=True)
class SavedModel:
    file_name: str
    content: Spool
    #: Whether Keras could load the file only with the user's code.
    needs_code: bool
    #: Such a model without its weights, if it can travel.
    skeleton: Payload | None
    #: What a fresh model needs to take these weights: see `compat/structure.py`.
    structure: dict[str, Any] | None


@dataclass(frozen=True)
class Finished(events.Ended):
    was_stopped: bool
    history: dict[str, list[Any]]
    metrics: dict[str, Any]
    score: float | None
    mode: str | None
    engine: str
    engine_reason: str
    jit_compile: bool
    model: SavedModel
    #: Gives the caller's model this one's state, where a model is trained in place.
    update_model: Callable[[Any], None] | None
    #: The state before the end of training, so that a later call can go on for more epochs.
    snapshot: SerializedSnapshot | None = None
    #: The trial's "rows", "validation_rows" and "columns", as far as it has them.
    attachments: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a callback has ended the training, so that more epochs would change nothing.
    has_stopped_itself: bool = False
    #: The same as a `Checkpoint` has at a milestone.
    metric_values: Sequence[Any] = ()
    details: Details = field(default_factory=Details)


@dataclass(frozen=True)
class Skipped(events.Ended):
    reason: str


@dataclass(frozen=True)
class Failed(events.Ended):
    failure: Failure
    is_setup_error: bool
    #: The trained model, where only the scoring failed, as by a mistake in `after`.
    model: SavedModel | None = None
