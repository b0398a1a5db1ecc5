"""What the engines replace in Keras and JAX."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from manyfit.system.patching import Patch

FINALIZING_OF_THE_WEIGHTS = Patch(
    "keras:optimizers.Optimizer.finalize_variable_values",
    "At its end, `Model.fit` overwrites the weights with their moving average. A pause is no end.",
    requires=("keras3",),
)
LOWERING_RULES_FOR_CPUS = Patch(
    "jax._src.interpreters.mlir:_platform_specific_lowerings",
    "The random generator's rule for CPUs is far slower than the general one.",
    requires=("jax",),
)
RANDOM_CROP = Patch(
    "keras:layers.RandomCrop.transform_images",
    "It slices in Python's way, which JAX cannot trace where the slice's start is random.",
    requires=("jax",),
)
SYMBOLIC_CALL = Patch(
    "keras:Operation.symbolic_call",
    "To find a model's frozen part, each of its calls is observed with the arguments that it gets.",
    requires=("keras3",),
)
SYMBOLIC_CALL_OF_A_LAYER = Patch(
    "keras:Layer.symbolic_call",
    "In later versions of Keras, a layer has this method of its own.",
    requires=("keras3",),
)
GLOBAL_SEED_GENERATOR = Patch(
    "keras.src.random.seed_generator:global_seed_generator",
    "A layer that is only being observed must neither make this generator nor draw from it.",
    requires=("keras3",),
)
LSTM_LOOP = Patch(
    "keras.src.backend.torch.rnn:_fallback_lstm",
    "On a CPU, PyTorch's own LSTM is several times as fast as this loop.",
    requires=("torch", "keras3.16"),
)
GRU_LOOP = Patch(
    "keras.src.backend.torch.rnn:_fallback_gru",
    "The backward pass of this loop is quadratic in the length of the sequence.",
    requires=("torch", "keras3.16"),
)


def deferring_the_average(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """Let callbacks put the weights' moving average in their place, but not `Model.fit` itself."""

    def only_for_callbacks(finalize: Callable[[Any], None]) -> Callable[[Any], None]:
        def finalize_unless_in_fit(variables: Any) -> None:
            if sys._getframe(1).f_code.co_name != "fit":
                finalize(variables)

        return finalize_unless_in_fit

    if not hasattr(optimizer, "finalize_variable_values"):
        return contextlib.nullcontext()
    return FINALIZING_OF_THE_WEIGHTS.applied(only_for_callbacks, optimizer)
