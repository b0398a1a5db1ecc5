"""Makes a trial's model from its recipe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from manyfit.training.compat import keras_api
from manyfit.training.compat.keras_api import IS_KERAS_2, keras
from manyfit.training.spec.trial import OptimizerSpec, Recipe, TrialSpec


def build_model(spec: TrialSpec, recipe: Recipe, params: Mapping[str, Any]) -> Any:
    """Call the builder, or take the model that was passed compiled."""
    model = recipe.model if spec.is_in_place else recipe.model(**spec.arguments_of("model", params))
    return model if spec.optimizer is None else _recompiled(model, spec.optimizer)


def _recompiled(model: Any, optimizer: OptimizerSpec) -> Any:
    if keras_api.overrides(model, "compile"):
        raise ValueError(
            f"{type(model).__name__} has a `compile` of its own, so manyfit cannot give it another "
            "optimizer. Make the optimizer a parameter of the builder."
        )
    if IS_KERAS_2:
        model.optimizer = model._get_optimizer(make_optimizer(optimizer))
    else:
        model.compile(**{**model._compile_config.config, "optimizer": make_optimizer(optimizer)})
    return model


def make_optimizer(optimizer: OptimizerSpec) -> Any:
    base = keras.optimizers.Optimizer
    known: dict[str, Any] = {}
    for name in dir(keras.optimizers):
        if isinstance(kind := getattr(keras.optimizers, name), type) and kind is not base:
            known[name.lower()] = kind
    if optimizer.name.lower() not in known:
        raise ValueError(
            f"Keras has no optimizer {optimizer.name!r}. Choose one of: {', '.join(known)}. "
            "One of your own can be a parameter of the builder."
        )
    return known[optimizer.name.lower()].from_config(dict(optimizer.settings))
