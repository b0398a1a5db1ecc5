"""Has a recorded step on a CPU use PyTorch's own LSTM and GRU, as Keras does on a GPU.

Keras's loop indexes the inputs at each time, so its backward pass is quadratic in their length.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from manyfit.training.compat.keras_api import is_on_a_gpu, keras
from manyfit.training.engines.patches import GRU_LOOP, LSTM_LOOP

#: A shorter loop gains little, and can be stacked.
_FEWEST_TIMES = 8
_USUAL = keras.activations.tanh, keras.activations.sigmoid


@contextlib.contextmanager
def with_own_kernels(*, keeps_workspaces: bool) -> Iterator[None]:
    """The LSTM's kernel asks for autograd's mode, of which a replay has only this one."""

    def preferring(kernel: Callable[..., Any], loop: Callable[..., Any]) -> Callable[..., Any]:
        def either(*given: Any, **named: Any) -> Any:
            result = (
                kernel(*given, **named) if torch.is_grad_enabled() == keeps_workspaces else None
            )
            return result or loop(*given, **named)

        names = [[*inspect.signature(each).parameters] for each in (kernel, loop)]
        return either if names[0] == names[1] else loop

    with contextlib.ExitStack() as patches:
        for patch, kernel in () if is_on_a_gpu() else ((LSTM_LOOP, _lstm), (GRU_LOOP, _gru)):
            with contextlib.suppress(AttributeError):  # Another Keras has no such loop.
                patches.enter_context(patch.applied(functools.partial(preferring, kernel)))
        yield


def _lstm(
    inputs: Any,
    initial_state_h: Any,
    initial_state_c: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool,
    batch_first: bool,
) -> Any:
    states = [initial_state_h, initial_state_c]
    if not (batch_first and _suits(inputs, states, bias, activation, recurrent_activation)):
        return None
    weights = [kernel.t().contiguous(), recurrent_kernel.t().contiguous()]
    weights += [bias, torch.zeros_like(bias)]
    return _run(torch.lstm, inputs, [state[None] for state in states], weights, return_sequences)


def _gru(
    inputs: Any,
    initial_state: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool,
) -> Any:
    if not _suits(inputs, [initial_state], bias, activation, recurrent_activation):
        return None

    def reordered(weight: Any) -> Any:
        update, reset, new = weight.chunk(3, dim=1)
        return torch.cat([reset, update, new], dim=1)

    weights = [reordered(kernel).t(), reordered(recurrent_kernel).t(), *reordered(bias).unbind()]
    return _run(torch.gru, inputs, initial_state[None], weights, return_sequences)


def _suits(inputs: Any, states: list[Any], bias: Any, *activations: Any) -> bool:
    if bias is None or activations != _USUAL or torch.is_autocast_enabled("cpu"):
        return False
    is_plain = inputs.dtype == torch.float32 and inputs.device.type == "cpu" and inputs.ndim == 3
    has_a_state_a_row = all(state.shape[:-1] == inputs.shape[:1] for state in states)
    return (
        is_plain and has_a_state_a_row and inputs.numel() > 0 and inputs.shape[1] >= _FEWEST_TIMES
    )


def _run(layer: Any, inputs: Any, states: Any, weights: list[Any], return_sequences: bool) -> Any:
    """Return what Keras's loops do: the last output, the outputs, and the states."""
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
    outputs, *last = layer(
        inputs, states, weights, train=torch.is_grad_enabled(), batch_first=True, **options
    )
    last = [state.squeeze(0) for state in last]
    return last[0], outputs if return_sequences else last[0].unsqueeze(1), last
