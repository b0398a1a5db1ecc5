"""What manyfit replaces in Keras for every trial."""

from manyfit.system.patching import Patch

COMPILE = Patch(
    "keras:Model.compile",
    'Keras keeps no note of whether `jit_compile` was left on "auto".',
    requires=("keras3",),
)
GLOBAL_STATE_TRACKER = Patch(
    "keras.src.backend.common.global_state:GLOBAL_STATE_TRACKER",
    "It holds Keras's settings and name counters, which each trial has to itself.",
    requires=("keras3",),
)
