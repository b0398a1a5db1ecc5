"""Data of a trial's own that goes to Keras as it is: a data set, or sparse or ragged tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from manyfit.training.batches.base import Batches, ChunkSource, Position
from manyfit.training.batches.fast_forward import FastForward
from manyfit.training.compat.keras_api import keras
from manyfit.training.spec.inputs import Part
from manyfit.training.spec.kinds import Kind, kind_of

#: Keras 3 keeps so many of a generator's first batches, and begins every validation with them.
_KEPT_BY_KERAS = 2


class DatasetBatches(Batches):
    """Batches that Keras makes. A generator goes on after the `drawn` batches of a snapshot."""

    def __init__(
        self,
        part: Part,
        batch_size: int | None,
        steps: int | None,
        *,
        shuffle: bool | str,
        first_epoch: int,
        restarts: bool,
        class_weight: Mapping[Any, float] | None,
        drawn: int,
    ) -> None:
        self._batch_size, self._steps, self._class_weight = batch_size, steps, class_weight
        is_sequence = isinstance(part.x, keras.utils.Sequence)
        # Keras warns of `shuffle=True`, its own default, for data that it cannot shuffle.
        self._shuffle = (is_sequence or part.y is not None) and shuffle
        self._hook = part.x.on_epoch_end if is_sequence else None
        self._fast_forward = FastForward(first_epoch)
        self._first_epoch = None if restarts else first_epoch
        self._drawn = [drawn]
        if kind_of(part.x) is Kind.GENERATOR:  # Keras takes a generator, and no other iterator.
            part = replace(part, x=_going_on(part.x, self._drawn))
        self._part = part

    @property
    def count(self) -> int | None:
        try:
            return len(self._part.x) if self._part.y is None else None
        except (TypeError, NotImplementedError):
            return None

    @property
    def steps(self) -> int | None:
        return self._steps

    @functools.cached_property
    def chunk_source(self) -> ChunkSource | None:
        if kind_of(self._part.x) in (None, Kind.OTHER):
            return None
        from manyfit.training.batches.dataset_chunks import DatasetChunks  # Only on Keras 3.

        return DatasetChunks(self, self._arguments() | self._options(), self._first_epoch)

    @property
    def drawn(self) -> int:
        return self._drawn[0]

    @contextlib.contextmanager
    def for_training(self, model: Any, position: Position) -> Iterator[dict[str, Any]]:
        with self._fast_forward.around_fit(position, self, self._hook):
            yield self._arguments() | self._options()

    @contextlib.contextmanager
    def for_validation(self, model: Any) -> Iterator[dict[str, Any]]:
        part = self._part
        data = part.x if part.y is None else (part.x, part.y, part.sample_weight)
        yield {"validation_data": data, "validation_batch_size": self._batch_size}

    @contextlib.contextmanager
    def for_inference(self, model: Any) -> Iterator[dict[str, Any]]:
        yield {name: value for name, value in self._arguments().items() if value is not None}

    def _arguments(self) -> dict[str, Any]:
        part, size = self._part, self._batch_size
        return {"x": part.x, "y": part.y, "sample_weight": part.sample_weight, "batch_size": size}

    def _options(self) -> dict[str, Any]:
        weights, steps = self._class_weight, self._steps
        return {"class_weight": weights, "shuffle": self._shuffle, "steps_per_epoch": steps}


def _going_on(batches: Iterator[Any], drawn: list[int]) -> Iterator[Any]:
    """Yield the batches after the first `drawn[0]`, and keep counting there."""
    (skipped,) = drawn
    for number, batch in enumerate(batches):
        drawn[0] = max(number + 1, skipped)
        if number < _KEPT_BY_KERAS or number >= skipped:
            yield batch
