"""Tries steps out on the device, undoes them, and tells whether two ways gave the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from manyfit.training.compat.global_state import RandomState
from manyfit.training.engines.agreement import TOLERANCE

#: So often a step is repeated to see its noise, of which a difference may be so many times.
_REPEATS, _MOST_NOISES = 3, 4


class Outcome(NamedTuple):
    """What steps have left of the global generators and of the variables."""

    randomness: bytes
    tensors: list[Any]

    @classmethod
    def of(cls, state: list[Any]) -> Outcome:
        return cls(RandomState.capture().digest(), [tensor.detach().clone() for tensor in state])

    def has_the_bits_of(self, other: Outcome) -> bool:
        bits = (torch.cat([*map(_as_bytes, each.tensors)]) for each in (self, other))
        return self.randomness == other.randomness and torch.equal(*bits)


@contextlib.contextmanager
def undone(state: list[Any]) -> Iterator[None]:
    """Put the values back at their addresses, which a recording or a CUDA graph holds."""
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


def tried(act: Callable[[], object], state: list[Any]) -> Outcome:
    with undone(state):
        act()
        return Outcome.of(state)


def reproduces(act: Callable[[], object], state: list[Any], wanted: Outcome) -> bool:
    """Ask for equal bits, unless `act` differs from itself, as cuDNN's backward pass does."""
    got = tried(act, state)
    if got.has_the_bits_of(wanted):
        return True
    repeats = [tried(act, state) for _ in range(_REPEATS)]
    if got.randomness != wanted.randomness or all(map(got.has_the_bits_of, repeats)):
        return False
    columns = zip(state, wanted.tensors, got.tensors, *(r.tensors for r in repeats), strict=True)
    return all(_is_within_noise(*column) for column in columns)


def bytes_of(tensor: Any) -> Any:
    return _as_bytes(tensor.detach()).cpu().numpy()


def _is_within_noise(before: Any, wanted: Any, got: Any, *repeats: Any) -> bool:
    if not got.is_floating_point():
        return bool(torch.equal(got, wanted))
    if not torch.equal(got.isfinite(), wanted.isfinite()):
        return False

    def distance(one: Any, other: Any) -> float:
        return float((one.detach().double() - other.double()).nan_to_num().norm())

    noise = max(distance(got, repeat) for repeat in repeats)
    return distance(got, wanted) <= _MOST_NOISES * noise + TOLERANCE * distance(before, wanted)


def _as_bytes(tensor: Any) -> Any:
    flat = tensor.reshape(-1)
    if flat.stride() != (1,):
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8)
