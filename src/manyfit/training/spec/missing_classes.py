"""The warning for a `validation_split` that leaves a class out of one part."""

from __future__ import annotations

from typing import Any

import numpy as np

from manyfit.training.spec import nest

#: Targets are read in pieces, since a copy of all of them may be large.
_ROWS_AT_FIRST, _ROWS_AT_ONCE = 16, 4096
#: Among labels in no order, a class that is missing is worth a word if luck is this unlikely.
_CHANCE = 1e-4


def missing_classes(y: Any, train: Any, validation: Any) -> str | None:
    """Return a warning if the rows of either part lack a class, other than by bad luck."""
    rows = np.concatenate([train, validation])
    for array in nest.leaves(y):
        labels = labels_of(array, rows) if isinstance(array, np.ndarray) else None
        if labels is None:
            continue
        classes, counts = np.unique(labels, return_counts=True)
        runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
        is_sorted = runs == len(classes) <= len(labels) // 2
        # `images` spreads the classes so. Then no luck is involved, and no order would do better.
        is_spread = len(np.unique(labels[: len(classes)])) == len(classes) <= len(labels) // 2
        lacks, is_avoidable = [], False
        for name, part in ("training", labels[: len(train)]), ("validation", labels[len(train) :]):
            is_missing = ~np.isin(classes, part)
            chance = (1 - len(part) / len(labels)) ** counts * len(classes)
            if not is_missing.any():
                continue
            is_suspect = is_sorted or chance[is_missing].min() < _CHANCE
            is_avoidable |= is_suspect
            if is_suspect or is_spread:
                lacks.append(f"the {name} part has no row of {_listing(classes[is_missing])}")
        if is_avoidable:
            return (
                "`validation_split` takes the last rows, before any shuffling, and the labels "
                f"are sorted by class: {' and '.join(lacks)}. To split at random without a copy, "
                "pass `rows=np.random.default_rng(0).permutation(len(y))`."
            )
        if lacks:
            return (
                f"With this `validation_split`, {' and '.join(lacks)}. Each class needs two rows "
                "or more, and each part at least as many rows as there are classes."
            )
    return None


def labels_of(y: Any, rows: Any) -> Any:
    """Return each row's class, or None if the targets are neither whole numbers nor one-hot.

    The first piece is small, so that other targets are found out quickly.
    """
    if y.ndim > 2 or y.dtype.kind not in "biuf":
        return None
    pieces = []
    for some in np.split(rows, range(_ROWS_AT_FIRST, len(rows), _ROWS_AT_ONCE)):
        piece = y[some].reshape(len(some), -1)
        if piece.shape[1] == 1 and np.array_equal(piece, np.round(piece * 1.0)):
            pieces.append(piece[:, 0])
        elif (np.count_nonzero(piece, axis=1) == 1).all() and (piece.max(axis=1) == 1).all():
            pieces.append(piece.argmax(axis=1))
        else:
            return None
    return np.concatenate(pieces)


def _listing(classes: Any) -> str:
    shown = ", ".join(f"{float(label):.0f}" for label in classes[:8])
    more = f" and {len(classes) - 8} more" * (len(classes) > 8)
    return f"class{'es' * (len(classes) > 1)} {shown}{more}"
