"""The steps of several models as one program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.programs import programs
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Unsupported


class StackedSteps:
    """Takes the usual steps of several models, on a copy of their state."""

    def __init__(self, all_steps: Sequence[Steps]) -> None:
        """Stack steps that have one `program_key`, or raise where the backend cannot."""
        usual = [steps.usual for steps in all_steps if steps.usual]
        trace, self._length, _ = usual[0]
        # A power of two, so that a group that loses trials is seldom compiled anew.
        width = 1 << (len(usual) - 1).bit_length()
        self._stack = trace.stack([each.trace for each in usual], width)
        with spending("compiling"):
            self._program = programs.get(trace, self._length, width)

    def run(self, chunk: Chunk) -> None:
        for start in range(0, chunk.count, self._length):
            count = min(self._length, chunk.count - start)
            self._stack.run(self._program, chunk.window(start, self._length), count)

    def wait(self) -> None:
        self._stack.wait()

    def sync(self) -> None:
        """Give each model its state. The stack must not be used afterwards."""
        self._stack.sync()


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
