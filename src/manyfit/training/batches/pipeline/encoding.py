"""Encodes a batch as NumPy arrays, so that no worker imports a framework only to read it."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from manyfit.serialization import Failure
from manyfit.training.spec import kinds, nest
from manyfit.training.spec.conversion import as_array

END_OF_PASS = pickle.dumps(None)


def encode(batch: Any) -> bytes:
    """Return a batch as bytes. They are a copy, so the data set may fill its arrays again."""
    is_packed = isinstance(batch, tuple | list)
    if batch is None or (is_packed and not 1 <= len(batch) <= 3):
        got = "None" if batch is None else f"{len(batch)} items"
        raise ValueError(
            f"A data set must give batches of (x,), (x, y) or (x, y, sample_weight), not {got}."
        )
    plain = nest.like(batch, map(_plain, batch)) if is_packed else _plain(batch)
    return bytes(cloudpickle.dumps(plain, protocol=5))  # For a script's own named tuples.


def encode_error(error: BaseException) -> bytes:
    return pickle.dumps(Failure.capture(error))


def decode(message: bytes) -> Any:
    """Return the batch in a message, or raise the data set's error."""
    batch = pickle.loads(message)
    if isinstance(batch, Failure):
        raise batch.exception()
    return batch


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nest.like(value, map(_plain, value.values()))
    if isinstance(value, tuple | list) and not kinds.is_written_out(value):
        return nest.like(value, map(_plain, value))
    if value is None or kinds.is_sparse_or_ragged(value):
        return value
    array = as_array(value)
    return np.require(array, array.dtype.newbyteorder("="), "W")
