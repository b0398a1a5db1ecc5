"""What the compiled engine needs of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from manyfit.training.spec.tuning import Tuning

Phase = Literal["train", "test"]
T = TypeVar("T")

#: A validation follows an epoch of training, which is several times as long.
_WEIGHT_OF_A_STEP = {"train": 1, "test": 4}


class Unsupported(Exception):
    """The compiled engine might not do what `Model.fit` does. The text says why."""


@dataclass(frozen=True)
class TraceRequest:
    """Asks a backend to trace a model's `train_step` or `test_step` for one shape of batch."""

    model: Any
    phase: Phase
    batch: Any
    #: False for the shorter last batch.
    is_first_shape: bool
    steps_per_epoch: int
    tuning: Tuning

    @property
    def epoch_length(self) -> int:
        """The training steps that an epoch is reckoned to have, judged by this phase's steps."""
        return self.steps_per_epoch * _WEIGHT_OF_A_STEP[self.phase]


class StepState(Protocol):
    """The variables of one model, or of a stack of them, as a compiled program changes them."""

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        """Take a step on each of the chunk's first `count` batches."""

    def wait(self) -> None:
        """Wait until the device has taken those steps."""

    def sync(self) -> None:
        """Leave the state in the variables."""


class Trace(StepState, Protocol):
    """One model's step, traced for one shape of batch."""

    #: Equal only for traces that compute the same function of their state and their batch.
    fingerprint: str
    #: The names of the logs that the step returns.
    log_names: set[str]
    #: False where a compiled loop is slower than one call for each step.
    suits_a_loop: bool
    #: The bytes that a program compiled from this trace keeps alive.
    retains: int

    @property
    def suits_stacking(self) -> bool:
        """False where it is known beforehand that a stack would fail, or gain nothing."""

    def compile(self, length: int, width: int = 1) -> Any:
        """Return a program for a chunk of `length` batches, for any trace of this fingerprint.

        With a `width`, the program is for a `stack` of so many models, or else this raises.
        """

    def stack(self, traces: Sequence[Trace], width: int) -> StepState:
        """Return a copy of the state of up to `width` traces of this fingerprint."""

    def upload(self, array: Any) -> Any:
        """Return the tensor on the device that `run` would make of an array."""


def padded_to(models: Sequence[T], width: int) -> list[T]:
    """Fill the rest of a stack's width with its first model."""
    return [*models, *[models[0]] * (width - len(models))]
