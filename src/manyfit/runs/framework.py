"""Imports Keras in the user's process, which manyfit does only to return a model."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from manyfit.devices.frameworks import advice_on_import
from manyfit.serialization.inheritance import keras_backend


def import_keras() -> Any:
    """Import Keras on the backend that workers use, or `tf.keras` where that is Keras 2."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = keras_backend()
    try:
        keras = importlib.import_module("keras")
    except (ModuleNotFoundError, AttributeError) as error:
        if advice := advice_on_import(f"{type(error).__name__}: {error}"):
            raise ImportError(f"Keras cannot be imported: {error}. {advice}") from None
        raise
    wants_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if wants_legacy or keras.__version__.startswith("2."):
        return importlib.import_module("tensorflow").keras
    return keras
