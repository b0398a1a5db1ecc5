"""What a forked worker would have inherited from its caller, and a fresh one has to be told.

    capture      `Inheritance`: taken in the caller, applied in the worker
    environment  environment variables, and Keras's backend
    settings     how a setting is read there and written here, once its module is imported
    standard     the settings of the standard library and of NumPy
    frameworks   those of TensorFlow, JAX and PyTorch; `keras_settings` has Keras's,
                 and `torch_precision` PyTorch's switches for TF32
    sources      the text of the script and of the user's modules, which the next two search
    patches      assignments to a library's attributes, such as `Image.MAX_IMAGE_PIXELS = None`
    side_effects plug-ins, and calls that set something in a library that is not listed here
    seeds        the global random generators
    diagnostics  logging and warning filters
    edits        modules that changed on disk
    imports      hooks into the import system
    reset        what happens between two tasks

The values in the user's own modules travel with each task instead: see `packing.module_state`.
"""

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.inheritance.capture import Inheritance
from manyfit.serialization.inheritance.environment import keras_backend
from manyfit.serialization.inheritance.reset import reset_after_task
from manyfit.serialization.notices import take_warnings

__all__ = ["Inheritance", "keras_backend", "reset_after_task", "take_warnings", "when_imported"]
