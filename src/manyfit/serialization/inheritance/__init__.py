"""Tells a fresh worker what a forked one would have inherited from its caller.

    capture          `Inheritance`: taken in the caller, applied in the worker
    environment      environment variables, and Keras's backend
    module_versions  which modules the caller has imported, and the text of the user's own
    settings         how a setting is read in the caller, and written once its library is imported
    standard         the settings of the standard library, and of NumPy and its neighbours
    diagnostics      logging and warning filters
    frameworks       the settings of TensorFlow, JAX and PyTorch
    keras_settings   the settings and custom objects of Keras
    torch_precision  PyTorch's switches for TF32
    seeds            the global random generators
    source_scan      the imports and assignments in the user's source, for:
      assignments      a library's attributes, such as `Image.MAX_IMAGE_PIXELS = None`
      plug_ins         modules that are imported for their effect on a library
    pickled          objects of any kind among the settings
    reset            what happens between two tasks

The values in the user's own modules travel with each task instead: see `module_state`.
"""

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.inheritance.capture import Inheritance
from manyfit.serialization.inheritance.environment import keras_backend
from manyfit.serialization.inheritance.reset import reset_after_task
from manyfit.serialization.notices import take_warnings

__all__ = ["Inheritance", "keras_backend", "reset_after_task", "take_warnings", "when_imported"]
