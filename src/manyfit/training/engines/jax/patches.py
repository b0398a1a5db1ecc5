"""What is replaced in Keras while a model is built on JAX."""

from manyfit.system.patching import Patch

_REASON = "JAX would compile it for each shape of weight, which takes longer than many epochs."

ZEROS = Patch("keras:initializers.Zeros.__call__", _REASON, requires=("jax",))
ONES = Patch("keras:initializers.Ones.__call__", _REASON, requires=("jax",))
DRAWS = [
    Patch(f"keras.src.backend.jax.random:{name}", _REASON, requires=("jax",))
    for name in ("uniform", "normal", "truncated_normal")
]
