"""The chunks of a data set that a trial has to itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from keras.src.trainers.epoch_iterator import EpochIterator

from manyfit.system.stopwatch import spending
from manyfit.training.batches.base import Batches, ChunkRequest, ChunkSource, Position
from manyfit.training.batches.chunks import Chunk, chunked
from manyfit.training.batches.epochs import ASSUMED_STEPS, chunks_of_an_epoch
from manyfit.training.batches.fast_forward import skip_an_epoch
from manyfit.training.compat.keras_api import BACKEND, keras
from manyfit.training.spec import kinds, nest


class DatasetChunks(ChunkSource):
    """Reads the data set as the backend's `fit` does, and never for a look ahead of time.

    The data set may share a random generator with the model or the callbacks, so every further
    read would change the trial.

    Args:
        arguments: Those of Keras's `EpochIterator`.
        first_epoch: None for validation data, which has no place to go on from.
    """

    def __init__(
        self, batches: Batches, arguments: Mapping[str, Any], first_epoch: int | None
    ) -> None:
        self._arguments, self._first_epoch = arguments, first_epoch
        self._has_position = batches.has_position
        self._steps = batches.steps or batches.count or ASSUMED_STEPS
        self._iterator: Any = None

    @property
    def key(self) -> int:
        return id(self)

    @property
    def steps_per_epoch(self) -> int:
        return self._steps

    def samples(self) -> list[Any]:
        return []

    def open(self, model: Any, position: Position) -> None:
        with spending("input"):
            self._iterator = iterator = self._iterator or _iterator_for(model, self._arguments)
        getattr(model, "_maybe_symbolic_build", model._symbolic_build)(iterator=iterator)
        with spending("input"):
            iterator.reset()
            for _ in range(0 if self._first_epoch is None else position.epoch - self._first_epoch):
                skip_an_epoch(iterator, self._has_position and not position.is_held)

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        def join(batches: Iterator[Any]) -> Iterator[Chunk]:
            longest = request.longest if request.may_read_ahead else 1
            return chunked(map(_as_arrays, batches), longest)

        return chunks_of_an_epoch(self._iterator, request, join)


class _JaxIterator(EpochIterator):
    """Leaves the batches on the host, where they are joined."""

    def _get_iterator(self) -> Any:
        return self.data_adapter.get_jax_iterator()


def _iterator_for(model: Any, arguments: Mapping[str, Any]) -> Any:
    if BACKEND == "jax":
        return _JaxIterator(**arguments)
    trainer = sys.modules[f"keras.src.backend.{BACKEND}.trainer"]
    if BACKEND == "torch":
        return trainer.TorchEpochIterator(**arguments)
    return trainer.TFEpochIterator(model.distribute_strategy, **arguments)


def _as_arrays(batch: Any) -> Any:
    def as_array(leaf: Any) -> Any:
        is_sparse = kinds.is_sparse_or_ragged(leaf) or getattr(leaf, "is_sparse", False)
        if is_sparse or not keras.ops.is_tensor(leaf):
            return leaf
        return keras.ops.convert_to_numpy(leaf)

    return nest.map_leaves(as_array, batch)
