"""One trial's steps: traced for each form of batch or, where that cannot be done, Keras's own."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from manyfit.system.stopwatch import spending
from manyfit.training.batches.base import ChunkRequest, ChunkSource
from manyfit.training.batches.chunks import Chunk, Form, batches_to_a_chunk, form_of
from manyfit.training.compat.keras_api import overrides
from manyfit.training.compat.metrics import metrics_result
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.batch_hooks import BatchHooks
from manyfit.training.engines.programs import programs
from manyfit.training.engines.tracing import (
    NotYet,
    Phase,
    StackShape,
    Trace,
    Tracer,
    TraceRequest,
    Unsupported,
)
from manyfit.training.inspection.users_lines import innermost_line
from manyfit.training.spec.tuning import Tuning

_MOST_FORMS = 32
#: A form that has come so often is likely to repay being traced.
_SIGHTINGS_TO_TRACE = 16
#: Callbacks may outdate the traces so often, and once more for so many steps that are taken.
_RENEWALS, _STEPS_FOR_A_RENEWAL = 8, 256


class Traced(NamedTuple):
    """A traced step, and its program for a chunk of `length` batches."""

    trace: Trace
    length: int
    program: Any


class Steps:
    """The training or the validation steps of one model.

    Keras traces a step when it first takes it, and a callback may have changed the model by then.
    So the steps are traced at the same moments, and again when Keras would trace anew.

    Args:
        model: What is traced: the trial's model, or a part of it that shares its variables.
    """

    def __init__(
        self,
        trial: Trainable,
        phase: Phase,
        source: ChunkSource,
        tracer: Tracer,
        tuning: Tuning,
        model: Any = None,
    ) -> None:
        self.phase, self.source = phase, source
        self.hooks = BatchHooks(trial.callbacks.given, phase, trial.model.steps_per_execution)
        #: Why nothing more is traced.
        self.refusal: str | None = None
        #: Why these steps cannot be stacked, once that is known.
        self.why_not_stacked: str | None = None
        #: The number of steps that Keras has taken, by the reason. None counts the others.
        self.taken: Counter[str | None] = Counter()
        self.last_epoch_logs: Logs = {}
        #: How a group has gone through these steps, as the words before "a group of".
        self.together = "each batch read once for"
        #: The program of the stack that these steps are in, which the cache may have no room for.
        self.stacks: dict[tuple[str, StackShape], Any] = {}
        self._trial, self._tracer, self._tuning = trial, tracer, tuning
        self._model = trial.model if model is None else model
        self._has_own_logs = overrides(self._model, f"{phase}_step", "compute_metrics")
        self._keeps_logs = self._has_own_logs or self.hooks.are_loud or self.hooks.halt
        self._usual_form: Form | None = None
        self._traced: dict[Form, Traced] = {}
        self._sightings: Counter[Form] = Counter()
        self._function: Any = None
        self._renewals = 0
        #: The steps that had been taken when Keras last made its function.
        self._taken_before = 0
        #: What took the last step: a trace, or Keras, which left these logs.
        self._last: Trace | Logs | None = None

    @property
    def usual(self) -> Traced | None:
        """The step for most of the batches, if it has been traced."""
        return self._traced.get(self._usual_form) if self._usual_form else None

    @property
    def program_key(self) -> tuple[object, ...] | None:
        """A value that is equal for steps that a group can take together. None if there is none."""
        if (usual := self.usual) is None or not usual.trace.is_self_contained:
            return None
        return usual.trace.fingerprint, usual.length, self._usual_form, self.source.key_without_rows

    @property
    def computation(self) -> tuple[object, ...] | None:
        """A value that is equal only for steps that make the same of equal variables and batches.

        None unless every form of batch is known ahead, and has been traced.
        """
        forms = [form_of(sample) for sample in self.source.samples()]
        traces = [t.trace for form in forms if form and (t := self._known(form))]
        if not forms or len(traces) < len(forms) or not all(t.is_self_contained for t in traces):
            return None
        logs = (trace.log_layout.logs(range(trace.log_layout.size)) for trace in traces)
        return *forms, *logs, *((trace.fingerprint, trace.constants) for trace in traces)

    @property
    def shared(self) -> list[str]:
        """What these steps share with those of other trials, in words for `engine_reason`."""
        is_padded = self.usual is not None and self.usual.trace.pads_widths
        return ["padded to share its program with other widths"] * is_padded

    @property
    def why_keras_steps(self) -> str | None:
        """The reason, if Keras has taken most of the steps."""
        if 2 * self.taken[None] >= self.taken.total():
            return None
        return self.refusal or next(reason for reason, _ in self.taken.most_common() if reason)

    def refresh(self) -> None:
        """Forget the traces if callbacks have outdated them."""
        # `compile` and `make_train_function(force=True)` replace it; making it traces nothing.
        getattr(self._model, f"make_{self.phase}_function")()
        function = getattr(self._model, f"{self.phase}_function")
        if function is not self._function:
            self._function, self.refusal, self._taken_before = function, None, self.taken.total()
            self._forget()
        elif not all(traced.trace.is_current() for traced in self._traced.values()):
            self._forget()

    def prepare(self) -> None:
        """Trace the forms that are known ahead, unless a hook may yet change the model."""
        self.refresh()
        for sample in () if self.hooks.are_loud else self.source.samples():
            self._traced_for(Chunk.of(sample), 0)

    def chunks(
        self, epoch: int, announce: Callable[[int], None], circumstances: Circumstances
    ) -> Iterator[Chunk]:
        if self.source.samples():
            takes_turns = self.hooks.are_loud and circumstances.may_steer_its_data
        else:  # A data set of the trial's own may share a random generator with any Python.
            takes_turns = self.hooks.are_loud or self._tracer.keras_runs_python
        request = ChunkRequest(
            epoch,
            self._tuning.longest_chunk,
            self._tracer.upload,
            may_stay_on_gpu=not circumstances.is_retry,
            may_read_ahead=not takes_turns,
            announce=announce,
        )
        chunks = self.source.chunks(request)
        while True:
            with spending("input"):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def is_usual(self, chunk: Chunk) -> bool:
        return chunk.form == self._usual_form

    def has_traced(self, chunk: Chunk) -> bool:
        return chunk.form in self._traced

    def uploaded(self, chunk: Chunk) -> Chunk:
        """Upload a chunk once for several trials, each of which would copy its arrays."""
        if not (self.usual and self.is_usual(chunk) and chunk.count <= self.usual.length):
            return chunk
        with spending("input"):
            leaves = chunk.window(0, self.usual.length)
            return replace(chunk, leaves=[*map(self._tracer.upload, leaves)])

    def take(self, chunk: Chunk, start: int, most: int) -> int:
        """Take up to `most` steps from a batch of the chunk on, and return how many that were."""
        if self.hooks.are_loud:
            self.refresh()
        traced = self._traced_for(chunk, start)
        if isinstance(traced, str):
            self._last = self._tracer.keras_step(self.phase, chunk.batch(start))
            self.taken[traced] += 1
            return 1
        self._last, length, program = traced
        count = traced.trace.run(program, chunk.window(start, length), min(most, length))
        self.taken[None] += count
        return count

    def logs(self) -> Logs:
        """Return what the last step has returned."""
        if isinstance(self._last, dict):
            return self._last
        if self._last is None or not self._keeps_logs:
            return dict(self._model.get_metrics_result())
        return self._last.log_layout.logs([*map(_as_number, self._last.log_values)])

    def epoch_logs(self) -> Logs:
        """Return the metrics or, as Keras does if they have other names, the last step's logs."""
        metrics = metrics_result(self._model)
        logs = self.logs() if self._has_own_logs else metrics
        self.last_epoch_logs = metrics if logs.keys() == metrics.keys() else logs
        return dict(self.last_epoch_logs)

    def on_stacked(self, count: int) -> None:
        """Hear that a stack has taken so many of these steps."""
        self._last = None
        self.taken[None] += count
        self.hooks.after(count, dict)

    def _forget(self) -> None:
        self._renewals += bool(self._traced)
        self._traced.clear()

    def _known(self, form: Form) -> Traced | None:
        accepting = (traced for traced in self._traced.values() if traced.trace.accepts(form))
        return self._traced.get(form) or next(accepting, None)

    def _traced_for(self, chunk: Chunk, index: int) -> Traced | str:
        """Return the traced step for a batch, or else the reason why Keras has to take it."""
        if (form := chunk.form) is None:
            return "the batches hold sparse or ragged tensors"
        if traced := self._known(form):
            return traced
        if reason := self.refusal or self._why_not_now(form):
            return reason
        try:
            with spending("compiling"):
                traced = self._traced[form] = self._trace(chunk.batch(index), form)
        except Unsupported as refusal:
            if not isinstance(refusal, NotYet) or self.taken.total() > self._taken_before:
                self.refusal = str(refusal)
            return str(refusal)
        except Exception as error:
            # If the fault is the model's, Keras is about to raise it in its own words.
            place = innermost_line(traceback.walk_tb(error.__traceback__))
            self.refusal = f"tracing raised {type(error).__name__}{place}"
            return self.refusal
        self._trial.on_traced()
        return traced

    def _why_not_now(self, form: Form) -> str | None:
        if self._renewals > _RENEWALS + self.taken.total() // _STEPS_FOR_A_RENEWAL:
            return "a callback keeps changing what the step reads"
        if len(self._traced) < _MOST_FORMS:
            self._sightings[form] += 1
            has_room = len(self._traced) < self._tracer.forms_at_first_sight
            if has_room or self._sightings[form] >= _SIGHTINGS_TO_TRACE:
                return None
        return "the shapes of the batches seldom repeat"

    def _trace(self, batch: Any, form: Form) -> Traced:
        self._usual_form, hooks = self._usual_form or form, self.hooks
        request = TraceRequest(
            self._model,
            self.phase,
            batch,
            form,
            self._usual_form,
            self.source.steps_per_epoch,
            self._tuning,
            keeps_logs=self._keeps_logs,
            halts=hooks.halt,
            may_pad=not hooks.are_loud,
        )
        trace, length = self._tracer.trace(request), 1
        loops = trace.suits_a_loop and request.steps_per_epoch > 1 and not hooks.are_loud
        if loops and request.is_usual:
            length = batches_to_a_chunk(batch, self._tuning.longest_chunk, self.source.chunk_bytes)
        elif self.usual and self.usual.trace.fingerprint == trace.fingerprint:
            length = self.usual.length  # Its rows are padded.
        # A stack returns no logs, so the metrics must be able to stand in for them.
        if hooks.are_loud:
            self.why_not_stacked = "a callback runs between the batches"
        elif self._has_own_logs and (
            hooks or trace.log_layout.names != self._model.get_metrics_result().keys()
        ):
            self.why_not_stacked = f"`{self.phase}_step` has logs of its own"
        return Traced(trace, length, programs.get(trace, length))


def _as_number(value: Any) -> Any:
    """Read a scalar from the device, in a fraction of the time that Keras's own way takes."""
    is_scalar = getattr(value, "shape", None) == () and "string" not in str(value.dtype)
    return float(value) if is_scalar else value
