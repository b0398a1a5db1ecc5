"""What rules the compiled engine out, as far as that shows without tracing a step."""

from __future__ import annotations

import sys
from typing import Any

from manyfit.training.compat import keras_api
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, KERAS_VERSION, keras
from manyfit.training.engines.base import Trainable

#: Keras 3 runs a model eagerly on JAX for some of these layers, though they can be compiled.
_IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing."


def obstacle(trial: Trainable) -> str | None:
    model = trial.model
    if IS_KERAS_2 or BACKEND not in ("jax", "tensorflow", "torch"):
        return f"there is no compiled loop for {'Keras 2' if IS_KERAS_2 else BACKEND}"
    if trial.train.chunk_source is None:
        return "the data holds sparse or ragged tensors"
    if model.run_eagerly or _runs_eagerly():
        return "the model runs eagerly"
    if BACKEND == "jax" and not model.jit_compile and (reason := _why_eager_on_jax(model)):
        return reason
    if keras_api.has_own_loop(model):
        return "the model has a training loop of its own"
    counts_steps = trial.options["steps_per_epoch"] or trial.options["validation_steps"]
    if counts_steps and model.steps_per_execution > 1:
        return "`steps_per_execution` changes the length of an epoch"
    if keras.distribution.distribution() or getattr(model, "_distribute_strategy", None):
        return "the model is distributed"
    config = keras.config
    if config.max_epochs() or config.max_steps_per_epoch() or config.is_nnx_enabled():
        return "Keras's configuration changes its loop"
    if BACKEND == "jax" and getattr(config, "x64_mode", lambda: "off")() != "off":
        return "Keras's `x64_mode` is on"
    return _obstacle_on_torch(model) if BACKEND == "torch" else None


def _why_eager_on_jax(model: Any) -> str | None:
    """Return None if Keras has only been too careful."""
    if not keras_api.left_xla_open(model):
        return "the model runs eagerly, with `jit_compile=False`"
    for layer in model._flatten_layers():
        if not (layer.supports_jit or type(layer).__module__.startswith(_IMAGE_LAYERS)):
            return f"the model runs eagerly for its layer `{type(layer).__name__}`"
    return None


def _obstacle_on_torch(model: Any) -> str | None:
    torch = sys.modules["torch"]
    if (device := keras.ops.zeros(()).device.type) not in ("cpu", "cuda"):
        return f"on PyTorch there is no compiled loop for {device}"
    if KERAS_VERSION < (3, 14):
        return "before version 3.14, Keras waits for each step's logs on PyTorch"
    if model.jit_compile:
        return "the model uses `torch.compile`"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the model is distributed"
    if torch.is_anomaly_enabled() or torch.is_autocast_enabled(device):
        return "PyTorch's anomaly detection or autocast is on"
    return None


def _runs_eagerly() -> bool:
    """Tell whether the framework has been told to compile nothing, for debugging."""
    if BACKEND == "jax":
        return bool(sys.modules["jax"].config.jax_disable_jit)
    return BACKEND == "tensorflow" and sys.modules["tensorflow"].config.functions_run_eagerly()
