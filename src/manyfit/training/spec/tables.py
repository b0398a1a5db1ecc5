"""DataFrames and Series as arrays, with errors that name the column."""

from __future__ import annotations

from typing import Any

import numpy as np

from manyfit.data import allocate

_PIECE_BYTES = 4 * 2**20


def table_as_array(name: str, table: Any, *, may_be_text: bool) -> np.ndarray[Any, Any]:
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
        (label, text) for label, column in columns if (text := _first_text(column)) is not None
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
    dtype = np.result_type(*{_dtype_of(label, column) for label, column in columns})
    head = frame.iloc[:2]
    if np.may_share_memory(head.to_numpy(dtype), head.iloc[:, 0].to_numpy()):
        return np.asarray(frame)  # The table is one array already.

    # Fill shared memory directly: `to_numpy` would make a copy that sharing has to copy again.
    rows = max(_PIECE_BYTES // (frame.shape[1] * dtype.itemsize), 1)
    array = (allocate if len(frame) > rows else np.empty)(frame.shape, dtype)
    for start in range(0, len(frame), rows):
        array[start : start + rows] = frame.iloc[start : start + rows].to_numpy(dtype)
    return array


def _first_text(column: Any) -> str | bytes | None:
    if column.dtype.kind not in "OSU":
        return None
    values = getattr(column.dtype, "categories", column)
    return next((value for value in values if isinstance(value, str | bytes)), None)


def _dtype_of(label: str, column: Any) -> np.dtype[Any]:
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
