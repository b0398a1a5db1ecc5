"""Hands batches of arrays to Keras's own loops, in the form that its adapter for arrays gives.

Given the arrays themselves, Keras would copy them whole, and shuffle them regardless of the seed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, keras, overrides, torch_loader

if not IS_KERAS_2:
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter


def for_keras(
    model: Any, batch_at: Callable[[int], Any], count: int, sample: Any, batch_size: int | None
) -> Any:
    """Return the `x` for a loop of Keras's. `batch_size` is None if the last batch is shorter."""
    batches = _Sequence(batch_at, count)
    if IS_KERAS_2:
        return _as_dataset(batches, _signature_of(sample, batch_size))
    # A model's own loop may read the batches by number, but Keras would put an array in a tuple.
    if overrides(model, "fit", "evaluate", "predict") and not isinstance(sample, np.ndarray):
        return batches
    return _Adapter(batches, _signature_of(sample, batch_size) if BACKEND == "tensorflow" else None)


def _as_dataset(batches: _Sequence, signature: Any) -> Any:
    """Wrap the batches for Keras 2, which knows only the ranks of those in a `Sequence`.

    It would take labels in a column for one-hot ones, and report another "accuracy".
    """
    import tensorflow as tf

    dataset = tf.data.Dataset.from_generator(batches.__iter__, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches))).prefetch(1)


def _signature_of(sample: Any, batch_size: int | None) -> Any:
    """Return TensorFlow's specs. A model's graph may rely on a batch size that never varies."""
    import tensorflow as tf

    def spec_of(leaf: Any) -> Any:
        if leaf is None:  # An optional input, or an output without weights.
            return tf.type_spec_from_value(None)
        return tf.TensorSpec([batch_size, *leaf.shape[1:]], tf.as_dtype(leaf.dtype))

    return tf.nest.map_structure(spec_of, sample)


class _Sequence(keras.utils.Sequence):
    def __init__(self, batch_at: Callable[[int], Any], count: int) -> None:
        super().__init__()
        self._batch_at, self._count = batch_at, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index >= self._count:
            raise IndexError(index)
        return self._batch_at(index)


if not IS_KERAS_2:

    class _Adapter(PyDatasetAdapter):
        """Keras's adapter for a `PyDataset`, without the changes that it makes to a batch."""

        def __init__(self, batches: _Sequence, signature: Any) -> None:
            super().__init__(batches)
            self._output_signature = signature

        def _standardize_batch(self, batch: Any) -> Any:
            return batch

        def get_torch_dataloader(self) -> Any:
            return torch_loader(self._get_iterator(), keras.ops.convert_to_tensor)
