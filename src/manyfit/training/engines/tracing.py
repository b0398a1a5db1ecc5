"""What the compiled engine needs of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar

Phase = Literal["train", "test"]
T = TypeVar("T")

#: Validation follows an epoch of training, which is several times as long.
WEIGHT_OF_A_STEP = {"train": 1, "test": 4}


class Unsupported(Exception):
    """The compiled engine might not do what `Model.fit` does. The text says why."""


class Runner(Protocol):
    def run(self, program: Any, stack: list[Any], count: int) -> None:
        """Take a step on each of the stack's first `count` batches."""

    def wait(self) -> None:
        """Until the device has taken those steps."""

    def sync(self) -> None:
        """Leave the state in the variables."""


class Trace(Runner, Protocol):
    """One model's `train_step` or `test_step`, traced for one shape of batch."""

    #: Equal only for traces that compute the same function of their state and their batch.
    fingerprint: str
    #: The names of the logs that the step returns.
    log_names: set[str]
    #: False where a compiled loop is slower than one call for each step.
    suits_a_loop: bool
    #: The bytes that a program compiled from this trace keeps alive.
    retains: int

    @property
    def suits_a_stack(self) -> bool:
        """False where it is known beforehand that a stack would fail, or gain nothing."""

    def compile(self, length: int, width: int = 1) -> Any:
        """A program for a stack of `length` batches. It runs any trace of this fingerprint.

        With a `width` it runs so many `side_by_side`, or else this raises.
        """

    def side_by_side(self, traces: Sequence[Trace], width: int) -> Runner:
        """Up to `width` traces of this fingerprint, on a copy of their state until `sync`."""

    def upload(self, array: Any) -> Any:
        """As the tensor that `run` would make of it, on the device."""


class Tracer(Protocol):
    def __call__(
        self, model: Any, phase: Phase, batch: Any, *, is_first_shape: bool, epoch_steps: int
    ) -> Trace:
        """A later shape is that of the last batch. Raises `Unsupported`, or the model's error."""


def members_at(members: Sequence[T], width: int) -> list[T]:
    """The first one fills what is left of the width."""
    return [*members, *[members[0]] * (width - len(members))]
