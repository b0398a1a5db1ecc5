"""What is replaced in TensorFlow while the steps of several models are stacked."""

from manyfit.system.patching import Patch

BATCHING_RULES = Patch(
    "tensorflow.python.ops.parallel_for.pfor:_pfor_converter_registry",
    "It lacks a rule for `Bitcast`, which Keras's `argmax` uses, and would loop over the models.",
    requires=("tensorflow",),
)
