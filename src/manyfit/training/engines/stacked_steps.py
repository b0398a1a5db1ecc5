"""The steps of several models as one program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import Chunk, aligned_empty
from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.programs import programs
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import StackShape, Unsupported, padded_to


class StackedSteps:
    """Takes the usual steps of several models, on a copy of their state."""

    def __init__(self, all_steps: Sequence[Steps], shape: StackShape) -> None:
        """Stack steps that have one `program_key`, or raise where the backend cannot."""
        usual = [steps.usual for steps in all_steps if steps.usual]
        trace, self._shape = usual[0].trace, shape
        with spending("compiling"):
            self._program = program_for(all_steps, shape)
            self._stack = trace.stack([each.trace for each in usual], shape)

    def run(self, chunks: Sequence[Chunk], count: int) -> None:
        """Take `count` steps, with a chunk for each model."""
        length, width, has_own_batches = self._shape
        for start in range(0, count, length):
            windows = [
                chunk.window(start, length) for chunk in chunks[: width if has_own_batches else 1]
            ]
            columns = zip(*padded_to(windows, width), strict=True)
            leaves = [*map(_side_by_side, columns)] if has_own_batches else windows[0]
            self._stack.run(self._program, leaves, min(length, count - start))

    def wait(self) -> None:
        self._stack.wait()

    def sync(self) -> None:
        """Give each model its state. The stack must not be used afterwards."""
        self._stack.sync()


def program_for(all_steps: Sequence[Steps], shape: StackShape) -> Any:
    """Return a stack's program, which its members keep alive for the next epoch."""
    assert all_steps[0].usual is not None
    trace = all_steps[0].usual.trace
    key = trace.fingerprint, shape
    held = next((steps.stacks for steps in all_steps if key in steps.stacks), None)
    held = held or {key: programs.get(trace, shape)}
    for steps in all_steps:
        steps.stacks = held
    return held[key]


def shape_of(all_steps: Sequence[Steps]) -> StackShape:
    assert all_steps[0].usual is not None
    # A power of two, so that a group that loses trials is seldom compiled anew.
    width = 1 << (len(all_steps) - 1).bit_length()
    return StackShape(all_steps[0].usual.length, width, len({s.source.key for s in all_steps}) > 1)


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


def _side_by_side(leaves: Sequence[Any]) -> Any:
    first = leaves[0]
    if not isinstance(first, np.ndarray):  # Tensors, which may be on a GPU.
        return keras.ops.stack(list(leaves), axis=1)
    out = aligned_empty((len(first), len(leaves), *first.shape[1:]), first.dtype)
    return np.stack(leaves, axis=1, out=out)
