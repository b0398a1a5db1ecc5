"""Converts array-like data to NumPy arrays, without a copy where it already is one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyfit.data import share
from manyfit.training.spec import kinds, nest
from manyfit.training.spec.tables import table_as_array

#: By id, what was converted and what it became, so that `fit(build, x, x)` reads it once.
Seen = dict[int, tuple[object, Any]]


def as_arrays(name: str, value: Any, seen: Seen) -> Any:
    """Convert each array-like in a nest. Sparse and ragged arrays stay, for Keras to batch."""
    if value is None or kinds.is_sparse_or_ragged(value):
        return value
    if kinds.is_a(value, "h5py", "HLObject") and not value:
        raise ValueError(
            f"`{name}` is in an HDF5 file that has been closed. Call `fit` inside the `with` "
            "block, or read it with `manyfit.load(path, name)`."
        )
    if isinstance(value, Mapping):
        return nest.like(value, (as_arrays(name, item, seen) for item in value.values()))
    if isinstance(value, tuple | list) and not kinds.is_written_out(value):
        return nest.like(value, (as_arrays(name, item, seen) for item in value))
    if id(value) not in seen:
        seen[id(value)] = value, _array(name, value)
    return _checked(name, seen[id(value)][1])


def _array(name: str, value: Any) -> Any:
    """Convert one array-like. A new kind that `np.asarray` cannot read gets its branch here."""
    if kinds.is_a(value, "pandas", "DataFrame", "Series"):
        return table_as_array(name, value, may_be_text=name.endswith("x"))
    if kinds.is_a(value, "h5py", "Dataset") and value.shape and not value.dtype.hasobject:
        return share(value)
    if not (hasattr(value, "__array__") or isinstance(value, tuple | list | range)):
        raise TypeError(f"`{name}` cannot be {_refusal(value)}")
    try:
        array = value if isinstance(value, np.memmap) else kinds.as_array(value)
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
