"""What the coordinator and a worker say to each other.

The scheduler's `Advance`, `Close` and `Stop` go to the worker as they are. The worker's
reports are the scheduler's events, with what the coordinator has to keep added.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from manyfit.scheduler import events
from manyfit.training.file_use import FileUse
from manyfit.training.frozen import Frozen
from manyfit.workers.packing import Failure, Parcel


class Line(Protocol):
    """A worker's end of the conversation."""

    def send(self, obj: object) -> None: ...
    def receive(self) -> Any: ...
    def poll(self) -> bool: ...


class Packed(Protocol):
    """Gives a copy of its own to each trial that opens it."""

    def open(self) -> Any: ...


class SetupError(ValueError):
    """A mistake in the call that only a built model shows. It may end the whole run."""


class SkipTrial(Exception):
    """Raise it in a builder to leave out a point that is not valid. That is no failure."""


@dataclass(frozen=True)
class Recipe:
    """The user's objects for one builder. They travel together, so that they stay connected."""

    #: A builder or a compiled model.
    model: Any
    #: By argument of `fit`: functions, `callbacks`, `after`, and data that is no arrays.
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Spec:
    """One trial."""

    name: str
    repeat: int
    seed: int
    #: Decides the order of rows, which is the same in every repeat.
    order_seed: int
    recipe: Packed
    params: Packed
    #: The names of the parameters that each function takes: "model", "after", "rows" and so on.
    takes: Mapping[str, tuple[str, ...]]
    #: The plain arguments of `Model.fit`, such as `epochs`.
    options: Mapping[str, Any]
    is_in_place: bool
    fold: int | None = None

    def arguments_of(self, role: str, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for one of the user's functions."""
        known = {"fold": self.fold, **params}
        return {name: known[name] for name in self.takes[role]}


@dataclass(frozen=True)
class Job:
    """What all trials have in common. It is the first thing that a worker is sent."""

    #: Opens as `Data`, without its `others`.
    data: Packed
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
    #: As in `Observed`, of the trials that the directory holds.
    received: Mapping[str, str] = field(default_factory=dict)
    #: What the callbacks have in common with the data: see `shared_state.py`.
    overlap: Mapping[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OpenTrial:
    trial: int
    attempt: int
    spec: Spec
    directory: Path
    snapshot: Frozen | None
    #: The epochs after which it waits for a `Verdict`.
    rungs: Container[int] = ()
    #: Whether it ends where its snapshot is.
    is_pruned: bool = False
    #: This worker's part of the trials of its kind that wait.
    alike: int = 0


@dataclass(frozen=True)
class Offer:
    """No trial waits. A new worker in this one's place could have any of these threads."""

    threads: frozenset[int]


@dataclass(frozen=True)
class Verdict:
    trial: int
    goes_on: bool


@dataclass(frozen=True)
class Errands:
    """Call each with the paused trial's `Engine`, to read or change it."""

    trial: int
    errands: Sequence[Packed]


@dataclass(frozen=True)
class Quit:
    pass


@dataclass(frozen=True)
class Ready:
    """The worker has imported Keras."""


@dataclass(frozen=True)
class Unfit(events.Report):
    """The trial was not opened, since the worker's framework cannot use its GPUs."""

    failure: Failure


@dataclass(frozen=True)
class Lacking:
    """Something of the caller's state did not arrive, and the user should know."""

    text: str


@dataclass(frozen=True)
class EpochLogged(events.Report):
    #: The epochs done.
    epoch: int
    logs: dict[str, Any]
    #: The monitored one of the logs, and whether "min" or "max" is best, as far as they are known.
    score: float | None = None
    mode: str = "auto"
    #: Whether a `Plea` follows.
    awaits_verdict: bool = False


@dataclass(frozen=True)
class Observed(events.Report):
    """What the trial has been seen to depend on since its last such report."""

    files: FileUse
    #: The digests of what its data functions gave, and the names of those that gave earlier
    #: trials something else.
    received: Mapping[str, str]
    changed: Sequence[str]
    #: The paths that its callbacks need to themselves.
    outputs: Sequence[str]
    #: Whether callbacks that seem only to watch have changed what the model reads.
    callbacks_act: bool


@dataclass(frozen=True)
class Plea(events.Report):
    """Asks for a `Verdict`, once the trial's whole group has logged the epoch."""

    logged: EpochLogged


@dataclass(frozen=True)
class ErrandsDone(events.Report):
    #: What each returned, or its `Failure`.
    outcomes: Sequence[Any]


@dataclass(frozen=True)
class Spent:
    """The worker's seconds since it last told, by what they went to."""

    seconds: Mapping[str, float]


@dataclass(frozen=True)
class Checkpoint(events.Report):
    """A snapshot of the epoch that was last logged. The trial goes on."""

    snapshot: Frozen


@dataclass(frozen=True)
class SavedModel:
    file_name: str
    content: bytes
    #: The model without its weights, if Keras could not load the file without the user's code.
    skeleton: Parcel | None
    #: What a fresh model needs to take these weights: see `worker/structure.py`.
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
    #: For a model that is trained in place: gives the caller's model this one's state.
    hand_back: Callable[[Any], None] | None
    #: From before the end of training, so that a later call can go on for more epochs.
    snapshot: Frozen | None = None
    #: Its "rows", "validation_rows" and "columns", as far as it has them.
    attachments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Skipped(events.Ended):
    reason: str


@dataclass(frozen=True)
class Failed(events.Ended):
    failure: Failure
    is_setup_error: bool
    #: Where only the scoring failed, as by a mistake in `after`.
    model: SavedModel | None = None
