"""What a distribution on one host has to do otherwise on Keras 2 than on Keras 3."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from manyfit.system.patching import Patch, Replace
from manyfit.training.compat.keras_api import IS_KERAS_2, keras

#: Keras 2 has AutoGraph convert the `if` and `for` of a step. Keras 3 traces it as it is written.
USES_AUTOGRAPH = IS_KERAS_2


def applied_on_keras_3(patch: Patch, replace: Replace) -> AbstractContextManager[Any]:
    """Apply a patch for the length of a block, unless this is Keras 2, which does not need it."""
    return nullcontext() if IS_KERAS_2 else patch.applied(replace)


def added_losses(layer: Any) -> Any:
    """Return the list in which a layer keeps what its call has given to `add_loss`."""
    return layer._eager_losses if IS_KERAS_2 else layer._losses


def refuses_to_list_weights(layer: Any) -> bool:
    """Tell whether `layer.weights` raises, as it does for an unbuilt model of Keras 2."""
    return IS_KERAS_2 and isinstance(layer, keras.Model) and not layer.built


def full_name(variable: Any) -> str:
    """Return a variable's name, with those of the layers that hold it."""
    return str(variable._shared_name if IS_KERAS_2 else variable.path)
