"""Distributes one model over all of its worker's GPUs, or over the hosts of a gang.

The model stays an ordinary one, with one copy of each variable and one optimizer. So the code that
saves it, snapshots it or hands it back need not know of the distribution.

base            `Distribution`: what a trial needs of each way to distribute
jax             shardings of the batch or of the weights
tensorflow      replicas, and consecutive stages of layers
torch           replicas
hosts           batches that are divided among the hosts of a gang
replicas        a model's call, divided by rows, for `tensorflow` and `torch`
effects         what one call produces: outputs, losses, attributes and changes to variables
attributes      the tensors that a call leaves in Python objects
rules           how the replicas' effects are joined, as a probe shows it
probe           calls on a few rows that leave no trace
draws           random draws that repeat
stages          consecutive stages of balanced size
keras_versions  what differs on Keras 2
patches         the functions of the frameworks that all these replace
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from manyfit.devices.frameworks import gpus_are_simulated
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.distribute import hosts
from manyfit.training.distribute.base import Distribution
from manyfit.training.spec import gang
from manyfit.training.spec.errors import SetupError
from manyfit.workers import context
from manyfit.workers.gpu_check import require_gpu

__all__ = ["Distribution", "distribution_for", "prepare"]


@functools.cache
def prepare() -> None:
    """Join the gang, and make any logical devices, before the framework starts."""
    if gang.membership is not None:
        _join(gang.membership)
    elif _gpus() > 1 and gpus_are_simulated():
        _backend().simulate(_gpus())


def distribution_for(split: str) -> Distribution:
    """Return a new distribution for one trial, over the devices of this process."""
    if gang.membership is not None:
        return _join(gang.membership)()
    count = _gpus()
    if count < 2:
        if split == "model":
            raise SetupError(
                'split="model" divides a model among several GPUs, but this trial has one device. '
                "Pass `gpus_per_task=2` or more, to `fit` or to its `Pool`, or leave out `split`."
            )
        return Distribution()
    backend = _backend()
    require_gpu()
    devices = backend.devices(count, simulated=gpus_are_simulated())
    if len(devices) < count:
        raise SetupError(
            f"This worker was given {count} GPUs, but {BACKEND} has started with {len(devices)}. "
            "If an initializer or an earlier task of its pool chooses devices, leave that to "
            "`devices` and `gpus_per_task`. `manyfit doctor` shows what each framework sees."
        )
    distribution: Distribution = (backend.SplitModel if split == "model" else backend.SplitData)(
        devices
    )
    return distribution


def _gpus() -> int:
    """Count the GPUs that this process was given. The caller, with `processes=0`, has none."""
    return len(context.current().devices) if _IS_WORKER else 0


@functools.cache
def _join(membership: gang.Membership) -> Callable[[], Distribution]:
    simulated = gpus_are_simulated() and context.current().devices != ("cpu",)
    return hosts.join(membership, _gpus(), simulated=simulated)


def _backend() -> Any:
    if BACKEND not in ("jax", "tensorflow", "torch"):
        raise SetupError(f"Keras's {BACKEND} backend cannot train. Set KERAS_BACKEND to another.")
    return importlib.import_module(f"{__name__}.{BACKEND}")


# Outside a worker there is a context only during a trial, which begins after this import.
_IS_WORKER = context._current is not None
prepare()  # Now, since a trainer asks the framework for its devices before it has a trial.
