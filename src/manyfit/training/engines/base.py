"""The interface between the engines and whoever has trials to train."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from manyfit.training.batches.base import Batches, Position
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.engines.callbacks import TrialCallbacks

Logs = dict[str, Any]


class Trainable(Position, Protocol):
    """A model with its data and its callbacks. An epoch's end moves `epoch` on."""

    model: Any
    train: Batches
    validation: Batches | None
    callbacks: TrialCallbacks
    global_state: GlobalState
    epoch: int
    #: The plain arguments of `Model.fit`, such as `epochs`.
    options: Mapping[str, Any]

    @property
    def is_over(self) -> bool:
        """True once the trial has done its epochs, or has been stopped."""

    def validates_in(self, epoch: int) -> bool: ...

    def on_traced(self) -> None:
        """Hear that a step has been traced, so that the model's metrics are known."""


T = TypeVar("T", bound=Trainable, contravariant=True)


@dataclass(frozen=True)
class Circumstances:
    """What the worker knows of a trial that bears on how the trial is best trained."""

    #: Why the trial needs Keras's own loop, as a model on several devices does.
    needs_stock_loop: str | None = None
    #: Whether it can have the same data as another trial, and its code can take turns with theirs.
    can_join_a_group: bool = True
    #: Whether its callbacks may hold the very objects that its batches are read from.
    may_steer_its_data: bool = True
    #: Whether it may be far longer than the trials that it would be grouped with.
    has_own_length: bool = False
    #: The trials of its kind that wait for this worker.
    similar_waiting: int = 0
    #: Whether an earlier attempt has failed, perhaps for lack of memory.
    is_retry: bool = False


@dataclass(frozen=True)
class Grouping:
    """Tells with which other trials a trial would like to be trained."""

    #: Trials with the same key may train as a group. None for a trial that trains alone.
    key: str | None = None
    size: int = 1


class Control(Protocol[T]):
    """The one way by which trials are stopped, pruned, checkpointed and ended."""

    def scope(self, trial: T) -> AbstractContextManager[None]:
        """Surround all work that runs a trial's Python. An error in it ends that trial alone."""

    def is_live(self, trial: T) -> bool:
        """Tell whether the trial is still here, and has neither failed nor been finished."""

    def between_steps(self, trial: T) -> None:
        """Let the trial be stopped. An engine calls this before each step, or chunk of steps."""

    def after_epoch(self, trials: Sequence[T]) -> None:
        """Report, prune and checkpoint trials that have ended an epoch together."""

    def finish(self, trial: T) -> None:
        """End a trial that is over. Call this outside of any scope."""


class Engine(Protocol):
    """One way to train. A worker has one of each kind for all its trials."""

    def admit(self, trial: Trainable, circumstances: Circumstances) -> Grouping:
        """Take a trial on, inside its scope. `why_not` then tells whether that has worked."""

    def why_not(self, trial: Trainable) -> str | None:
        """Return why this engine cannot train an admitted trial, or can do so no longer."""

    def train(self, trials: Sequence[Trainable], until: int, control: Control[Any]) -> None:
        """Take each trial to the epoch `until`, or to its end, or as far as this engine can."""

    def evaluate(self, trial: Trainable, data: Batches) -> Logs:
        """Measure the present weights on the trial's training or validation data, unobserved."""

    def computation(self, trial: Trainable) -> str | None:
        """Return a digest of all the trial's steps, with their constants, if they are known."""

    def describe(self, trial: Trainable) -> tuple[str, str]:
        """Return what `Trial.engine` and `Trial.engine_reason` say of this engine's work."""

    def release(self, trial: Trainable) -> None:
        """Forget a trial."""


def is_due(trial: Trainable, until: int, control: Control[Any]) -> bool:
    return control.is_live(trial) and not trial.is_over and trial.epoch < until
