"""Converts array-like data to NumPy arrays, without a copy where it already is one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyfit.data import allocate, share
from manyfit.training.spec import kinds, nest

#: Each converted value and its array, by id, so that `fit(build, x, x)` reads it once.
Converted = dict[int, tuple[object, Any]]
#: A table is converted in pieces of this size, so that no whole second copy is made.
_PIECE_BYTES = 4 * 2**20


def as_arrays(name: str, value: Any, converted: Converted) -> Any:
    """Convert each array-like in a nest. Sparse and ragged arrays stay, for Keras to batch."""
    if value is None or kinds.is_sparse_or_ragged(value):
        return value
    if kinds.is_a(value, "h5py", "HLObject") and not value:
        raise ValueError(
            f"`{name}` is in an HDF5 file that has been closed. Call `fit` inside the `with` "
            "block, or read it with `manyfit.load(path, name)`."
        )
    if isinstance(value, Mapping):
        return nest.like(value, (as_arrays(name, item, converted) for item in value.values()))
    if isinstance(value, tuple | list) and not kinds.is_written_out(value):
        return nest.like(value, (as_arrays(name, item, converted) for item in value))
    if id(value) not in converted:
        converted[id(value)] = value, _array(name, value)
    return _checked(name, converted[id(value)][1])


def as_array(value: Any) -> np.ndarray[Any, Any]:
    """Convert a tensor of any framework and device to NumPy, without a copy where that can be."""
    if kinds.is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has none.
            value = value.float()
    return np.asarray(value)


def _array(name: str, value: Any) -> Any:
    """Convert one array-like. A new kind that `np.asarray` cannot read gets its branch here."""
    if kinds.is_a(value, "pandas", "DataFrame", "Series"):
        return _table_as_array(name, value, may_be_text=name.endswith("x"))
    if kinds.is_a(value, "h5py", "Dataset") and value.shape and not value.dtype.hasobject:
        return share(value)
    if not (hasattr(value, "__array__") or isinstance(value, tuple | list | range)):
        raise TypeError(f"`{name}` cannot be {_refusal(value)}")
    try:
        array = value if isinstance(value, np.memmap) else as_array(value)
        is_text = array.dtype.kind == "O" and _first_text(array) is not None
        return array.astype("float32") if array.dtype.kind == "O" and not is_text else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold numbers, in rows of one shape: {error}") from None


def _checked(name: str, array: Any) -> Any:
    """Return the array, or raise if a model cannot take its shape or its dtype."""
    if array.ndim == 0:
        raise ValueError(f"`{name}` must have one row per sample, but it holds a single value.")
    if array.dtype.names:
        raise ValueError(
            f"`{name}` has the fields {', '.join(array.dtype.names)}. Pass one of them, as in "
            f"`array[{array.dtype.names[0]!r}]`, or a dict of those that the model takes."
        )
    if array.dtype.kind in "mM":
        raise ValueError(f"`{name}` holds times. Turn them into numbers, such as days since one.")
    if array.dtype.kind in "OSU" and (text := _first_text(array)) is not None:
        is_all_text = all(isinstance(item, str | bytes) for item in array[:1].flat)
        if not (name.endswith("x") and is_all_text):
            raise ValueError(
                f"`{name}` holds text, such as {text!r}, where numbers are needed. Encode it "
                "first, for example with `np.unique(..., return_inverse=True)`."
            )
    return array


def _first_text(array: Any) -> str | bytes | None:
    first_row = np.atleast_1d(array)[:1].ravel().tolist()
    return next((item for item in first_row if isinstance(item, str | bytes)), None)


def _refusal(value: Any) -> str:
    """Return why a value is no data, in words that follow "`x` cannot be"."""
    if isinstance(value, str | os.PathLike):
        return (
            "a path. Read the data first: `manyfit.load(path)`, `manyfit.images(folder, size=...)` "
            "or `pandas.read_csv(path)`."
        )
    if kind := kinds.kind_of(value):
        return (
            f"or hold {kind.value}. One data set, as `x` or as `validation_data` itself, has to "
            "give whole batches of (x, y)."
        )
    return (
        f"a {type(value).__name__}. Pass arrays, a DataFrame, a `keras.utils.PyDataset`, a "
        "`tf.data.Dataset`, a torch `Dataset` or `DataLoader`, or a generator of batches, such as "
        "`iter(...)` makes."
    )


def _table_as_array(name: str, table: Any, *, may_be_text: bool) -> np.ndarray[Any, Any]:
    """Convert a DataFrame or a Series, with errors that name the column.

    A Series gets a column's shape, as in Keras. With `may_be_text`, the table may be all text.
    """
    frame = table.to_frame() if table.ndim == 1 else table
    is_named = table.ndim == 2 or table.name is not None
    columns = [
        (f"The column {label!r} of `{name}`" if is_named else f"`{name}`", column)
        for label, column in frame.items()
    ]
    if frame.size == 0:
        return np.asarray(frame, "float32")
    texts = [
        (label, text)
        for label, column in columns
        if (text := _first_text_in_column(column)) is not None
    ]
    if may_be_text and len(texts) == len(columns):
        return np.asarray(frame, object)
    if texts:
        remedy = (
            "Drop it, or encode it, for example with `pandas.get_dummies`."
            if may_be_text
            else 'Encode it first, for example with `.astype("category").cat.codes`.'
        )
        raise ValueError(
            f"{texts[0][0]} holds text, such as {texts[0][1]!r}, where numbers are needed. {remedy}"
        )
    dtype = np.result_type(*{_dtype_of_column(label, column) for label, column in columns})
    head = frame.iloc[:2]
    if np.may_share_memory(head.to_numpy(dtype), head.iloc[:, 0].to_numpy()):
        return np.asarray(frame)  # The table is one array already.

    # Fill shared memory directly: `to_numpy` would make a copy that sharing has to copy again.
    rows = max(_PIECE_BYTES // (frame.shape[1] * dtype.itemsize), 1)
    array = (allocate if len(frame) > rows else np.empty)(frame.shape, dtype)
    for start in range(0, len(frame), rows):
        array[start : start + rows] = frame.iloc[start : start + rows].to_numpy(dtype)
    return array


def _first_text_in_column(column: Any) -> str | bytes | None:
    if column.dtype.kind not in "OSU":
        return None
    values = getattr(column.dtype, "categories", column)
    return next((value for value in values if isinstance(value, str | bytes)), None)


def _dtype_of_column(label: str, column: Any) -> np.dtype[Any]:
    dtype = getattr(column.dtype, "categories", column).dtype
    if dtype.kind in "mM":
        raise ValueError(
            f"{label} holds times, where numbers are needed. Drop it, or turn it into numbers, "
            "such as the days since the first."
        )
    if isinstance(column.dtype, np.dtype) and dtype.kind in "biuf":
        return column.dtype
    if column.isna().any():
        raise ValueError(f"{label} has missing values. Fill them with `fillna`, or drop the rows.")
    if dtype.kind in "biuf":  # One of pandas's own, such as "Int64".
        return np.asarray(column.iloc[:1].tolist(), getattr(dtype, "numpy_dtype", None)).dtype
    try:
        column.to_numpy("float32")
    except (TypeError, ValueError):
        raise ValueError(
            f"{label} must hold a number in each row, but holds a {type(column.iloc[0]).__name__}. "
            "For a column of arrays, pass `np.stack(column)`."
        ) from None
    return np.dtype("float32")
