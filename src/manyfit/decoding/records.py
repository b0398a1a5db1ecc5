"""`manyfit.tfrecords`, which has workers parse TFRecord files into shared arrays."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data import ALIGNMENT, allocate
from manyfit.data.progress_bar import ProgressBar
from manyfit.decoding import parsing
from manyfit.decoding.catalog import AnyPath
from manyfit.decoding.framing import RecordFile, scan
from manyfit.pool import Pool
from manyfit.system.process.usage import usable_cores

# A worker parses on all of its cores, but reads one file at a time. Another one pays for its
# import of TensorFlow, in seconds and in memory, only where there is much to read.
_BYTES_PER_WORKER = 128 * 2**20
_MOST_WORKERS = 8
#: With several tasks each, the workers end at about the same time.
_TASKS_PER_WORKER = 4


def tfrecords(paths: AnyPath | Iterable[AnyPath], parse: Callable[[Any], Any]) -> Any:
    """Parse TFRecord files once, on every core, into arrays that all models share.

    Args:
        paths: A file or a glob pattern, or a list of them. Compression by gzip or zlib is
            recognized from the content.
        parse: The function that `tf.data.TFRecordDataset(...).map` would get, which applies
            TensorFlow operations to one serialized record. It runs in workers, so this process
            need not import TensorFlow.

    Returns:
        The structure that `parse` returns, such as `(x, y)` or a dict, with an array in the place
        of each tensor. Each array has a row for each record, in the order of the files.

    Raises:
        FileNotFoundError: A pattern matches nothing.
        ValueError: A record is damaged, or `parse` fails on it. The message names the record.
    """
    if not callable(parse):
        raise TypeError(f"`parse` must be a function of one serialized record, not {parse!r}.")
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = [path for pattern in given for path in _matches(os.fsdecode(pattern))]
    if not found:
        raise ValueError("The list of TFRecord files is empty.")
    if importlib.util.find_spec("tensorflow") is None:
        raise ImportError(
            "manyfit.tfrecords runs `parse` with TensorFlow, whichever backend trains the models: "
            "pip install tensorflow"
        )
    worth = 1 + sum(map(os.path.getsize, found)) // _BYTES_PER_WORKER
    workers = min(len(found), usable_cores(), worth, _MOST_WORKERS)

    with Pool(workers, devices="cpu") as pool:
        files = [file for file in pool.imap(scan, found) if file.records]
        if not files:
            raise ValueError(f"There is no record in {', '.join(found)}.")
        layout = pool.apply(parsing.layout_of, (parse, files[0]))
        if layout.random_operations:
            warnings.warn(
                f"`parse` draws random numbers ({', '.join(layout.random_operations)}), but runs "
                "once for each record, so every epoch sees the same draw. Augment with layers of "
                "the model, or pass a `tf.data.Dataset` to `fit`.",
                stacklevel=2,
            )
        arrays = _arrays(layout.columns, sum(file.records for file in files))
        _fill(pool, parse, list(_file_groups(files, workers * _TASKS_PER_WORKER)), arrays)
    return _with_arrays(layout.structure, arrays)


def _matches(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.isfile(pattern):  # A file's name may hold brackets.
        return [pattern]
    if found := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
        return found
    if os.path.isdir(pattern):
        example = os.path.join(pattern, "*.tfrecord")
        raise IsADirectoryError(f"{pattern} is a folder. Pass a pattern, such as {example!r}.")
    if "://" in pattern:
        raise FileNotFoundError(f"{pattern} is not on this machine. Copy or mount the files first.")
    raise FileNotFoundError(f"No file matches {os.path.abspath(pattern)}.")


def _arrays(columns: list[parsing.Column], rows: int) -> list[NDArray[Any]]:
    """Allocate the columns as views of one block, since each block takes file descriptors."""
    sizes = [
        0 if column.dtype.hasobject else rows * math.prod(column.shape) * column.dtype.itemsize
        for column in columns
    ]
    *starts, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    block = allocate((total,), np.uint8)
    return [
        block[start : start + size].view(column.dtype).reshape(rows, *column.shape)
        if size
        else np.empty((rows, *column.shape), column.dtype)
        for column, start, size in zip(columns, starts, sizes, strict=True)
    ]


def _file_groups(files: list[RecordFile], wanted: int) -> Iterator[tuple[list[RecordFile], slice]]:
    """Yield groups of consecutive files with their rows, each group for one task.

    A task for each file would be slow, since every task traces `parse`.
    """
    least = sum(file.records for file in files) / wanted
    group, start, end = [], 0, 0
    for file in files:
        group.append(file)
        end += file.records
        if end - start >= least:
            yield group, slice(start, end)
            group, start = [], end
    if group:
        yield group, slice(start, end)


def _fill(
    pool: Pool,
    parse: parsing.Parse,
    groups: list[tuple[list[RecordFile], slice]],
    arrays: list[NDArray[Any]],
) -> None:
    tasks = [
        pool.apply_async(parsing.fill, (parse, files, [array[rows] for array in arrays]))
        for files, rows in groups
    ]
    texts = [array for array in arrays if array.dtype.hasobject]
    label, total = f"{len(arrays[0]):,} records", sum(array.nbytes for array in arrays)
    with contextlib.closing(ProgressBar(label, total)) as bar:
        bar.advance(0)
        for (_, rows), task in zip(groups, tasks, strict=True):
            for array, text in zip(texts, task.get(), strict=True):
                array[rows] = text
            bar.advance(sum(array[rows].nbytes for array in arrays))


def _with_arrays(structure: Any, arrays: Sequence[NDArray[Any]]) -> Any:
    if isinstance(structure, parsing.Column):
        return arrays[structure.position]
    if isinstance(structure, Mapping):
        return {key: _with_arrays(item, arrays) for key, item in structure.items()}
    items = [_with_arrays(item, arrays) for item in structure]
    return type(structure)(*items) if hasattr(structure, "_fields") else tuple(items)
