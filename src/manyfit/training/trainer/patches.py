"""The functions that a trainer replaces. This module must import no framework."""

from manyfit.system.patching import Patch

IMPORT = Patch(
    "builtins:__import__", "Put off the imports that Keras makes only in case they are needed."
)

# These are patched on one model, while its `after` runs.
EVALUATE = Patch("keras:Model.evaluate", "Learn which weights the score of `after` describes.")
PREDICT = Patch("keras:Model.predict", "Learn which weights the score of `after` describes.")
FIT = Patch("keras:Model.fit", "Learn whether the score of `after` comes from a training.")
