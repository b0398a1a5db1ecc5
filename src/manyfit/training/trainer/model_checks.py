"""Checks the model that a trial's builder returns."""

from __future__ import annotations

import weakref
from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.plan import is_compiled, weights_so_far

#: The trainable weights of this process's earlier trials, by id.
_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check_model(model: Any) -> None:
    """Raise unless this is a compiled Keras model whose weights no earlier trial has trained."""
    if not isinstance(model, keras.Model):
        got = "None. Is its `return` missing?" if model is None else f"a {type(model).__name__}."
        raise SetupError(f"The builder must return a compiled Keras model, but returned {got}")
    if not is_compiled(model):
        raise SetupError(
            "The builder returned a model that is not compiled. Call `model.compile(...)` in it."
        )
    if any(id(weight) in _trained for weight in weights_so_far(model)):
        raise RuntimeError(
            "The builder returned weights that an earlier trial has trained, probably from a "
            "cache. Have it make them anew, or copy them with `keras.models.clone_model`."
        )
    note_trained(model)


def note_trained(model: Any) -> None:
    """Remember a model's trainable weights, so that no later trial trains them again."""
    weights = weights_so_far(model, trainable=True)
    _trained.update({id(weight): weight for weight in weights})
