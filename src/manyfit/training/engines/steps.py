"""One trial's traced steps, and the compiled programs that all trials of this process share."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.batches.base import Chunk, ChunkSource
from manyfit.training.engines.tracing import Phase, Trace, TraceRequest, Unsupported
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

#: A chunk should stay in the processor's cache between being gathered and being read.
_CHUNK_BYTES = 4 << 20


class ProgramCache:
    """Compiled programs by fingerprint. The least recently used go first."""

    def __init__(self, most: int = 64, most_bytes: int = 256 << 20) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._kept: OrderedDict[tuple[str, int, int], tuple[Any, int]] = OrderedDict()
        self.compilations = 0

    def get(self, trace: Trace, length: int, width: int = 1) -> Any:
        key = trace.fingerprint, length, width
        if key not in self._kept:
            self._kept[key] = trace.compile(length, width), trace.retains
            self.compilations += 1
        self._kept.move_to_end(key)
        program = self._kept[key][0]
        while len(self._kept) > self._most or self._retained() > self._most_bytes:
            self._kept.popitem(last=False)
        return program

    def _retained(self) -> int:
        return sum(size for _, size in self._kept.values())


programs = ProgramCache()


@dataclass(frozen=True)
class _Shape:
    """The step for one size of batch, and its program for a chunk of `length` batches."""

    trace: Trace
    length: int
    program: Any


class Steps:
    """The training or the validation steps of one model, ready for each size of batch."""

    def __init__(
        self,
        trace: Callable[[TraceRequest], Trace],
        model: Any,
        phase: Phase,
        source: ChunkSource,
        tuning: Tuning,
        *,
        may_keep_data: bool,
    ) -> None:
        self.phase, self.source, self._may_keep_data = phase, source, may_keep_data
        #: Why these steps could not be stacked, once that has been tried.
        self.why_not_stacked: str | None = None
        self._shapes: dict[int, _Shape] = {}
        self._running: Trace | None = None
        for size, batch in source.samples().items():
            leaves = nest.leaves(batch)
            if any(leaf.dtype.kind == "U" for leaf in leaves):
                raise Unsupported("the data holds text")
            is_first = not self._shapes
            traced = trace(
                TraceRequest(model, phase, batch, is_first, source.steps_per_epoch, tuning)
            )
            if traced.log_names != set(model.get_metrics_result()):
                raise Unsupported(f"`{phase}_step` returns other logs than the model's metrics")
            batch_bytes, length = sum(leaf.nbytes for leaf in leaves), 1
            if size == source.batch_size and traced.suits_a_loop:
                length = max(1, min(tuning.longest_chunk, _CHUNK_BYTES // max(batch_bytes, 1)))
            self._shapes[size] = _Shape(traced, length, programs.get(traced, length))
            self.row_bytes = batch_bytes // size

    @property
    def fingerprint(self) -> str:
        return ",".join(shape.trace.fingerprint for shape in self._shapes.values())

    @property
    def length(self) -> int:
        """The most steps to a call."""
        return max(shape.length for shape in self._shapes.values())

    @property
    def suits_stacking(self) -> bool:
        whole = self._shapes.get(self.source.batch_size)
        return whole is not None and whole.trace.suits_stacking

    def is_whole(self, chunk: Chunk) -> bool:
        return chunk.batch_size == self.source.batch_size

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        lengths = {size: shape.length for size, shape in self._shapes.items()}
        upload = next(iter(self._shapes.values())).trace.upload
        chunks = self.source.chunks(epoch, lengths, upload, may_stay_on_gpu=self._may_keep_data)
        while True:
            with spending("input"):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def as_tensors(self, chunk: Chunk) -> Chunk:
        """Upload a chunk once for several trials, each of which would copy its arrays."""
        upload = self._shapes[chunk.batch_size].trace.upload
        with spending("input"):
            return replace(chunk, leaves=[*map(upload, chunk.leaves)])

    def run(self, chunk: Chunk) -> None:
        shape = self._shapes[chunk.batch_size]
        if self._running is not shape.trace:
            self.sync()
        self._running = shape.trace
        shape.trace.run(shape.program, chunk.leaves, chunk.count)

    def wait(self) -> None:
        if self._running is not None:
            self._running.wait()

    def sync(self) -> None:
        """Leave the state in the model's variables. Until then the model must not be used."""
        if self._running is not None:
            self._running.sync()


class StackedSteps:
    """The steps of several models on whole batches, as one program on a copy of their state."""

    def __init__(self, all_steps: Sequence[Steps]) -> None:
        """Stack steps of one fingerprint, or raise where the backend cannot."""
        for steps in all_steps:
            steps.sync()
        if not all(steps.source.batch_size in steps._shapes for steps in all_steps):
            raise Unsupported("the data is less than a batch")
        shapes = [steps._shapes[steps.source.batch_size] for steps in all_steps]
        # A power of two, so that a group that loses trials is seldom compiled anew.
        width = 1 << (len(all_steps) - 1).bit_length()
        with spending("compiling"):
            self._program = programs.get(shapes[0].trace, shapes[0].length, width)
        self._state = shapes[0].trace.stack([shape.trace for shape in shapes], width)

    def run(self, chunk: Chunk) -> None:
        self._state.run(self._program, chunk.leaves, chunk.count)

    def wait(self) -> None:
        self._state.wait()

    def sync(self) -> None:
        """Give each model its state. The stack must not be used afterwards."""
        self._state.sync()


@contextlib.contextmanager
def trying_to_stack(all_steps: Sequence[Steps]) -> Iterator[None]:
    """End the block on an error, and note on each of the steps why they are not stacked.

    One by one, they then show whose fault it was. It may also be that an operation has no batched
    form, or that the stack needs too much memory.
    """
    try:
        yield
    except Exception as error:
        reason = (
            str(error) if isinstance(error, Unsupported) else f"it raised {type(error).__name__}"
        )
        for steps in all_steps:
            steps.why_not_stacked = reason
