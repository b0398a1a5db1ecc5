"""A tape's function, and the playing of it: call by call or, on a GPU, as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.torch import cuda
from manyfit.training.engines.torch.undoing import bytes_of


@dataclass(frozen=True, eq=False)
class Recording:
    #: The source of `step(given, state, batch)`, with only made-up names and PyTorch's keywords.
    source: str
    #: The step's operations and constants.
    given: list[Any]
    #: Some kernels ask for autograd's mode, to keep what their backward pass needs.
    keeps_workspaces: bool

    def digest(self) -> str:
        """Return a digest of all but the tensors' values."""
        digest = hashlib.sha256(self.source.encode())
        for item in self.given:
            if torch.is_tensor(item):
                digest.update(repr((item.shape, item.dtype)).encode())
            else:  # A function's `repr` has its address.
                digest.update((item.__name__ if inspect.isfunction(item) else repr(item)).encode())
        return digest.hexdigest()

    def constants(self) -> bytes:
        """Return a digest of the tensors' values, which a callback may change in place."""
        digest = hashlib.sha256()
        for tensor in filter(torch.is_tensor, self.given):
            digest.update(bytes_of(tensor))
        return digest.digest()

    def bound(self) -> Callable[[list[Any], Sequence[Any]], Any]:
        """Return the step as a function of the state and a batch, which gives its results."""
        given = [i._op if isinstance(i, torch._ops.OpOverload) else i for i in self.given]
        return functools.partial(_function_of(self.source), given)

    @contextlib.contextmanager
    def below_autograd(self) -> Iterator[None]:
        mode = torch.set_grad_enabled(self.keeps_workspaces)
        with mode, torch._C._AutoDispatchBelowADInplaceOrView():
            yield


class Player:
    """Plays recordings on one state. A CUDA graph holds addresses, so trials share no player."""

    def __init__(self, sample: Sequence[Any]) -> None:
        self._dtypes = [keras.backend.standardize_dtype(leaf.dtype) for leaf in sample]
        self._key: object = None
        self._step: cuda.Step | None = None

    def batches(self, chunk: list[Any], count: int) -> Iterator[Sequence[Any]]:
        """Return a chunk's first batches, as tensors of the sample's types."""
        leaves = map(keras.ops.convert_to_tensor, (leaf[:count] for leaf in chunk), self._dtypes)
        return zip(*(leaf.unbind() for leaf in leaves), strict=True)

    @contextlib.contextmanager
    def playing(self, recording: Recording, state: list[Any]) -> Iterator[cuda.Step]:
        """Yield the function that takes a step on a batch, and returns the recording's results."""
        if (key := (recording, [value.data_ptr() for value in state])) != self._key:
            self._key, self._step = key, None

        def step(batch: Sequence[Any]) -> Any:
            if self._step is None:
                plain = functools.partial(recording.bound(), state)
                self._step = cuda.as_graph(plain, state, batch) or plain
            return self._step(batch)

        with recording.below_autograd(), _flushing_subnormals():
            yield step

    def wait(self) -> None:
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


@functools.lru_cache(maxsize=16)
def _function_of(source: str) -> Any:
    names: dict[str, Any] = {}
    exec(compile(source, "<recorded step>", "exec"), names)
    return names["step"]
