"""Arrays as Keras's own loops get them. Given the arrays themselves, Keras would copy them whole,
and shuffle them regardless of the seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit.system.stopwatch import spending
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, keras, overrides, torch_loader

if not IS_KERAS_2:
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter


def batches_for(
    model: Any,
    feed: ArrayBatches,
    start: Callable[[], tuple[int, int]] = lambda: (0, 0),
    count: int | None = None,
) -> Any:
    """So many batches, or a lap's. `start()` is a lap, and how many batches from there to skip."""
    batches = _Batches(feed, start, count or feed.batches_in_a_lap)
    if IS_KERAS_2:
        return _as_dataset(batches, feed)
    # A model's own loop may read the batches by number, but Keras would put an array in a tuple.
    if overrides(model, "fit", "evaluate", "predict") and not _is_bare(feed):
        return batches
    return _Adapter(batches, feed)


def _is_bare(feed: ArrayBatches) -> bool:
    return isinstance(feed.sample(1), np.ndarray)


def _as_dataset(batches: _Batches, feed: ArrayBatches) -> Any:
    """Of a `Sequence`, Keras 2 knows only the ranks. It would take labels in a column for one-hot
    ones, and report another "accuracy"."""
    import tensorflow as tf

    signature = _specs_of(feed.sample(1), feed)
    dataset = tf.data.Dataset.from_generator(batches.__iter__, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches))).prefetch(1)


def _specs_of(sample: Any, feed: ArrayBatches) -> Any:
    """Of arrays that divide evenly, a model's graph knows the batch size, and may rely on that."""
    import tensorflow as tf

    def spec_of(leaf: Any) -> Any:
        if leaf is None:  # An optional input, or an output without weights.
            return tf.type_spec_from_value(None)
        return tf.TensorSpec([size, *leaf.shape[1:]], tf.as_dtype(leaf.dtype))

    size = feed.batch_sizes[0] if len(feed.batch_sizes) == 1 else None
    return tf.nest.map_structure(spec_of, sample)


class _Batches(keras.utils.Sequence):
    def __init__(
        self, feed: ArrayBatches, start: Callable[[], tuple[int, int]], count: int
    ) -> None:
        super().__init__()
        self._feed, self._start, self._count = feed, start, count
        self._order: tuple[int, Any] | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index >= len(self):
            raise IndexError(index)
        first_lap, skipped = self._start()
        laps, batch = divmod(skipped + index, self._feed.batches_in_a_lap)
        lap, order = first_lap + laps, self._order
        if order is None or order[0] != lap:
            order = self._order = lap, self._feed.rows_of_lap(lap)
        start = batch * self._feed.batch_size
        with spending("input"):
            return self._feed.gather(order[1][start : start + self._feed.batch_size])


if not IS_KERAS_2:

    class _Adapter(PyDatasetAdapter):
        """Hands Keras's loop the batches in the form that its adapter for arrays gives them."""

        def __init__(self, batches: _Batches, feed: ArrayBatches) -> None:
            super().__init__(batches)
            if BACKEND == "tensorflow":
                self._output_signature = _specs_of(feed.sample(1), feed)

        def _standardize_batch(self, batch: Any) -> Any:
            return batch

        def get_torch_dataloader(self) -> Any:
            return torch_loader(self._get_iterator(), keras.ops.convert_to_tensor)
