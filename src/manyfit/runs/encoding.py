"""Encodes Python values as strict JSON, from which reading runs no code.

What JSON lacks becomes an object with one key that begins with `$`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyfit.runs.names import brief, describe, is_large


class _Described(str):
    """Text that is stored in the place of a large value."""


def abridged(params: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each large value by its description, since it would be written for each trial."""
    return {k: _Described(brief(v)) if is_large(v) else v for k, v in params.items()}


def encode(value: Any) -> Any:
    if isinstance(value, _Described):
        return {"$object": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": encode(value.tolist())}
    if isinstance(value, np.floating):
        return encode(float(value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    return {"$object": describe(value)}


_READERS = {"$array": np.array, "$dict": dict, "$float": float, "$object": str, "$tuple": tuple}


def decode_object(members: dict[str, Any]) -> Any:
    """Undo `encode`, as an `object_hook`. Other objects come back as their description."""
    if len(members) == 1:
        ((key, value),) = members.items()
        if key in _READERS:
            return _READERS[key](value)  # type: ignore[operator]
    return members
