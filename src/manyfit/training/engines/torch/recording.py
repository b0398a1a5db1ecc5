"""A tape's function, and the playing of it: call by call or, on a GPU, as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        digest = hashlib.sha256(self.source.encode())
        for item in self.given:
            if torch.is_tensor(item):
                digest.update(repr((item.shape, item.dtype)).encode() + bytes_of(item).tobytes())
            else:  # A function's `repr` has its address.
                digest.update((item.__name__ if inspect.isfunction(item) else repr(item)).encode())
        return digest.hexdigest()

    def bound(self) -> Callable[[list[Any], Sequence[Any]], Any]:
        """Return the step as a function of the state and a batch, which gives the gradients."""
        given = [i._op if isinstance(i, torch._ops.OpOverload) else i for i in self.given]
        return functools.partial(_function_of(self.source), given)

    @contextlib.contextmanager
    def below_autograd(self) -> Iterator[None]:
        mode = torch.set_grad_enabled(self.keeps_workspaces)
        with mode, torch._C._AutoDispatchBelowADInplaceOrView():
            yield


class Player:
    """Plays recordings on one state. A CUDA graph holds addresses, so trials share no player."""

    def __init__(self) -> None:
        self._key: object = None
        self._step: Callable[[Sequence[Any]], Any]

    @staticmethod
    def batches(chunk: list[Any], count: int) -> Iterator[Sequence[Any]]:
        return zip(*(keras.ops.convert_to_tensor(s[:count]).unbind() for s in chunk), strict=True)

    def play(self, recording: Recording, state: list[Any], batches: Iterable[Sequence[Any]]) -> Any:
        """Take a step on each batch, and return the gradients of the last."""
        key, gradients = (recording, [value.data_ptr() for value in state]), None
        with recording.below_autograd(), _flushing_subnormals():
            for batch in batches:
                if key is not self._key and key != self._key:
                    self._step = functools.partial(recording.bound(), state)
                    self._step = cuda.as_graph(self._step, state, batch) or self._step
                self._key, gradients = key, self._step(batch)
        return gradients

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
