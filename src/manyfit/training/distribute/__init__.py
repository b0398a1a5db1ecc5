"""One model on all of its worker's GPUs, or on those of a gang.

The model stays an ordinary one, with one copy of each variable and one optimizer. So whatever
saves it, snapshots it or hands it back need not know.

attributes  the tensors that a call leaves in Python objects
base        what a trial needs of a way to spread; on one device, nothing
chunks      consecutive chunks of balanced size
draws       random draws that repeat
effects     what one call produces: outputs, losses, attributes and changes to variables
hosts       the same over the hosts of a gang
hooks       changes to Keras's methods that last as long as a block
probe       calls on a few rows that leave no trace
replicas    a model's call, divided by rows; `tensorflow` and `torch` run the replicas
rules       how the replicas' effects are joined, as a probe shows it
jax         shardings of the batch or of the weights
tensorflow  replicas, and consecutive chunks of layers
torch       replicas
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
    """Join the gang, and make any logical devices. It is too late once the framework runs."""
    if gang.seat is not None:
        _join(gang.seat)
    elif _gpus() > 1 and gpus_are_simulated():
        _backend().simulate(_gpus())


def distribution_for(split: str) -> Distribution:
    """A new one for each trial."""
    if gang.seat is not None:
        return _join(gang.seat)()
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
    """Those that this process was given. The caller, with `processes=0`, was given none."""
    return len(context.current().devices) if _IS_WORKER else 0


@functools.cache
def _join(seat: gang.GangRank) -> Callable[[], Distribution]:
    simulated = gpus_are_simulated() and context.current().devices != ("cpu",)
    return hosts.join(seat, _gpus(), simulated=simulated)


def _backend() -> Any:
    if BACKEND not in ("jax", "tensorflow", "torch"):
        raise SetupError(f"Keras's {BACKEND} backend cannot train. Set KERAS_BACKEND to another.")
    return importlib.import_module(f"{__name__}.{BACKEND}")


# Outside a worker there is a context only during a trial, which is later than this import.
_IS_WORKER = context._current is not None
prepare()  # Now, since a trainer asks the framework for its devices before it has a trial.
