"""What the compiled engine needs of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from manyfit.training.batches.chunks import Form, layout_of
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

Phase = Literal["train", "test"]
T = TypeVar("T")

HOLDS_TEXT = "the data holds text"
#: A validation follows an epoch of training, which is several times as long.
_WEIGHT_OF_A_STEP = {"train": 1, "test": 4}


class Unsupported(Exception):
    """The compiled engine might not do what `Model.fit` does. The text says why."""


class NotYet(Unsupported):
    """The step may be traceable once Keras has taken one, which builds what is missing."""


@dataclass(frozen=True)
class TraceRequest:
    """Asks a backend to trace a model's `train_step` or `test_step` for one form of batch."""

    model: Any
    phase: Phase
    batch: Any
    form: Form
    #: The form of the data's first batch, which most batches are taken to have.
    usual_form: Form
    steps_per_epoch: int = 1
    tuning: Tuning = Tuning()  # noqa: RUF009  It is frozen.
    #: Whether a program computes each step's logs. Most epochs need only the metrics at their end.
    keeps_logs: bool = False
    #: Whether a program stops after a step whose logged loss is not finite.
    halts: bool = False
    #: False where each step takes a call, for which the variables would be padded anew.
    may_pad: bool = True

    @property
    def is_usual(self) -> bool:
        return self.form == self.usual_form

    @property
    def is_last_batch(self) -> bool:
        """True for the shorter batch that comes once in a pass."""
        is_shorter = self.form.rows < self.usual_form.rows
        return is_shorter and self.form.differs_only_in_rows_from(self.usual_form)

    @property
    def hides_a_slow_last_batch(self) -> bool:
        return self.epoch_length > self.tuning.steps_to_hide_unoptimized

    @property
    def epoch_length(self) -> int:
        """The training steps that an epoch is reckoned to have, judged by this phase's steps."""
        return self.steps_per_epoch * _WEIGHT_OF_A_STEP[self.phase]


class LogLayout:
    """How the logs of a traced step lie in the flat list that its program returns."""

    def __init__(self, logs: Any, request: TraceRequest) -> None:
        self.names = set(logs)
        self._layout = layout_of(logs) if request.keeps_logs else {}
        #: The length of the list.
        self.size = len(nest.leaves(self._layout))
        #: The position of the loss on which the program halts, if it does.
        self.loss: int | None = self.logs(range(self.size)).get("loss") if request.halts else None

    def values(self, logs: Any) -> list[Any]:
        return nest.leaves(logs) if self.size else []

    def logs(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(nest.with_leaves(self._layout, values))


class StackShape(NamedTuple):
    #: The batches of a chunk, and the models.
    length: int
    width: int
    #: Whether each model has batches of its own. They then lie along a chunk's second axis.
    has_own_batches: bool


class Stack(Protocol):
    """A copy of the state of several models, on which one program takes their steps."""

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        """Take a step on each of the chunk's first `count` batches."""

    def wait(self) -> None:
        """Wait until the device has taken those steps."""

    def sync(self) -> None:
        """Give each model its state. The stack must not be used afterwards."""


class Trace(Protocol):
    """One model's step, traced for one form of batch."""

    #: Equal only for traces that one program can run, on the state and the batch of each.
    fingerprint: str
    #: What a shared program takes from this trace beside those, such as a dropout rate.
    constants: bytes
    log_layout: LogLayout
    #: The values of the last step's logs.
    log_values: Sequence[Any]
    #: False where a compiled loop is slower than one call for each step.
    suits_a_loop: bool
    #: The bytes that a program compiled from this trace keeps alive.
    retains: int
    #: False if the step may write to a variable that is not the model's own.
    is_self_contained: bool
    #: Whether the program is that of other widths too.
    pads_widths: bool

    @property
    def suits_stacking(self) -> bool:
        """False where it is known beforehand that a stack would fail, or gain nothing."""

    @property
    def step_bytes(self) -> int:
        """About the bytes of the variables and of the results of a step, activations included."""

    def accepts(self, form: Form) -> bool:
        """Tell whether the trace holds for batches of this form."""

    def is_current(self) -> bool:
        """Tell whether Keras would still take this step, whatever callbacks have done since."""

    def compile(self, length: int) -> Any:
        """Return a program for a chunk of `length` batches, for any trace of this fingerprint."""

    def compile_stack(self, shape: StackShape) -> Any:
        """Return a program for a `stack`, or raise."""

    def run(self, program: Any, chunk: list[Any], count: int) -> int:
        """Take `count` steps on the model's variables, unless it halts. Return how many it took."""

    def wait(self) -> None:
        """Wait until the device has taken those steps."""

    def stack(self, traces: Sequence[Trace], shape: StackShape) -> Stack:
        """Return a copy of the state of some traces of this fingerprint."""


class Tracer(Protocol):
    """One model on its backend."""

    #: So many forms are traced as soon as they come. A further one has to recur first.
    forms_at_first_sight: int

    @property
    def keras_runs_python(self) -> bool:
        """True if Keras would run the model's Python in every step, and not only to trace it."""

    def trace(self, request: TraceRequest) -> Trace:
        """Trace one step. Raise `Unsupported`, or the model's own error."""

    def keras_step(self, phase: Phase, batch: Any) -> Any:
        """Take a step as `Model.fit` does, and return its logs."""

    def upload(self, array: Any) -> Any:
        """Return the tensor on the device that a program would make of an array."""


def padded_to(models: Sequence[T], width: int) -> list[T]:
    """Fill the rest of a stack's width with its first model."""
    return [*models, *[models[0]] * (width - len(models))]
