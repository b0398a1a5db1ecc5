"""Repairs for faults of the frameworks that would crash a worker. None changes a result."""

from __future__ import annotations

import copy
import functools
from typing import Any

from manyfit.workers.inheritance import when_imported


def repair_frameworks() -> None:
    when_imported("tensorflow.python.data.ops.multi_device_iterator_ops", _keep_datasets_alive)


def _keep_datasets_alive(module: Any) -> None:
    """A strategy's iterator frees its dataset before it stops the thread that reads it.

    Keras drops such an iterator after one batch in each `fit`. Every stage of a pipeline is held
    by its own iterator too, except a last `with_options`, which has none. So a stage that does
    nothing is put after the one that the strategy adds.
    """
    iterator: Any = getattr(module, "OwnedMultiDeviceIterator", None)
    if iterator is None:
        return
    stock = iterator.__init__

    @functools.wraps(stock)
    def __init__(self: Any, dataset: Any = None, *args: Any, **kwargs: Any) -> None:
        twin = copy.copy(dataset)
        if hasattr(dataset, "with_options"):
            vars(twin)["with_options"] = lambda *a, **k: dataset.with_options(*a, **k).take(-1)
        stock(self, twin, *args, **kwargs)

    iterator.__init__ = __init__
