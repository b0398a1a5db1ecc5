"""Turns the arguments of `images` into a list of files with their labels. No image is opened."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyfit.decoding import classes, folders
from manyfit.decoding.classes import listing

AnyPath = str | os.PathLike[str]


class Catalog(NamedTuple):
    """The image files in the order of their rows, with their labels and the classes' names."""

    paths: list[str]
    labels: NDArray[Any] | None
    class_names: list[str] | None

    def take(self, rows: NDArray[np.intp]) -> Catalog:
        labels = None if self.labels is None else self.labels[rows]
        return Catalog([self.paths[row] for row in rows], labels, self.class_names)


def catalog_of(
    source: AnyPath | Iterable[AnyPath],
    labels: Any,
    class_names: Sequence[str] | None,
    shuffle: bool | None,
    notes: list[str],
) -> Catalog:
    """List the files and their labels. Warnings for the user are appended to `notes`."""
    names = None if class_names is None else _checked_names(class_names)
    if isinstance(labels, str) and labels == "inferred":  # Keras's word for the default.
        labels = None
    if not isinstance(source, str | os.PathLike):
        catalog = _labelled([os.fsdecode(path) for path in source], labels, names, notes)
        if not catalog.paths:
            raise ValueError("The list of images is empty.")
    else:
        folder = _checked_folder(os.fspath(source))
        skipped: list[str] = []
        if labels is None and (names or folders.class_folders(folder)):
            catalog = _by_class(folder, names, notes, skipped)
            shuffle = shuffle is None or shuffle
        else:
            catalog = _labelled(folders.images_under(folder, skipped), labels, names, notes)
        if not catalog.paths:
            raise ValueError(
                f"{folder} holds no image{'' if catalog.labels is None else ' in a class folder'}. "
                f"An image's name ends in one of {', '.join(folders.EXTENSIONS)}; for other "
                "names, pass a list of paths."
            )
        if skipped:
            notes.append(
                f"{len(skipped)} of the files in {folder} {'is' if len(skipped) == 1 else 'are'} "
                f"left out: {listing(sorted(skipped))}. An image's name ends in one of "
                f"{', '.join(folders.EXTENSIONS)}; for other names, pass a list of paths."
            )
    if not shuffle:
        return catalog
    y = catalog.labels
    is_classes = y is not None and y.ndim == 1 and y.dtype.kind in "biu"
    groups = np.asarray(y) if is_classes else np.zeros(len(catalog.paths))
    return catalog.take(classes.spread_evenly(groups))


def _by_class(
    folder: str, names: list[str] | None, notes: list[str], skipped: list[str]
) -> Catalog:
    present = folders.class_folders(folder)
    is_inferred = names is None
    if names is None:
        names = classes.classes_of(folder, notes)
        classes.note_shifts(names, folder, notes)
    elif not {*names} & {*present}:
        raise ValueError(
            f"`class_names` holds {listing(names)}, but the folders in {folder} are "
            f"{listing(present) or 'none'}."
        )
    elif {*names} - {*present} and (others := sorted({*present} - {*names})):
        notes.append(
            f"{folder} has no folder for {listing(sorted({*names} - {*present}))}, and its folders "
            f"{listing(others)} are left out, since `class_names` lacks them. Check the spelling."
        )
    found = {
        n: folders.images_under(os.path.join(folder, n), skipped) for n in names if n in present
    }
    if is_inferred and (empty := [name for name, paths in found.items() if not paths]):
        notes.append(
            f"{folder} has no image of {listing(empty)}. As in Keras, an empty folder is still a "
            "class; remove it, or pass `class_names`, if it should be none."
        )
    if loose := folders.images_in(folder):
        notes.append(
            f"Images that are in no class folder are left out: {listing(loose)}. "
            "To read them, pass a list of paths."
        )
    counts = [len(found.get(name, ())) for name in names]
    labels = np.repeat(np.arange(len(names), dtype="int32"), counts)
    return Catalog([path for paths in found.values() for path in paths], labels, names)


def _labelled(paths: list[str], labels: Any, names: list[str] | None, notes: list[str]) -> Catalog:
    if labels is None or not paths:
        return Catalog(paths, None, names)
    y = np.asarray(labels)
    if y.ndim == 0 or len(y) != len(paths):
        given = f"{len(y)} labels" if y.ndim else f"labels={labels!r}"
        raise ValueError(f"There are {len(paths)} images and {given}. Pass one for each image.")
    if y.dtype.kind == "O" and not any(isinstance(label, str) for label in y.flat):
        y = np.array(y.tolist())  # A column of a DataFrame with mixed types.
    if y.dtype.kind in "biuf":
        return Catalog(paths, y, names)
    # The labels are read as given, since NumPy turns a missing value among words into "nan".
    words = [w.decode() if isinstance(w, bytes) else w for w in np.asarray(labels, object)]
    for path, word in zip(paths, words, strict=True):
        if not isinstance(word, str):
            raise ValueError(
                f"The label of {path} is {word!r}. Labels must be all numbers, or one name each."
            )
    if names is None:
        names = sorted({str(word) for word in words})
        classes.note_shifts(names, f"the labels of {paths[0]} and the rest", notes)
    elif unknown := sorted({*words} - {*names}):
        raise ValueError(f"`labels` holds {listing(unknown)}, which `class_names` lacks.")
    numbers = {name: number for number, name in enumerate(names)}
    return Catalog(paths, np.array([numbers[word] for word in words], "int32"), names)


def _checked_names(class_names: Sequence[str]) -> list[str]:
    if isinstance(class_names, str | set | frozenset):
        raise TypeError(
            f"`class_names` must be a list, in the classes' order, not {class_names!r}."
        )
    names = [str(name) for name in class_names]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"`class_names` holds {listing(twice)} more than once.")
    return names


def _checked_folder(folder: str) -> str:
    folder = os.path.expanduser(folder)
    if not os.path.isdir(folder):
        error = NotADirectoryError if os.path.exists(folder) else FileNotFoundError
        raise error(
            f"{os.path.abspath(folder)} is no folder. Pass a folder with a subfolder for each "
            "class, or a list of image files."
        )
    return folder
