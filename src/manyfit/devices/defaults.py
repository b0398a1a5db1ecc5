"""Stops a framework, in this process or a worker, from taking a whole GPU when it starts."""

import os

from manyfit.system.process import ranks

GROW_ON_DEMAND = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def set_defaults() -> None:
    """Set what `import manyfit` sets: GPU memory grows on demand, and a failed rank ends its job.

    A variable that the user has set keeps its value.
    """
    for name, value in GROW_ON_DEMAND.items():
        os.environ.setdefault(name, value)
    ranks.end_all_after_an_error()
