"""The functions that a trainer replaces. This module must import no framework."""

from manyfit.system.patching import Patch

USES_OF_A_MODEL = {
    name: Patch(f"keras:Model.{name}", "Learn which weights the score of `after` describes.")
    for name in (
        *("__call__", "predict", "predict_on_batch", "evaluate", "test_on_batch"),
        *("fit", "train_on_batch"),
    )
}
JAX_JIT = Patch(
    "keras.src.backend.jax.trainer:jit",
    "Each model would compile its own step to evaluate or predict, though many have the same.",
    requires=("keras3", "jax"),
)
