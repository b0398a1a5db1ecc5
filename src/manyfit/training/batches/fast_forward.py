"""Takes a rebuilt trial's data set to where it was, by going through the finished epochs again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.batches import patches
from manyfit.training.batches.base import Batches, Position
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2


class FastForward:
    """Knows up to which epoch this process has read one data set."""

    def __init__(self, first_epoch: int) -> None:
        self._epoch = first_epoch

    @contextlib.contextmanager
    def around_fit(
        self, position: Position, batches: Batches, call_hooks: Callable[[], None] | None
    ) -> Iterator[None]:
        """Have a call of `Model.fit` begin where the trial's earlier epochs left the data set.

        On Keras 2, all that can be done is to `call_hooks` once for each of those epochs.
        """
        behind = position.epoch - self._epoch
        with contextlib.ExitStack() as stack:
            if IS_KERAS_2 and call_hooks:
                for _ in range(behind):
                    call_hooks()
            elif behind > 0 and not IS_KERAS_2:
                _skip_in_next_fit(stack, behind, batches.has_position and not position.is_held)
            yield
        self._epoch = position.epoch


def _skip_in_next_fit(stack: contextlib.ExitStack, epochs: int, reads_every_batch: bool) -> None:
    """Have Keras's own iterator skip the epochs, so that passes end and hooks run where they did.

    Without `reads_every_batch`, each epoch's pass is only begun.
    """

    def reset(iterator: Any) -> None:
        stack.close()
        iterator.reset()
        with spending("input"):
            for _ in range(epochs):
                skip_an_epoch(iterator, reads_every_batch)

    stack.enter_context(patches.RESET_OF_THE_EPOCH_ITERATOR.applied(lambda stock: reset))


def skip_an_epoch(iterator: Any, reads_every_batch: bool) -> None:
    """Move Keras's `EpochIterator` on by an epoch."""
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
