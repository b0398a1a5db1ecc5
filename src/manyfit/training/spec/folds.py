"""Divides the rows for cross-validation, into those to train on and those to validate on."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from manyfit.serialization.module_origin import package_of
from manyfit.training.spec import limits, nest
from manyfit.training.spec.conversion import as_array
from manyfit.training.spec.kinds import is_a
from manyfit.training.spec.missing_classes import labels_of
from manyfit.training.spec.options import whole_number

Rows = np.ndarray[Any, np.dtype[np.intp]]
#: The training rows and the validation rows, as positions in `x`.
Split = tuple[Rows, Rows]

#: Trials share their batches only if they have the very same array of rows.
_in_use: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Folds:
    """The `folds` and `groups` of `fit`.

    With neither `splits` nor `splitter`, the rows go to the folds at random.
    """

    #: 0 for a splitter that has not been asked yet.
    count: int
    #: Seeds a splitter that shuffles and has no `random_state`.
    seed: int
    groups: Any = None
    splitter: Any = None
    splits: list[Split] | None = None

    @classmethod
    def of(cls, folds: Any, groups: Any, seed: int) -> Folds | None:
        if groups is not None:
            groups = as_array(groups)
            groups = groups[:, 0] if groups.shape[1:] == (1,) else groups
            if groups.ndim != 1:
                raise ValueError(f"`groups` must have one value for each row, not {groups.shape}.")
        if hasattr(folds, "split") and not isinstance(folds, str | bytes | type):
            return cls(0, seed, groups, splitter=folds)
        is_listed = isinstance(folds, Iterable) and not isinstance(folds, str | bytes)
        if groups is not None and (folds is None or is_listed):
            raise ValueError(
                "`groups` is for a number of `folds`, or for a splitter such as `GroupKFold(5)`. "
                "Pass one of those, or leave `groups` out."
            )
        if is_listed:
            splits = _checked(folds)
            return cls(len(splits), seed, splits=splits)
        return None if folds is None else cls(whole_number("folds", folds, 2), seed, groups)

    @property
    def reads_x(self) -> bool:
        """True if the splitter may read the values of `x`. scikit-learn's only count rows."""
        return self.splitter is not None and package_of(type(self.splitter)) != "sklearn"

    @property
    def reads_y(self) -> bool:
        return self.splits is None and (self.splitter is not None or self.groups is None)

    def counted(self) -> Folds:
        """Ask the splitter for its number of folds, where functions will bring the data."""
        try:
            return replace(self, count=int(self.splitter.get_n_splits(groups=self.groups)))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{type(self.splitter).__name__} cannot tell its number of folds without the data, "
                "which comes from a function. Pass `folds=list(splitter.split(x, y, groups))`."
            ) from error

    def split_by_splitter(self, x: Any, y: Any, rows: Rows | None) -> Folds:
        """Return folds that list the splitter's splits of these rows, or of all."""
        x, y = (next(iter(nest.leaves(each)), None) for each in (x, y))
        self._check_groups(len(x))
        if not self.reads_x:
            x = np.empty((len(x), 0))
            labels = labels_of(y, np.arange(len(y))) if np.ndim(y) == 2 else None
            y = y if labels is None else labels  # scikit-learn takes no column and no one-hot rows.
        given = [each if rows is None else _take(each, rows) for each in (x, y, self.groups)]
        try:
            with _seeded(self.seed):
                splits = _checked(copy.deepcopy(self.splitter).split(*given))
        except ValueError as error:
            if self.reads_x:  # The user's own code needs its traceback.
                raise
            raise ValueError(f"`folds={self.splitter!r}` cannot split the rows: {error}") from None
        if rows is not None:
            splits = _checked((rows[train], rows[held_out]) for train, held_out in splits)
        return replace(self, count=len(splits), splitter=None, splits=splits)

    def split(self, fold: int, x: Any, y: Any, rows: Rows | None, seed: int) -> Split:
        """Return one fold of these rows of the arrays, or of all. `seed` shuffles the rows."""
        length = len(nest.leaves(x)[0])
        if self.splitter is not None:
            found = self.split_by_splitter(x, y, rows)
            if found.count != self.count:
                raise ValueError(f"`folds` announced {self.count} splits, and gave {found.count}.")
            return found.split(fold, x, y, rows, seed)
        if self.splits is not None:
            train, held_out = _among(self.splits[fold], fold, rows, length)
        else:
            rows = np.arange(length) if rows is None else rows
            self._check_groups(length)
            if self.groups is None:
                is_held_out = _assign_rows(rows, y, self.count, seed) == fold
            else:
                is_held_out = _assign_groups(self.groups[rows], self.count, seed) == fold
            train, held_out = rows[~is_held_out], rows[is_held_out]
        return _interned(train), _interned(held_out)

    def _check_groups(self, length: int) -> None:
        if self.groups is not None and len(self.groups) != length:
            raise ValueError(f"`groups` has {len(self.groups)} values, and `x` has {length} rows.")


def _assign_rows(rows: Rows, y: Any, count: int, seed: int) -> Rows:
    """Return the fold of each row.

    The rows are shuffled, and assigned class by class, so each part has its share of each class.
    A row that is listed twice lands in one part.
    """
    distinct, places = np.unique(rows, return_inverse=True)
    _check_enough(count, len(distinct), "rows")
    # RandomState, since NumPy promises that its streams never change.
    order = np.random.RandomState(seed).permutation(len(distinct))
    outputs = nest.leaves(y)
    labels = labels_of(outputs[0], distinct) if outputs else None
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    folds = np.empty(len(distinct), np.intp)
    folds[order] = np.arange(len(order)) % count
    return folds[places]


def _assign_groups(groups: Any, count: int, seed: int) -> Rows:
    """Return the fold of each row. Each group, the largest first, joins the smallest fold."""
    keys = groups.astype(str) if groups.dtype.hasobject else groups
    _, places, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    _check_enough(count, len(sizes), "groups")
    order = np.random.RandomState(seed).permutation(len(sizes))
    folds, filled = np.empty(len(sizes), np.intp), np.zeros(count, np.intp)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        folds[group] = fold = filled.argmin()
        filled[fold] += sizes[group]
    return folds[places]


def _check_enough(count: int, available: int, what: str) -> None:
    if available < count:
        raise ValueError(f"folds={count} needs at least as many {what}, but there are {available}.")


def _checked(splits: Iterable[Any]) -> list[Split]:
    listed = list(itertools.islice(splits, limits.MOST_TRIALS + 1))
    limits.check_count(len(listed), "`folds`")
    if not listed:
        raise ValueError("`folds` has no split. Is it a generator that is used up? Pass a list.")
    checked = []
    for fold, split in enumerate(listed):
        if not (hasattr(split, "__len__") and len(split) == 2):
            raise TypeError(
                "`folds` must be a number, a splitter, or pairs of training and validation rows, "
                f"but it holds a {type(split).__name__} that is no pair."
            )
        train, held_out = (_positions(side, fold) for side in split)
        if len(shared := np.intersect1d(train, held_out)):
            raise ValueError(
                f"Split {fold} of `folds` both trains and validates on row {shared[0]}, so its "
                "score would be too good. Put each row on one side only."
            )
        checked.append((train, held_out))
    return checked


def _positions(side: Any, fold: int) -> Rows:
    given = np.asarray(side)
    rows = np.flatnonzero(given) if given.dtype.kind == "b" and given.ndim == 1 else given
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise ValueError(
            f"Each side of split {fold} of `folds` must list the positions of one row or more, "
            f"from 0, but one has shape {given.shape} and dtype {given.dtype}."
        )
    return rows.astype(np.intp)


def _among(split: Split, fold: int, rows: Rows | None, length: int) -> Split:
    if (last := max(side.max() for side in split)) >= length:
        raise ValueError(
            f"Split {fold} of `folds` has row {last}, and `x` has {length} rows. Pass positions, "
            "and not the labels of a pandas index."
        )
    train, held_out = (side if rows is None else side[np.isin(side, rows)] for side in split)
    if not (len(train) and len(held_out)):
        raise ValueError(f"One side of split {fold} of `folds` has none of the `rows`.")
    return train, held_out


def _take(data: Any, rows: Rows) -> Any:
    if data is None:
        return None
    return data.iloc[rows] if is_a(data, "pandas", "DataFrame", "Series") else data[rows]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


def _interned(rows: Any) -> Any:
    """Return the one array in use that holds these rows."""
    rows = np.ascontiguousarray(rows, np.intp)
    return _in_use.setdefault(hashlib.sha256(rows).digest(), rows)
