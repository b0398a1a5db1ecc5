"""Makes, in a fresh model, the variables that a `train_step` of the user's made in a trained one.

Such a model may have no `call` through which to build it, and several optimizers.
"""

from __future__ import annotations

from typing import Any

from manyfit.training.compat.keras_api import IS_KERAS_2, keras, overrides
from manyfit.training.spec import nest
from manyfit.training.spec.kinds import is_a

#: Plain values: "layers" has the layers' build configs as a tree, and "optimizers" has for each
#: optimizer the positions of its variables among the model's.
Structure = dict[str, Any]


def structure_of(model: Any) -> Structure | None:
    """Describe what training has built. None for a model that Keras can build by itself."""
    if IS_KERAS_2 or not overrides(model, "train_step"):
        return None
    positions = {id(variable): n for n, variable in enumerate(model.variables)}
    trained = (getattr(each, "_trainable_variables", ()) for each in optimizers_of(model))
    return {
        "layers": _configs_in(model),
        "optimizers": [[positions.get(id(variable)) for variable in each] for each in trained],
    }


def build_as(structure: Structure, model: Any) -> None:
    _build(model, *structure["layers"])
    variables = model.variables
    for optimizer, positions in zip(optimizers_of(model), structure["optimizers"], strict=False):
        if positions and None not in positions and not optimizer.built:
            optimizer.build([variables[n] for n in positions])


def optimizers_of(model: Any) -> list[Any]:
    """Return the compiled optimizer, and those that a custom `train_step` keeps in the model."""
    kept = list(vars(model).values())
    if overrides(model, "train_step"):
        kept = nest.leaves([list(vars(layer).values()) for layer in model._flatten_layers()])
    found = nest.leaves([model.optimizer, *filter(_is_optimizer, kept)])
    return list({id(optimizer): optimizer for optimizer in found}.values())


def _is_optimizer(value: Any) -> bool:
    """Recognize both of Keras 2's families of optimizers, whose bases are unrelated."""
    return hasattr(type(value), "apply_gradients") and is_a(
        value, "keras", "Optimizer", "OptimizerV2"
    )


def _configs_in(layer: Any) -> list[Any]:
    return [layer.get_build_config(), [*map(_configs_in, _children_of(layer))]]


def _build(layer: Any, config: Any, children: list[Any]) -> None:
    if config and not layer.built:
        layer.build_from_config(config)
    for child, configs in zip(_children_of(layer), children, strict=False):
        _build(child, *configs)


def _children_of(layer: Any) -> list[Any]:
    """Return the inner layers without the inputs, which a `Sequential` adds as it is built."""
    return [child for child in layer._layers if not isinstance(child, keras.layers.InputLayer)]
