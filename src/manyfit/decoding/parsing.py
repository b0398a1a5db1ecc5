"""Runs the user's `parse` with `tf.data`, in a worker.

TensorFlow is imported in the functions, so that the caller can name them without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data import for_filling
from manyfit.decoding.framing import RecordFile, damaged, name_record

Parse = Callable[[Any], Any]

#: Larger batches would save no more calls into TensorFlow, and only take memory.
_BATCH_BYTES = 8 * 2**20
_LONGEST_BATCH = 1024
_BUFFER_BYTES = 256 * 2**10  # TensorFlow's default, which it announces unless it is given.
_RANDOM_OPERATIONS = ("Random", "Multinomial", "SampleDistortedBoundingBox", "TruncatedNormal")


@dataclass(frozen=True)
class Column:
    """One tensor of what `parse` returns."""

    position: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class RecordLayout:
    #: What `parse` returns, with a `Column` in the place of each tensor.
    structure: Any
    columns: list[Column]
    #: The operations of `parse` that give another result each time.
    random_operations: list[str]


def layout_of(parse: Parse, file: RecordFile) -> RecordLayout:
    """Learn the layout from the file's first record, since traced shapes are often incomplete."""
    import tensorflow as tf

    operations: set[str] = set()

    def watched(record: Any) -> Any:
        result = parse(record)
        if result is None:
            raise TypeError("`parse` returns None. It must return tensors, such as `image, label`.")
        operations.update(_operations_in(tf.compat.v1.get_default_graph().as_graph_def()))
        return result

    dataset = _records([file]).take(1).map(watched)
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec):
            raise TypeError(
                f"`parse` returns a {type(spec).__name__.removesuffix('Spec')}, and only dense "
                "tensors fit in an array. Use `tf.sparse.to_dense` or `.to_tensor()`, and pad "
                "to one shape."
            )
    try:
        first = tf.nest.flatten(next(iter(dataset)))
    except tf.errors.OpError as error:
        raise _explained(error, file.path, 0) from None
    columns = [
        Column(position, tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype))
        for position, tensor in enumerate(first)
    ]
    return RecordLayout(
        tf.nest.pack_sequence_as(dataset.element_spec, columns),
        columns,
        sorted(name for name in operations if name.startswith(_RANDOM_OPERATIONS)),
    )


def fill(
    parse: Parse, files: Sequence[RecordFile], arrays: Sequence[NDArray[Any]]
) -> list[NDArray[Any]]:
    """Parse the files into their rows, and return the arrays of text, which are not shared."""
    import tensorflow as tf

    row_bytes = sum(array[:1].nbytes for array in arrays)
    size = max(1, min(_LONGEST_BATCH, _BATCH_BYTES // max(row_bytes, 1)))
    parsed = _records(files).map(parse, tf.data.AUTOTUNE, deterministic=True)
    done, failure = 0, None
    try:
        for batch in parsed.batch(size).prefetch(1):
            values = [tensor.numpy() for tensor in tf.nest.flatten(batch)]
            end = done + len(values[0])
            if [value.shape for value in values] != [array[done:end].shape for array in arrays]:
                break
            for array, value in zip(arrays, values, strict=True):
                # One at a time, since each writable view holds a file descriptor.
                for_filling(array)[done:end] = value
            done = end
        else:
            if done == len(arrays[0]):
                return [array for array in arrays if array.dtype.hasobject]
    except tf.errors.OpError as error:
        failure = error
    _raise_first_error(parse, files, done, [array.shape[1:] for array in arrays])
    raise ValueError(
        f"Reading {', '.join(file.path for file in files)} gave another result the second time. "
        "Is something still writing to it?"
    ) from failure


def _raise_first_error(
    parse: Parse, files: Sequence[RecordFile], start: int, shapes: list[tuple[int, ...]]
) -> None:
    """Raise the error of the first bad record from row `start` on, by parsing one at a time."""
    import tensorflow as tf

    for file in files:
        first, start = min(start, file.records), max(start - file.records, 0)
        if first == file.records:
            continue
        index = first
        try:
            for record in _records([file]).skip(first).map(parse):
                found = [tuple(tensor.shape) for tensor in tf.nest.flatten(record)]
                if found != shapes:
                    raise ValueError(
                        f"`parse` returns the shapes {found} for {name_record(file.path, index)}, "
                        f"and {shapes} for the first record. All must be the same to fit in an "
                        "array: resize or pad in `parse`."
                    )
                index += 1
        except tf.errors.OpError as error:
            raise _explained(error, file.path, index) from None


def _records(files: Sequence[RecordFile]) -> Any:
    import tensorflow as tf

    names = [file.path for file in files], [file.compression for file in files]
    read = tf.autograph.experimental.do_not_convert(
        lambda path, compression: tf.data.TFRecordDataset(path, compression, _BUFFER_BYTES)
    )
    return tf.data.Dataset.from_tensor_slices(names).flat_map(read)


def _explained(error: Any, path: str, index: int) -> ValueError:
    if type(error).__name__ == "DataLossError" and "corrupted record" in error.message:
        return damaged(path, index, "its data does not match its checksum")
    return ValueError(f"`parse` failed on {name_record(path, index)}: {error.message}")


def _operations_in(graph: Any) -> set[str]:
    """Return the names of a graph's operations, also those inside its conditions and loops."""
    inner = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in (*graph.node, *inner)}
