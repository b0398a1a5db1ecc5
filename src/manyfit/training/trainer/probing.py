"""Learns what a parameter does to a model by calling the builder and never from its name."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Iterator
from typing import Any

from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import GlobalState, set_seed
from manyfit.training.spec.trial import Recipe, TrialSpec
from manyfit.training.trainer.building import build_model
from manyfit.workers.context import current

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
_USES = (
    *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC),
    "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "round", "trunc", "floor", "ceil",
    "bool", "int", "float", "complex", "hash", "str", "repr", "format", "reduce_ex", "array",
    "call",
)  # fmt: skip


@contextlib.contextmanager
def built(spec: TrialSpec, sample: Any) -> Iterator[Any]:
    """Yield a model to look at, with its weights. It takes no trial's random numbers."""
    params = spec.params.open()
    with _apart(params):
        model = _build(spec.recipe.open(), spec, params)
        make_weights(model, sample)
        yield model


def make_weights(model: Any, sample: Any) -> None:
    if model.built if keras_api.IS_KERAS_2 else "layers" not in keras_api.unbuilt_parts(model):
        return
    if sample is not None and keras_api.IS_KERAS_2:
        model(keras_api.inputs_in(sample))
    elif sample is not None:
        keras_api.build_like_fit(model, sample)
    elif not model.built:
        raise ValueError(
            "On a data set, a population needs models that have their weights before they train. "
            "Begin the model with `keras.Input`, or call it on a batch in the builder."
        )


def is_only_the_learning_rate(spec: TrialSpec, name: str) -> bool:
    """Tell whether the builder hands a parameter to the optimizer, and does nothing else with it.

    The builder gets a stand-in that has no value. If it gets by without one, and only the optimizer
    keeps the stand-in, then every value gives the same model but for that one variable.
    """
    uses: list[str] = []
    params = {**spec.params.open(), name: _stand_in(uses)}
    stand_in = weakref.ref(params[name])
    with _apart(params):
        # The recipe stays, with any global in which the builder left the value.
        recipe = spec.recipe.open()
        try:
            model = _build(recipe, spec, params)
        except (Exception, _Used):
            return False
    del params[name]
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if uses or stand_in() is None or getattr(optimizer, "_learning_rate", None) is not stand_in():
        return False
    optimizer._learning_rate = None
    if stand_in() is not None:
        gc.collect()
    return stand_in() is None


class _Used(BaseException):
    """Ends the builder in a way that no `except Exception` catches."""


def _stand_in(uses: list[str]) -> object:
    """Return an object that passes for a float. Keras keeps it, since a rate may be a function."""

    def use(*_: Any, **__: Any) -> None:
        uses.append("used")
        raise _Used

    def look_up(_: object, name: str) -> None:
        if hasattr(float, name):
            use()
        raise AttributeError(name)

    methods = {f"__{name}__": use for name in _USES}
    return type("StandIn", (), {**methods, "__getattr__": look_up, "__class__": float})()


def _apart(params: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return GlobalState(dataclasses.replace(current(), params=params)).entered()


def _build(recipe: Recipe, spec: TrialSpec, params: dict[str, Any]) -> Any:
    set_seed(spec.seed)
    return build_model(spec, recipe, params)
