"""The sweep of `models.mlp` as one `vmap`, without Keras: the limit of what stacking can give.

It has the same layers, dropout and Adam, and validates after each epoch. It leaves out the last
partial batch and the training metrics, and saves nothing.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

_UNITS, _KEPT = 64, 0.8
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7


def stacked_mlps(workload: Workload) -> float:
    """Return the best validation accuracy."""
    x, y, validation = workload.load()
    generator, size = np.random.default_rng(0), workload.batch_size
    rates = np.float32([point["lr"] for point in workload.points])
    weights = []
    for rows, columns in ((x.shape[1], _UNITS), (_UNITS, 10)):
        kernel = generator.uniform(-1, 1, (rows, columns)) * np.sqrt(6 / (rows + columns))
        weights += [np.float32([each] * len(rates)) for each in (kernel, np.zeros(columns))]
    orders = [generator.permutation(len(x)) for _ in range(workload.epochs)]
    epochs = [order[: len(x) - len(x) % size].reshape(-1, size) for order in orders]
    train = _on_torch if os.environ["KERAS_BACKEND"] == "torch" else _on_jax
    return float(train(weights, rates, epochs, x, y, *validation).max())


def _logits(weights: list[Any], x: Any, mask: Any = _KEPT) -> Any:
    hidden = (x @ weights[0] + weights[1]).clip(min=0) * (mask / _KEPT)
    return hidden @ weights[2] + weights[3]


def _adam(weight: Any, m: Any, v: Any, gradient: Any, rate: Any, step: Any) -> tuple[Any, ...]:
    m, v = m + (gradient - m) * (1 - _BETA_1), v + (gradient * gradient - v) * (1 - _BETA_2)
    rate = rate * (1 - _BETA_2**step) ** 0.5 / (1 - _BETA_1**step)
    return weight - rate * m / (v**0.5 + _EPSILON), m, v


def _on_jax(weights: Any, rates: Any, epochs: list[Any], *data: Any) -> Any:
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, x: Any, y: Any, mask: Any) -> Any:
        return -jax.nn.log_softmax(_logits(weights, x, mask))[jnp.arange(len(y)), y].mean()

    @jax.jit
    def epoch(state: Any, batches: Any, x: Any, y: Any, x_val: Any, y_val: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            variables, count = state
            key = jax.random.fold_in(jax.random.key(0), count)
            batch = x[rows], y[rows], jax.random.bernoulli(key, _KEPT, (len(rows), _UNITS))

            def of_one(variables: Any, rate: Any) -> Any:
                gradients = jax.grad(loss)([each[0] for each in variables], *batch)
                pairs = zip(variables, gradients, strict=True)
                return [_adam(*each, gradient, rate, count + 1) for each, gradient in pairs]

            return (jax.vmap(of_one)(variables, rates), count + 1), None

        state = jax.lax.scan(step, state, batches)[0]
        logits = jax.vmap(_logits, (0, None))([each[0] for each in state[0]], x_val)
        return state, (logits.argmax(-1) == y_val).mean(-1)

    state, data = ([(w, 0 * w, 0 * w) for w in weights], np.int32(0)), jax.device_put(data)
    for batches in epochs:
        state, accuracies = epoch(state, batches, *data)
    return accuracies


def _on_torch(weights: Any, rates: Any, epochs: list[Any], *data: Any) -> Any:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    rates, rows, x, y, x_val, y_val, *weights = (
        torch.tensor(array, device=device) for array in (rates, epochs[0][0], *data, *weights)
    )
    variables, count = [(w, 0 * w, 0 * w) for w in weights], torch.zeros((), device=device)

    def step() -> None:
        mask = torch.rand(len(rows), _UNITS, device=device) < _KEPT
        leaves = [weight.detach().requires_grad_() for weight in weights]
        logits = torch.vmap(_logits, (0, None, None))(leaves, x[rows], mask).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, y[rows].repeat(len(rates))) * len(rates)
        count.add_(1)
        for each, gradient in zip(variables, torch.autograd.grad(loss, leaves), strict=True):
            rate = rates.view(-1, *[1] * (gradient.ndim - 1))
            torch._foreach_copy_(each, _adam(*each, gradient, rate, count))

    take_step = step
    if device == "cuda":
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()  # It sets the libraries up.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            step()
        take_step = graph.replay
    for batches in epochs:
        for batch in torch.tensor(batches, device=device):
            rows.copy_(batch)
            take_step()
        logits = torch.vmap(_logits, (0, None))(weights, x_val)
        accuracies = (logits.argmax(-1) == y_val).float().mean(-1)
    return accuracies
