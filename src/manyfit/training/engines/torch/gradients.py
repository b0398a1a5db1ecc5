"""Keeps a step from depending on gradients that outlast it, which a recording starts without."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from manyfit.training.engines.torch.tape import FOREIGN, Tape
from manyfit.training.engines.torch.users_code import culprit

_CARRIES = "the step keeps the gradients of the step before, for want of a `zero_grad()`"


@contextlib.contextmanager
def without_carried_gradients(tape: Tape) -> Iterator[None]:
    """Give each weight a gradient as if from an earlier step, and see if the step clears it."""
    weights = [value for value in tape.state if value.requires_grad and torch.is_grad_enabled()]
    uncleared: list[tuple[Any, str]] = []

    def before_adding(weight: Any, gradients: Any) -> None:
        if id(weight.grad) in tape.forbidden:
            weight.grad = None
            uncleared.append((weight, culprit(sys._getframe())))

    with torch._C._DisableTorchDispatch():
        earlier = [torch.empty_like(weight) for weight in weights]
        adders = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
    with contextlib.ExitStack() as hooks:
        for weight, gradient, adder in zip(weights, earlier, adders, strict=True):
            weight.grad, tape.forbidden[id(gradient)] = gradient, _CARRIES
            hooks.enter_context(adder.register_prehook(functools.partial(before_adding, weight)))
        try:
            yield
        finally:
            for weight in weights:
                if id(weight.grad) in tape.forbidden:
                    weight.grad = None
            tape.forbidden.clear()
            _release_strangers(tape)
    for weight, line in uncleared:
        if weight.grad is not None:
            tape.refusal = tape.refusal or _CARRIES + line


def _release_strangers(tape: Tape) -> None:
    """Give back their gradients. A single number is a factor, whose gradient nobody wants."""
    for tensor, gradient, use in tape.strangers.values():
        if tensor.grad is not None and tensor.numel() > 1:
            tape.refusal = tape.refusal or FOREIGN + use
        tensor.grad = gradient
