"""Numbers the classes, and orders rows so that each class is on both sides of a split.

Classes are numbered by their sorted names, so a part of the data that lacks one would give the
later ones other numbers. Nothing would fail; its scores would be wrong.
"""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.decoding.folders import class_folders

_HELD_OUT = re.compile("validation|valid|val|testing|test|eval|dev")
_TRAINING = re.compile("training|train")
#: A message that lists more names than this is hard to read.
_MOST_LISTED = 5
_SAME_NAMES = (
    "pass the same `class_names` for both: `class_names=train.class_names`, where "
    "`train = manyfit.images(...)`."
)

#: The classes that calls in this process have numbered by themselves, and where each found them.
_numbered: dict[tuple[str, ...], str] = {}
#: The labels that `images` has returned, by id: the array, a copy of it, and its classes.
_labels: dict[int, tuple[weakref.ref[NDArray[Any]], NDArray[Any], list[str]]] = {}


def classes_of(folder: str, notes: list[str]) -> list[str]:
    """List a folder's classes. In `val` beside `train`, those of `train` keep their numbers."""
    own = class_folders(folder)
    for training, theirs in _training_folders(folder):
        if own and set(own) < set(theirs):
            notes.append(
                f"{folder} has no folder for {listing(sorted({*theirs} - {*own}))}, so its classes "
                f"are numbered as in {training}. Pass `class_names` to choose the numbers yourself."
            )
            return theirs
        if _shifts(own, theirs):
            further = sorted({*own} - {*theirs})
            notes.append(
                f"The classes of {folder} are numbered as in {training}, and {listing(further)}, "
                "which that lacks, after them. Pass `class_names` to choose the numbers yourself."
            )
            return theirs + further
        _numbered.setdefault(tuple(theirs), training)
    return own


def note_shifts(names: Sequence[str], source: str, notes: list[str]) -> None:
    """Append a warning to `notes` if these look like another data set's classes, renumbered."""
    for theirs, place in reversed(list(_numbered.items())):
        if shifted := _shifts(names, theirs):
            name = shifted[0]
            notes.append(
                f"{name!r} is class {names.index(name)} in {source} but class {theirs.index(name)} "
                f"in {place}, since only one of them has {listing(sorted({*names} ^ {*theirs}))}. "
                f"If both are for one model, {_SAME_NAMES}"
            )
            break
    _numbered[tuple(names)] = source


def remember(labels: NDArray[Any], names: Sequence[str]) -> None:
    """Keep the classes of an array of labels for `require_same_classes`, as long as it lives."""
    key = id(labels)
    _labels[key] = weakref.ref(labels, lambda _: _labels.pop(key, None)), labels.copy(), [*names]


def require_same_classes(y: Any, validation_data: Any) -> None:
    """Raise if both sets of labels come from `images`, and give one class different numbers."""
    if not isinstance(validation_data, tuple | list) or len(validation_data) < 2:
        return
    trained, validated = _classes_in(y), _classes_in(validation_data[1])
    if shifted := _renumbered(validated, trained):
        name = shifted[0]
        raise ValueError(
            f"{name!r} is class {trained.index(name)} in `y` but class {validated.index(name)} in "
            f"`validation_data`, so the scores would be wrong. To number them alike, {_SAME_NAMES}"
        )


def class_names_in(x: Any, y: Any) -> list[str]:
    """Return the classes of the training data, if its labels come from `images`."""
    is_a_pair = y is None and isinstance(x, tuple) and hasattr(x, "class_names")
    return _classes_in(x[1] if is_a_pair else y)


def _classes_in(labels: Any) -> list[str]:
    """Return the classes of unchanged labels from `images`, or of a view of them; else none."""
    for reference, copy, names in list(_labels.values()) if isinstance(labels, np.ndarray) else []:
        known = reference()
        if known is not None and np.may_share_memory(labels, known) and np.array_equal(known, copy):
            return names
    return []


def _renumbered(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """List the classes that both have, under different numbers."""
    numbers = {name: number for number, name in enumerate(names)}
    return [name for number, name in enumerate(others) if numbers.get(name, number) != number]


def _shifts(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """List the renumbered classes, if both have mostly the same ones."""
    are_alike = 2 * len({*names} & {*others}) > min(len(names), len(others))
    return _renumbered(names, others) if are_alike else []


def spread_evenly(labels: NDArray[Any]) -> NDArray[np.intp]:
    """Return a fixed, shuffled order in which each class runs evenly from first row to last."""
    # RandomState, since NumPy promises that its streams never change.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    _, classes, counts = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    places = np.empty(len(labels))
    places[np.argsort(classes, kind="stable")] = np.concatenate(
        [np.linspace(0, 1, count) for count in counts]
    )
    return shuffled[np.argsort(places, kind="stable")]


def listing(names: Sequence[object]) -> str:
    shown = ", ".join(map(repr, names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"


def _training_folders(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the sibling folders whose name has "train" where this one's has "val" or "test"."""
    parent, name = os.path.split(os.path.abspath(folder))
    name = name.lower()
    stems = {(name[: word.start()], name[word.end() :]) for word in _HELD_OUT.finditer(name)}
    with contextlib.suppress(OSError):  # The user may read this folder and none around it.
        for neighbor in class_folders(parent) if stems else []:
            if tuple(_TRAINING.split(neighbor.lower())) in stems:
                path = os.path.join(parent, neighbor)
                yield path, class_folders(path)
