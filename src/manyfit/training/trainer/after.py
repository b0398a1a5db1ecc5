"""Calls a trial's `after`, and learns which weights its score describes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from manyfit.training.compat import keras_api
from manyfit.training.spec import nest
from manyfit.training.trainer import patches
from manyfit.training.trainer.scorer import digest_of_weights


class AfterResult(NamedTuple):
    metrics: dict[str, Any]
    #: True if `after` has changed the weights, and its `monitor` describes the new ones.
    scores_new_weights: bool


class _Measurement(NamedTuple):
    method: str
    weights: bytes
    numbers: list[float]


def call_after(after: Callable[[Any], Any], model: Any, monitor: str) -> AfterResult:
    """Call `after` on the model, and return its metrics and which weights they describe.

    A function that changes the weights may score them before that, or afterwards.
    """
    old = digest_of_weights(model)
    with _noting_measurements(model) as measurements:
        metrics = _as_metrics(after(model))
    if monitor not in metrics or (new := digest_of_weights(model)) == old:
        return AfterResult(metrics, scores_new_weights=False)
    score = metrics[monitor]
    giving_the_score = [m for m in measurements if type(score) is float and score in m.numbers]
    scored = {m.weights for m in giving_the_score or measurements if m.method != "fit"}
    return AfterResult(metrics, scores_new_weights=new in scored or old not in scored)


@contextlib.contextmanager
def _noting_measurements(model: Any) -> Iterator[list[_Measurement]]:
    """Yield a list that gets each call of the model's `evaluate`, `predict` and `fit`."""
    measurements: list[_Measurement] = []

    def measure(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        leaves = nest.leaves(getattr(result, "history", result))
        numbers = [leaf for leaf in leaves if isinstance(leaf, float)]
        measurements.append(_Measurement(name, digest_of_weights(model), numbers))
        return result

    def noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(functools.partial(measure, name, method))

    with (
        patches.EVALUATE.applied(functools.partial(noting, "evaluate"), model),
        patches.PREDICT.applied(functools.partial(noting, "predict"), model),
        patches.FIT.applied(functools.partial(noting, "fit"), model),
    ):
        yield measurements


def _as_metrics(returned: Any) -> dict[str, Any]:
    if returned is not None and not isinstance(returned, Mapping):
        raise TypeError(
            f"`after` must return a dict of metrics or None, not a {type(returned).__name__}. "
            'Write, for example, `after=lambda model: {"f1": f1_of(model)}`.'
        )
    return {str(name): keras_api.plain(value) for name, value in (returned or {}).items()}
