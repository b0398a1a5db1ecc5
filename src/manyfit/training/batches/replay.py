"""Takes a rebuilt trial's data set to where it was, by going through the finished epochs again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.compat.keras_api import BACKEND


@contextlib.contextmanager
def skipping(epochs: int, *, reads_every_batch: bool) -> Iterator[None]:
    """Have the next `Model.fit` go through so many epochs of its data before it trains.

    Keras's own iterator does it, so passes end and hooks run where they did. Without
    `reads_every_batch`, each epoch's pass is only begun.
    """
    from keras.src.trainers.epoch_iterator import EpochIterator

    stock = EpochIterator.reset

    def reset(iterator: Any) -> None:  # `fit` calls this just before it begins to train.
        EpochIterator.reset = stock
        stock(iterator)
        with spending("input"):
            for _ in range(epochs):
                _skip_an_epoch(iterator, reads_every_batch)

    EpochIterator.reset = reset
    try:
        yield
    finally:
        EpochIterator.reset = stock


def _skip_an_epoch(iterator: Any, reads_every_batch: bool) -> None:
    # On JAX, Keras stacks the batches of one execution where its adapters take `super_batch`.
    is_stacked = BACKEND == "jax" and _stacks_executions(iterator.data_adapter)
    with iterator.catch_stop_iteration():
        for _, _, batches in iterator:
            if not isinstance(batches, list):  # On PyTorch they have been read already.
                for _ in range(1 if is_stacked else iterator.steps_per_execution):
                    next(batches)
            if not reads_every_batch:
                iterator.data_adapter.on_epoch_end()
                break


def _stacks_executions(adapter: Any) -> bool:
    return "super_batch" in adapter.get_jax_iterator.__code__.co_varnames
