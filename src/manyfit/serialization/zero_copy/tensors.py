"""TensorFlow tensors over shared memory, by way of DLPack.

TensorFlow knows that such memory is not its own, so it never reuses it for an operation's output.

Whenever `tf.data` rewrites a pipeline, to optimize or to shard it, it fills a dummy as large as
each tensor in it. So such a tensor enters a pipeline only inside a scalar.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data import ALIGNMENT, Handle
from manyfit.data.segments import address_of

#: A serialized pipeline holds all that lies between the rows, so a view spread thinner is copied.
_SPARSEST = 32
#: So is one whose rows lie in so many blocks this short that gathering would hold training up.
_SHORT_BLOCK, _MOST_SHORT_BLOCKS = 16, 2048

#: An older NumPy aborts the process when TensorFlow frees such a tensor without the GIL.
NUMPY_CAN_EXPORT = np.lib.NumpyVersion(np.__version__) >= "1.24.0"

#: From a vector of row numbers to those rows.
Reader = Callable[[Any], Any]


def can_read_in_place() -> bool:
    """Return whether TensorFlow is imported, has a known version and is not building a graph."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not NUMPY_CAN_EXPORT:
        return False
    return bool(tf.__version__.startswith("2.") and tf.executing_eagerly())


def tensor_over(array: NDArray[Any]) -> Any:
    """Return a tensor that is this array's memory and keeps it alive, or None if none can be."""
    import tensorflow as tf

    has_tensor_layout = array.flags.c_contiguous and address_of(array) % ALIGNMENT == 0
    if not (_is_number(array.dtype) and has_tensor_layout):
        return None
    try:
        capsule = np.asarray(_Exportable(array)).__dlpack__()
        return tf.experimental.dlpack.from_dlpack(capsule)
    except Exception:  # Which types DLPack carries, and what it raises, depends on both versions.
        return None


def reader_of(handle: Handle, dtype: str) -> Reader | None:
    """Return a reader of the array's rows as `dtype`, or None if it had better be copied."""
    import tensorflow as tf

    tensor = tensor_over(handle.view())
    read = _reader_of_blocks(handle) if tensor is None else _gather_from(tensor)
    return None if read is None else lambda rows: tf.cast(read(rows), dtype)


def _gather_from(table: Any) -> Reader:
    import tensorflow as tf

    scalar = tf.experimental.Optional.from_value(table)
    return lambda indices: tf.gather(scalar.get_value(), indices)


def _reader_of_blocks(handle: Handle) -> Reader | None:
    """Return a reader for an array of any strides and alignment, or None if it would be slow.

    The memory around the array becomes a table of equal blocks of bytes, as long as the layout
    allows: whole rows at best, single numbers at worst. Reading is then one `tf.gather`.
    """
    import tensorflow as tf

    low, high = handle.extent()
    array = handle.view()
    if not _is_number(array.dtype) or high - low > _SPARSEST * array.nbytes:
        return None
    start, block = _grid_of(handle, low)
    if block < _SHORT_BLOCK and array[:1].nbytes > _MOST_SHORT_BLOCKS * block:
        return None
    table = tensor_over(handle.segment.view()[start:high].reshape(-1, block))
    if table is None:
        return None
    gather = _gather_from(table)
    first_row = tf.constant((handle.offset - start + _blocks_of_a_row(handle, block)) // block)
    stride, shape, stored = array.strides[0] // block, array.shape[1:], array.dtype

    def read(rows: Any) -> Any:
        data = gather(rows[:, None] * stride + first_row)
        if stored.kind != "b" and stored != np.uint8:
            numbers = (-1, stored.itemsize) if stored.itemsize > 1 else (-1,)
            data = tf.bitcast(tf.reshape(data, numbers), stored.name)
        return tf.reshape(data, (-1, *shape))

    return read


def _grid_of(handle: Handle, low: int) -> tuple[int, int]:
    """Return an aligned offset up to `low`, and the longest block that steps to all data."""
    run, axes = _runs_of_a_row(handle)
    block = math.gcd(run, handle.strides[0], *(stride for _, stride in axes))
    for start in range(low, -1, -block)[:ALIGNMENT]:
        if start % ALIGNMENT == 0:
            return start, block
    return low - low % ALIGNMENT, math.gcd(block, low % ALIGNMENT)


def _runs_of_a_row(handle: Handle) -> tuple[int, list[tuple[int, int]]]:
    """Return how many bytes of a row are contiguous, and its other axes' lengths and strides."""
    axes = [axis for axis in zip(handle.shape[1:], handle.strides[1:], strict=True) if axis[0] > 1]
    run = handle.dtype.itemsize
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return run, axes


def _blocks_of_a_row(handle: Handle, block: int) -> NDArray[np.int64]:
    """Return the distances in bytes of a row's blocks from its first number, in C order."""
    run, axes = _runs_of_a_row(handle)
    distances = np.arange(0, run, block, dtype=np.int64)
    for length, stride in reversed(axes):
        distances = np.add.outer(np.arange(length, dtype=np.int64) * stride, distances).ravel()
    return distances


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


class _Exportable:
    """Presents an array as writable, since NumPy exports no other. The mapping stays protected."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address_of(array), False)}
