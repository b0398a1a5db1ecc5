"""Repairs for faults of the frameworks that would crash or hang a worker. None changes a result."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from typing import Any

from manyfit.serialization.import_hooks import when_imported
from manyfit.workers import patches


def repair_frameworks() -> None:
    when_imported("tensorflow.python.data.ops.multi_device_iterator_ops", _guard_iterators)


def _guard_iterators(module: Any) -> None:
    """Make the iterators of a `tf.distribute` strategy safe to drop before their end."""
    iterator: Any = getattr(module, "OwnedMultiDeviceIterator", None)
    if iterator is None:
        return
    stock = iterator.__init__

    @functools.wraps(stock)
    def __init__(
        self: Any, dataset: Any = None, devices: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if dataset is not None and devices is not None:
            _warn_without_a_spare_thread(len(devices))
            dataset = _held_by_its_iterator(dataset)
        stock(self, dataset, devices, *args, **kwargs)

    patches.TF_DISTRIBUTED_ITERATOR.install(lambda _: __init__, iterator)


def _held_by_its_iterator(dataset: Any) -> Any:
    """Return a copy of `dataset` that lives as long as the strategy's iterator over it.

    The strategy frees its dataset before it stops the thread that reads it, and Keras drops such an
    iterator after one batch in each `fit`. Every stage of a pipeline is held by its own iterator
    too, except a last `with_options`, which has none. So a stage that does nothing is put after the
    one that the strategy adds.
    """
    clone = copy.copy(dataset)
    vars(clone)["with_options"] = lambda *a, **k: dataset.with_options(*a, **k).take(-1)
    return clone


def _warn_without_a_spare_thread(replicas: int) -> None:
    """Warn if TensorFlow has too few threads to drop a strategy's iterator in a graph.

    Dropping one holds a thread for each replica until yet another has done its work. A worker with
    GPUs has that thread. On a single core it would slow every model by a sixth.
    """
    import tensorflow as tf

    budget = os.environ.get("TF_NUM_INTEROP_THREADS", "")
    threads = tf.config.threading.get_inter_op_parallelism_threads()
    if not threads and budget.isdecimal():
        threads = int(budget)
    if 0 < threads <= replicas and not tf.executing_eagerly():
        warnings.warn(
            "This worker has too few threads to leave a distributed dataset unfinished inside a "
            "`tf.function`: TensorFlow would hang. Make the iterator outside the function, or call "
            f"`tf.config.threading.set_inter_op_parallelism_threads({replicas + 1})` in the "
            "pool's `initializer`.",
            RuntimeWarning,
            stacklevel=1,
        )
