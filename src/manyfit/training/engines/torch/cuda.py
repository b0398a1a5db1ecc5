"""A recorded step as a CUDA graph, which launches its hundreds of kernels in one call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from manyfit.system.counts import counts
from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.torch.undoing import outcome, undone

Step = Callable[[Sequence[Any]], Any]

#: Other threads hold this while they use the GPU, which a capture forbids.
lock = threading.RLock()


def as_graph(step: Step, state: list[Any], batch: Sequence[Any]) -> Step | None:
    """Capture a step. Return None off a GPU, or if the graph gives other bits than the step."""
    if not is_on_a_gpu():
        return None
    inputs = [leaf.clone() for leaf in batch]
    try:
        with lock, undone(state):
            # A capture that fails can leave CUDA unusable. This shows the usual cause beforehand.
            with _on_the_side(), _refusing_to_wait():
                step(inputs)
                step(inputs)
            wanted = outcome(state)
        graph = torch.cuda.CUDAGraph()
        # If it fails, `torch.cuda.graph` does not go back to the stream on which it was entered.
        with lock, undone(state), _on_the_side() as side, torch.cuda.graph(graph, stream=side):
            results = step(inputs)
        with undone(state):
            graph.replay()
            graph.replay()  # It must draw new random numbers.
            if outcome(state) != wanted:
                raise RuntimeError("it gave another result than the step")
    except RuntimeError as error:
        counts[f"graphs refused, since {str(error).splitlines()[0]}"] += 1
        return None
    counts["graphs"] += 1

    def replay(batch: Sequence[Any]) -> Any:
        for place, leaf in zip(inputs, batch, strict=True):
            place.copy_(leaf)
        graph.replay()
        return results

    return replay


@functools.cache
def _side_stream() -> Any:
    """Return the only side stream, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call,unused-ignore]


@contextlib.contextmanager
def _on_the_side() -> Iterator[Any]:
    """Leave the default stream, as a capture needs of the first call, which sets libraries up."""
    side, main = _side_stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
