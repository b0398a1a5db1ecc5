"""A recorded step as a CUDA graph, which launches its hundreds of kernels in one call."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from manyfit.training.engines.torch.recording import Recording, Step, storages_of
from manyfit.training.engines.torch.undoing import bytes_of, reproduces, tried, undone

#: Other threads hold this while they use the GPU, which a capture forbids.
lock = threading.RLock()


class Graph:
    """A graph holds addresses. So it has tensors of its own, which each model borrows in turn.

    Raises:
        RuntimeError: The step cannot be captured, or its graph gives another result.
    """

    def __init__(self, recording: Recording, state: list[Any], batch: Sequence[Any]) -> None:
        # A deep copy keeps which tensors are views of which.
        state, tensors = copy.deepcopy((state, recording.tensors))
        step = functools.partial(recording.with_tensors(tensors).bound(), state)
        self._device = state[0].device
        self._memory, self._numbers = self._memory_of([*state, *tensors]), self._on_host(tensors)
        self._inputs = [leaf.clone() for leaf in batch]
        self._graph = torch.cuda.CUDAGraph()

        def two_steps() -> None:  # The second must draw new random numbers.
            step(self._inputs)
            step(self._inputs)

        with lock:
            # A capture that fails can leave CUDA unusable. This shows the usual cause beforehand.
            with undone(state), _on_the_side(), _refusing_to_wait():
                step(self._inputs)
            # If it fails, `torch.cuda.graph` does not go back to the stream that it was entered on.
            with undone(state), _on_the_side() as side, _with_own_workspaces():  # noqa: SIM117
                with torch.cuda.graph(self._graph, stream=side):
                    self._results = step(self._inputs)
        replayed = tried(lambda: [self._graph.replay() for _ in range(2)], state)
        if not reproduces(two_steps, state, replayed):
            raise RuntimeError("it gave another result than the step")

    def can_play(self, recording: Recording) -> bool:
        """Tell whether the numbers that the graph has taken from the host are still the same."""
        return self._on_host(recording.tensors) == self._numbers

    @contextlib.contextmanager
    def playing(self, recording: Recording, state: list[Any]) -> Iterator[Step]:
        """Yield the step. Its results are the graph's own, which the next step overwrites."""
        memory, written = self._memory_of([*state, *recording.tensors]), len(storages_of(state))
        torch._foreach_copy_(self._memory, memory)
        try:
            yield self._replay
        finally:
            torch._foreach_copy_(memory[:written], self._memory[:written])

    def _replay(self, batch: Sequence[Any]) -> Any:
        for place, leaf in zip(self._inputs, batch, strict=True):
            place.copy_(leaf)
        self._graph.replay()
        return self._results

    def _memory_of(self, tensors: list[Any]) -> list[Any]:
        """Return their storages as bytes, all of which one kernel can copy."""
        storages = storages_of(tensor for tensor in tensors if tensor.device == self._device)
        return [torch.empty(0, dtype=torch.uint8, device=self._device).set_(s) for s in storages]

    def _on_host(self, tensors: list[Any]) -> list[bytes]:
        return [bytes_of(tensor).tobytes() for tensor in tensors if tensor.device != self._device]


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
def _with_own_workspaces() -> Iterator[None]:
    """Have cuBLAS work in the graph's memory. PyTorch 2.13 frees the stream's with any graph."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
