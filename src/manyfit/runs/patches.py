"""What is replaced while Keras is imported, or loads a model."""

from manyfit.system.patching import Patch

IMPORT = Patch(
    "builtins:__import__", "Put off the imports that Keras makes only in case they are needed."
)
AVAILABILITY_OF_TENSORFLOW = Patch(
    "keras.src.utils.module_utils:tensorflow._available",
    "Keras would import TensorFlow (3 s, 400 MB) only to seed it or to ask for its types.",
    requires=("keras3",),
)
