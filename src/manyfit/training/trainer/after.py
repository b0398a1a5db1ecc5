"""Calls a trial's `after`, and learns which weights its score describes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from manyfit.training.compat import keras_api
from manyfit.training.compat.keras_api import keras, to_numpy
from manyfit.training.compat.model_state import saved_weights_of
from manyfit.training.spec import nest
from manyfit.training.spec.errors import SetupError
from manyfit.training.trainer import patches
from manyfit.training.trainer.scorer import digest_of_weights


class AfterResult(NamedTuple):
    metrics: dict[str, Any]
    #: True if `after` has changed the weights, and its `monitor` describes the new ones.
    scores_new_weights: bool


class _Use(NamedTuple):
    """One use of the model that a score may come from."""

    #: The sums of the weights, which tell two sets of them apart for less than a call costs.
    weights: str
    #: The metrics that the use returned, if it was an evaluation.
    numbers: list[float]


def call_after(after: Callable[[Any], Any], model: Any, monitor: str) -> AfterResult:
    """Call `after` on the model, and return its metrics and which weights they describe.

    A function that changes the weights may score them before that, or afterwards.
    """
    digest, old = digest_of_weights(model), _sums_of_weights(model)
    with _noting_uses(model) as uses:
        metrics = _as_metrics(after(model))
    if monitor not in metrics or digest_of_weights(model) == digest:
        return AfterResult(metrics, scores_new_weights=False)
    numbers = [value for value in metrics.values() if isinstance(value, float)]
    score, new = metrics[monitor], _sums_of_weights(model)
    exact = [use for use in uses if isinstance(score, float) and score in use.numbers]
    # An evaluation that has given another of the metrics is accounted for.
    unexplained = [use for use in uses if not any(number in numbers for number in use.numbers)]
    scored = {use.weights for use in exact or unexplained or uses}
    if old in scored and new in scored and not exact:
        raise SetupError(
            "`after` changes the weights and runs the model both before and after that, so it is "
            f"unclear which weights {monitor!r} describes. Run the other weights on a copy of the "
            "model, such as one from `keras.models.clone_model` and `set_weights`."
        )
    return AfterResult(metrics, scores_new_weights=new in scored or old not in scored)


@contextlib.contextmanager
def _noting_uses(model: Any) -> Iterator[list[_Use]]:
    """Yield a list that gets each evaluation, prediction and call of the model outside training."""
    uses: list[_Use] = []
    depth = 0

    def noting(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        is_inherited = name not in vars(keras.Model)

        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            # An inherited method is looked up each time, since a distribution may patch it too.
            call = getattr(super(keras.Model, self), name) if is_inherited else stock.__get__(self)
            if self is not model or depth:
                return call(*args, **kwargs)
            depth += 1
            try:
                result = call(*args, **kwargs)
            finally:
                depth -= 1
            if name not in ("fit", "train_on_batch") and kwargs.get("training") is not True:
                numbers = [leaf for leaf in nest.leaves(result) if isinstance(leaf, float)]
                with contextlib.suppress(
                    Exception
                ):  # In a traced function, weights have no values.
                    uses.append(_Use(_sums_of_weights(model), numbers))
            return result

        vars(method)["autograph_info__"] = None  # TensorFlow is to run it as it is written.
        return method

    with contextlib.ExitStack() as stack:
        for name, patch in patches.USES_OF_A_MODEL.items():
            stack.enter_context(patch.applied(functools.partial(noting, name), keras.Model))
        yield uses


def _sums_of_weights(model: Any) -> str:
    sums = (to_numpy(weight).sum(dtype="float64") for weight in saved_weights_of(model))
    return repr([*map(float, sums)])


def _as_metrics(returned: Any) -> dict[str, Any]:
    if returned is not None and not isinstance(returned, Mapping):
        raise TypeError(
            f"`after` must return a dict of metrics or None, not a {type(returned).__name__}. "
            'Write, for example, `after=lambda model: {"f1": f1_of(model)}`.'
        )
    return {str(name): keras_api.plain(value) for name, value in (returned or {}).items()}
