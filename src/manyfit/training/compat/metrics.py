"""Resets and reads a model's metrics as Keras 3 does, with few operations on the device.

Most metrics are a `Mean` of two scalars. Keras takes several operations to reset one and as many to
divide, and then waits for each result.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import BACKEND, is_keras_own, keras, overrides
from manyfit.training.compat.reading import values_of


def reset_metrics(model: Any) -> None:
    """Do what `model.reset_metrics()` does."""
    if not _is_stock(model, "reset_metrics", keras.Model):
        model.reset_metrics()
        return
    variables = []
    for metric in _metrics_of(model):
        if _is_a_mean(metric, "reset_state"):
            variables += [metric.total, metric.count]
        else:
            metric.reset_state()
    if variables:
        _set_to_zero(variables)


def metrics_result(model: Any) -> dict[str, Any]:
    """Return `model.get_metrics_result()`, with a `float` for each mean."""
    means = _means_to_stand_in_for(model)
    values = values_of(variable for mean in means for variable in (mean.total, mean.count))
    with np.errstate(all="ignore"):
        pairs = zip(values[::2], values[1::2], strict=True)
        results = [float(total / count) if count else 0.0 for total, count in pairs]
    with _giving(means, results):
        return dict(model.get_metrics_result())


def metric_names(model: Any) -> list[str]:
    means = _means_to_stand_in_for(model)
    with _giving(means, [0.0] * len(means)):
        return list(model.get_metrics_result())


def _metrics_of(model: Any) -> Iterator[Any]:
    for metric in model.metrics:
        if metric is model._compile_metrics and metric.built:
            for of_an_output in filter(None, metric._flat_metrics + metric._flat_weighted_metrics):
                yield from of_an_output.metrics
        else:
            yield metric


def _is_a_mean(metric: Any, method: str) -> bool:
    return _is_stock(metric, method, keras.metrics.Mean) and metric.dtype == "float32"


def _is_stock(instance: Any, method: str, base: type) -> bool:
    function = vars(instance).get(method) or getattr(type(instance), method)
    return function is getattr(base, method) and is_keras_own(function)


def _means_to_stand_in_for(model: Any) -> list[Any]:
    """Return none if the user's code takes part, since it may expect tensors of them."""
    metrics = list(_metrics_of(model))
    if overrides(model, "get_metrics_result") or any(overrides(m, "result") for m in metrics):
        return []
    return [metric for metric in metrics if _is_a_mean(metric, "result")]


@contextlib.contextmanager
def _giving(means: Sequence[Any], results: Sequence[float]) -> Iterator[None]:
    """Have these metrics give these results, to which Keras then gives their names."""
    for mean, result in zip(means, results, strict=True):
        vars(mean)["result"] = functools.partial(float, result)
    try:
        yield
    finally:
        for mean in means:
            vars(mean).pop("result", None)


def _set_to_zero(scalars: list[Any]) -> None:
    framework = sys.modules[BACKEND]
    if BACKEND == "jax":  # Each needs a buffer of its own, which the next step takes.
        for variable, zero in zip(scalars, _making_zeros(len(scalars))(), strict=True):
            variable._direct_assign(zero)
    elif BACKEND == "torch":
        with framework.no_grad():
            framework._foreach_zero_([variable.value for variable in scalars])
    else:
        zero = framework.constant(0, "float32")  # TensorFlow copies it before any write.
        for variable in scalars:
            variable.value.assign(zero, read_value=False)


@functools.cache
def _making_zeros(count: int) -> Callable[[], list[Any]]:
    jax = sys.modules["jax"]
    make: Callable[[], list[Any]] = jax.jit(lambda: [jax.numpy.zeros((), "float32")] * count)
    return make
