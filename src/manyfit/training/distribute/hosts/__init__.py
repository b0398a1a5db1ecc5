"""Distributes one model over the hosts of a gang, which divide each batch.

base        what keeps the members in step, whatever the backend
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
from manyfit.training.spec.gang import BACKENDS, Membership, wrong_framework


def join(membership: Membership, devices: int, *, simulated: bool) -> Callable[[], Distribution]:
    """Connect to the other members, and return a function that makes a trial's distribution.

    Each member has the given number of `devices`.
    """
    if IS_KERAS_2 or BACKEND not in BACKENDS:
        raise wrong_framework("Keras 2" if IS_KERAS_2 else f"its {BACKEND} backend")
    backend = importlib.import_module(f"{__name__}.{BACKEND}")
    communicator = backend.join(membership, devices, simulated=simulated)
    communicator.sum(
        np.zeros(1, "int32")
    )  # The first collective connects, and will not wait for long.
    return functools.partial(backend.SplitData, communicator)
