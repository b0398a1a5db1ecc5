"""Plays the recordings of one fingerprint: call by call or, on a GPU, as one CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from manyfit.system.counts import counts
from manyfit.training.compat.keras_api import is_on_a_gpu, keras
from manyfit.training.engines.torch import cuda
from manyfit.training.engines.torch.recording import Recording, Step

#: A capture takes about as long as so many steps that are played call by call.
_STEPS_TO_CAPTURE = 8


class Player:
    def __init__(self) -> None:
        self._graph: cuda.Graph | None = None
        self._may_capture, self._steps = is_on_a_gpu(), 0

    def play(
        self,
        recording: Recording,
        state: list[Any],
        batches: Iterable[Sequence[Any]],
        count: int,
        halts: Callable[[list[Any]], bool] = lambda results: False,
    ) -> tuple[int, list[Any]]:
        """Take a step on each of `count` batches. Return how many it took, and the last results."""
        first = next(batches := iter(batches))
        self._steps, taken = self._steps + count, 0
        with recording.below_autograd(), _flushing_subnormals():
            with self._playing(recording, state, first) as step:
                for batch in itertools.chain([first], batches):
                    results, taken = step(batch), taken + 1
                    if halts(results):
                        break
            if self._graph:
                results = [each.clone() if torch.is_tensor(each) else each for each in results]
        return taken, results

    def _playing(
        self, recording: Recording, state: list[Any], batch: Sequence[Any]
    ) -> contextlib.AbstractContextManager[Step]:
        if self._may_capture and self._steps >= _STEPS_TO_CAPTURE:
            self._may_capture = False
            try:
                self._graph = cuda.Graph(recording, state, batch)
                counts["graphs"] += 1
            except RuntimeError as error:
                counts[f"graphs refused, since {str(error).splitlines()[0]}"] += 1
        if self._graph and self._graph.can_play(recording):
            return self._graph.playing(recording, state)
        return contextlib.nullcontext(functools.partial(recording.bound(), state))


def batches_in(chunk: list[Any], count: int, sample: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Return a chunk's first batches, as tensors of the sample's types."""
    dtypes = (keras.backend.standardize_dtype(leaf.dtype) for leaf in sample)
    leaves = map(keras.ops.convert_to_tensor, (leaf[:count] for leaf in chunk), dtypes)
    return zip(*(leaf.unbind() for leaf in leaves), strict=True)


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextlib.contextmanager
def _flushing_subnormals() -> Iterator[None]:
    """Flush subnormal numbers, as TensorFlow and JAX do. Dead units' momenta would be slow."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
