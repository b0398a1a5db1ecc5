"""Has Keras's `fit`, `evaluate` and `predict` read the caller's arrays in place, on TensorFlow.

Keras still draws the batches, so their order is its own. In place of an array it is handed the
numbers of the array's rows, and each batch of those is then exchanged for the rows.
"""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

import numpy as np

from manyfit.serialization.zero_copy import patches
from manyfit.serialization.zero_copy.originals import is_from_caller, original_of
from manyfit.serialization.zero_copy.tensors import Reader, can_read_in_place, reader_of


class _RowNumbers:
    """Row numbers in place of a structure's large arrays, and the way back to their rows."""

    def __init__(self, arrays: Any, floatx: str) -> None:
        import tensorflow as tf

        self._floatx = floatx
        #: By the array's position in the flat structure.
        self._readers: dict[int, Reader] = {}
        leaves = tf.nest.flatten(arrays)
        stand_ins = [self._stand_in(place, leaf) for place, leaf in enumerate(leaves)]
        self._leaves = len(leaves)
        self.is_empty = not self._readers
        self.stand_ins = arrays if self.is_empty else tf.nest.pack_sequence_as(arrays, stand_ins)

    def _stand_in(self, place: int, array: Any) -> Any:
        handle = original_of(array)
        if handle is None:
            return array
        dtype = self._floatx if array.dtype.kind == "f" else array.dtype.name
        reader = reader_of(handle, dtype)
        if reader is None:
            return array
        self._readers[place] = reader
        return np.arange(len(array), dtype=np.int64)

    def with_rows(self, dataset: Any) -> Any:
        """Return a dataset of the arrays' batches, or None if `dataset` has no row numbers."""
        import tensorflow as tf

        readers = self._readers
        specs = tf.nest.flatten(getattr(dataset, "element_spec", None))
        row_numbers = tf.TensorSpec([None], tf.int64)
        if len(specs) != self._leaves or not all(
            row_numbers.is_compatible_with(specs[place]) for place in readers
        ):
            return None
        is_unpacked = type(dataset.element_spec) is tuple  # By `map`, into its arguments.

        def read(*arguments: Any) -> Any:
            batch = arguments if is_unpacked else arguments[0]
            leaves = tf.nest.flatten(batch)
            for place, reader in readers.items():
                leaves[place] = reader(leaves[place])
            return tf.nest.pack_sequence_as(batch, leaves)

        read = tf.autograph.experimental.do_not_convert(read)
        return dataset.map(read, num_parallel_calls=tf.data.AUTOTUNE)


def _keras_of(module: Any, major: str) -> Any:
    """Return the Keras that `module` is part of, if it has this version and can read in place."""
    keras = sys.modules[module.__name__.partition(".")[0]]
    if not (getattr(keras, "__version__", "").startswith(f"{major}.") and can_read_in_place()):
        return None
    # To a shorter float, TensorFlow may round otherwise than NumPy, which Keras casts with.
    is_exact = keras.backend.floatx() in ("float32", "float64")
    return keras if is_exact and keras.backend.backend() == "tensorflow" else None


def _hook_keras_3(module: Any) -> None:
    """Have Keras 3's adapter for arrays batch row numbers, and then read those rows."""
    adapter: Any = getattr(module, "ArrayDataAdapter", None)
    stock: Any = getattr(adapter, "get_tf_dataset", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def get_tf_dataset(self: Any, *args: Any, **kwargs: Any) -> Any:
        keras = _keras_of(module, "3")
        if keras is not None and hasattr(self, "_inputs"):
            numbers = _RowNumbers(self._inputs, keras.backend.floatx())
            if not numbers.is_empty:
                clone = copy.copy(self)
                clone._inputs = numbers.stand_ins
                if (dataset := numbers.with_rows(stock(clone, *args, **kwargs))) is not None:
                    return dataset
        return stock(self, *args, **kwargs)

    patches.ARRAY_ADAPTER.install(lambda _: get_tf_dataset, adapter)


def _hook_validation_split(module: Any) -> None:
    """Have Keras 3 split row numbers, so that it does not cast a whole array to `floatx`."""
    stock: Any = getattr(module, "train_validation_split", None)
    if stock is None:
        return

    def is_shared_float(array: Any) -> bool:
        return is_from_caller(array) and array.dtype.kind == "f"

    def row_numbers(array: Any) -> Any:
        return np.arange(len(array)) if is_shared_float(array) else array

    def rows(array: Any, part: Any) -> Any:
        return array[part[0] : part[-1] + 1] if is_shared_float(array) else part

    @functools.wraps(stock)
    def train_validation_split(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        keras = _keras_of(module, "3")
        if keras is None or not any(map(is_shared_float, keras.tree.flatten(arrays))):
            return stock(arrays, *args, **kwargs)
        parts = stock(keras.tree.map_structure(row_numbers, arrays), *args, **kwargs)
        return tuple(keras.tree.map_structure(rows, arrays, part) for part in parts)

    patches.VALIDATION_SPLIT.install(lambda _: train_validation_split, module)


def _hook_keras_2(module: Any) -> None:
    """Have Keras 2's adapter for arrays batch row numbers, and then read those rows."""
    adapter: Any = getattr(module, "TensorLikeDataAdapter", None)
    if adapter is None:
        return
    stock = adapter.__init__

    @functools.wraps(stock)
    def __init__(
        self: Any, x: Any, y: Any = None, sample_weights: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        keras = _keras_of(module, "2")
        # With modes, Keras makes up missing weights from the shape of `y`.
        has_modes = args or kwargs.get("sample_weight_modes")
        if keras is not None and type(self) is adapter and not has_modes:
            given = [part for part in (x, y, sample_weights) if part is not None]
            numbers = _RowNumbers(given, keras.backend.floatx())
            if not numbers.is_empty:
                stand_ins = iter(numbers.stand_ins)
                parts = [None if p is None else next(stand_ins) for p in (x, y, sample_weights)]
                stock(self, *parts, **kwargs)
                self._dataset = numbers.with_rows(self.get_dataset())
                if self._dataset is not None:
                    return
        stock(self, x, y, sample_weights, *args, **kwargs)

    patches.KERAS_2_ARRAY_ADAPTER.install(lambda _: __init__, adapter)


HOOKS = {
    "keras.src.trainers.data_adapters.array_data_adapter": _hook_keras_3,
    "keras.src.trainers.data_adapters.array_slicing": _hook_validation_split,
    "keras.engine.data_adapter": _hook_keras_2,  # Up to 2.12.
    "keras.src.engine.data_adapter": _hook_keras_2,
    "tf_keras.src.engine.data_adapter": _hook_keras_2,
}
