"""One trial's traced steps, and the compiled programs that all trials of this process share."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.batches import chunks
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.tracing import Phase, Trace, Tracer, Unsupported
from manyfit.training.spec import nest
from manyfit.training.trainer.live_trial import LiveTrial

# A stack of batches should stay in the processor's cache between being gathered and being read.
_STACK_BYTES = 4 << 20
# A `Stop` is heard only between two stacks.
_LONGEST_STACK = 64


class Programs:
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


programs = Programs()


@dataclass(frozen=True)
class _Shape:
    trace: Trace
    length: int
    program: Any


class Steps:
    """The training or the validation steps of one model on one feed, ready for each batch size."""

    def __init__(self, tracer: Tracer, trial: LiveTrial, phase: Phase, feed: ArrayBatches) -> None:
        self.phase, self.feed, model = phase, feed, trial.model
        #: Why they could not be stacked, once that has been tried.
        self.refusal: str | None = None
        self._may_keep_data = trial.attempt == 1  # A later one may lack memory.
        self._shapes: dict[int, _Shape] = {}
        self._running: Trace | None = None
        steps = self.in_an_epoch = min(feed.steps or feed.batches_in_a_lap, feed.batches_in_a_lap)
        for size in feed.batch_sizes:
            batch, is_first = feed.sample(size), not self._shapes
            if any(leaf.dtype.kind == "U" for leaf in nest.leaves(batch)):
                raise Unsupported("the data holds text")
            trace = tracer(model, phase, batch, is_first_shape=is_first, epoch_steps=steps)
            if trace.log_names != set(model.get_metrics_result()):
                raise Unsupported(f"`{phase}_step` returns other logs than the model's metrics")
            length = _stack_length(batch) if size == feed.batch_size and trace.suits_a_loop else 1
            self._shapes[size] = _Shape(trace, length, programs.get(trace, length))

    @property
    def fingerprint(self) -> str:
        return ",".join(shape.trace.fingerprint for shape in self._shapes.values())

    @property
    def length(self) -> int:
        """The most steps to a call."""
        return max(shape.length for shape in self._shapes.values())

    @property
    def suits_a_stack(self) -> bool:
        whole = self._shapes.get(self.feed.batch_size)
        return whole is not None and whole.trace.suits_a_stack

    def is_whole(self, stack: Chunk) -> bool:
        return stack.batch_size == self.feed.batch_size

    def stacks(self, epoch: int) -> Iterator[Chunk]:
        lengths = {size: shape.length for size, shape in self._shapes.items()}
        upload = next(iter(self._shapes.values())).trace.upload
        return chunks.stacks(self.feed, epoch, lengths, upload, may_stay=self._may_keep_data)

    def as_tensors(self, stack: Chunk) -> Chunk:
        """For a stack that several will take, each of which would copy its arrays."""
        upload = self._shapes[stack.batch_size].trace.upload
        with spending("input"):
            return replace(stack, leaves=[*map(upload, stack.leaves)])

    def run(self, stack: Chunk) -> None:
        shape = self._shapes[stack.batch_size]
        if self._running is not shape.trace:
            self.sync()
        self._running = shape.trace
        shape.trace.run(shape.program, stack.leaves, stack.count)

    def wait(self) -> None:
        if self._running is not None:
            self._running.wait()

    def sync(self) -> None:
        """Leave the state in the model's variables. Until then the model must not be used."""
        if self._running is not None:
            self._running.sync()


class Stacked:
    """The steps of several models on whole batches, as one program on a copy of their state."""

    def __init__(self, members: Sequence[Steps]) -> None:
        """For steps of one fingerprint. Raises where the backend cannot stack them."""
        for steps in members:
            steps.sync()
        if not all(steps.feed.batch_size in steps._shapes for steps in members):
            raise Unsupported("the data is less than a batch")
        shapes = [steps._shapes[steps.feed.batch_size] for steps in members]
        # A power of two, so that a group that loses members is seldom compiled anew.
        width = 1 << (len(members) - 1).bit_length()
        with spending("compiling"):
            self._program = programs.get(shapes[0].trace, shapes[0].length, width)
        self._runner = shapes[0].trace.side_by_side([shape.trace for shape in shapes], width)

    def run(self, stack: Chunk) -> None:
        self._runner.run(self._program, stack.leaves, stack.count)

    def wait(self) -> None:
        self._runner.wait()

    def sync(self) -> None:
        """Leave each model its state. That is the end of this."""
        self._runner.sync()


@contextlib.contextmanager
def trying_to_stack(members: Sequence[Steps]) -> Iterator[None]:
    """An error ends the block, and leaves each its `refusal`.

    Apart, they show whose fault it was. It may also be that an operation has no batched form, or
    that they need too much memory.
    """
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, Unsupported)
        for steps in members:
            steps.refusal = str(error) if is_explained else f"it raised {type(error).__name__}"


def _stack_length(batch: Any) -> int:
    size = sum(leaf.nbytes for leaf in nest.leaves(batch))
    return max(1, min(_LONGEST_STACK, _STACK_BYTES // max(size, 1)))
