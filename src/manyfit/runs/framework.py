"""Imports Keras in the user's process, which manyfit does only to return a model."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from manyfit.devices.frameworks import advice_on_import
from manyfit.runs import patches
from manyfit.runs.deferred_imports import deferring_imports
from manyfit.serialization.inheritance import keras_backend


def import_keras() -> Any:
    """Import Keras on the backend that workers use, or `tf.keras` where that is Keras 2."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = keras_backend()
    try:
        keras = importlib.import_module("keras") if "keras" in sys.modules else _import_quickly()
    except (ModuleNotFoundError, AttributeError) as error:
        if advice := advice_on_import(f"{type(error).__name__}: {error}"):
            raise ImportError(f"Keras cannot be imported: {error}. {advice}") from None
        raise
    wants_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if wants_legacy or keras.__version__.startswith("2."):
        return importlib.import_module("tensorflow").keras
    return keras


def without_tensorflow() -> contextlib.AbstractContextManager[Any]:
    """Keep Keras from importing TensorFlow only to seed it or to ask for its types."""
    if "tensorflow" in sys.modules:
        return contextlib.nullcontext()
    return patches.AVAILABILITY_OF_TENSORFLOW.applied(lambda stock: False)


def sparing_tensorflow(load: Callable[[], Any]) -> Any:
    """Try to load a model without TensorFlow, which Keras imports though few layers need it."""
    if "tensorflow" not in sys.modules:
        with contextlib.suppress(Exception), without_tensorflow():
            return load()
    return load()


def _import_quickly() -> Any:
    """A framework is a million objects that stay, and scanning them for garbage costs seconds."""
    collects = gc.isenabled()
    gc.disable()
    try:
        with deferring_imports():
            return importlib.import_module("keras")
    finally:
        if collects:
            gc.enable()


def keras_tree() -> Any:
    """Return the module with which this version of Keras walks nested tensors."""
    keras = import_keras()
    if hasattr(keras, "tree"):
        return keras.tree
    import tensorflow as tf

    return tf.nest
