"""Undoes steps on the device, at the addresses that a recording or a CUDA graph holds."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from manyfit.training.compat.global_state import RandomState


@contextlib.contextmanager
def undone(state: list[Any]) -> Iterator[None]:
    before = [(tensor, tensor.detach().clone(), tensor.grad) for tensor in state]
    randomness = RandomState.capture()
    for tensor in state:
        tensor.grad = None
    try:
        yield
    finally:
        randomness.install()
        for tensor, value, gradient in before:
            tensor.detach().copy_(value)
            tensor.grad = gradient


def outcome(state: list[Any]) -> bytes:
    """Return a digest of the variables and of the global generators."""
    digest = hashlib.sha256(RandomState.capture().digest())
    for tensor in state:
        digest.update(bytes_of(tensor))
    return digest.digest()


def bytes_of(tensor: Any) -> Any:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")  # With a stride of 1.
    return flat.copy_(tensor.detach().flatten()).view(torch.uint8).numpy()
