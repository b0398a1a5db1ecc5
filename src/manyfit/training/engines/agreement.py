"""Tells whether two ways of taking the same steps have changed a model alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

#: The share by which a sum may differ through rounding. A GPU's TF32 changes the third digit.
TOLERANCE = 0.01


def changes_agree(start: Sequence[Any], got: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Hold the differences against the whole change, since one tensor's may be all noise."""
    error = change = 0.0
    for before, own, stock in zip(start, got, wanted, strict=True):
        if before.dtype.kind in "biu":  # Counters and seeds.
            if not np.array_equal(own, stock):
                return False
            continue
        before, own, stock = (np.nan_to_num(v.astype("float32")) for v in (before, own, stock))
        error += float(np.linalg.norm(own - stock))
        change += float(np.linalg.norm(stock - before))
    return error <= TOLERANCE * change
