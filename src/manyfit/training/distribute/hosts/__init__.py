"""One model on the hosts of a gang, which divide each batch.

together    what keeps the members in step, whatever the backend
jax         one program over the devices of all hosts
tensorflow  replicas, whose outputs and gradients are summed over the hosts
ports       narrowing a port that a framework has opened on every address
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

import numpy as np

from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2
from manyfit.training.distribute.base import Distribution
from manyfit.training.spec.gang import BACKENDS, GangRank, wrong_framework


def join(seat: GangRank, devices: int, *, simulated: bool) -> Callable[[], Distribution]:
    """Meet the other members, each with so many devices. It returns what spreads a trial."""
    if IS_KERAS_2 or BACKEND not in BACKENDS:
        raise wrong_framework("Keras 2" if IS_KERAS_2 else f"its {BACKEND} backend")
    backend = importlib.import_module(f"{__name__}.{BACKEND}")
    group = backend.join(seat, devices, simulated=simulated)
    group.sum(np.zeros(1, "int32"))  # The first collective connects, and will not wait for long.
    return functools.partial(backend.SplitData, group)
