"""`manyfit.images`, which has workers decode image files into one shared array."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from manyfit.data import allocate, share
from manyfit.data.progress_bar import ProgressBar
from manyfit.decoding import classes
from manyfit.decoding.catalog import AnyPath, Catalog, catalog_of
from manyfit.pool import Pool
from manyfit.system.process.usage import usable_cores

_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
#: So many photos take a tenth of a second: the workers end together, and a task costs little.
_FILES_PER_TASK = 64


class Images(tuple[NDArray[np.uint8], Any]):
    """The pair `(x, y)` that `images` returns, with the attributes of Keras's image data sets."""

    #: The name of each class, by its number. It is None if the labels are numbers or absent.
    class_names: list[str] | None
    #: The path of the file that each row came from.
    file_paths: list[str]


def images(
    folder_or_paths: AnyPath | Iterable[AnyPath],
    labels: Any = None,
    *,
    size: int | tuple[int, int],
    color_mode: Literal["grayscale", "rgb", "rgba"] = "rgb",
    class_names: Sequence[str] | None = None,
    shuffle: bool | None = None,
    skip_damaged: bool = False,
) -> Images:
    """Decode images once, on every core, into arrays that all models share.

    Args:
        folder_or_paths: A folder with a subfolder for each class, or a list of image files.
        labels: The label of each file, which is a number, a row of numbers or a class's name.
        size: The `(height, width)` to resize to, or one number for both. Resizing is bilinear, as
            in TensorFlow.
        color_mode: Whether the images get one, three or four channels, as in Keras.
        class_names: The classes in the order of their numbers. By default they are sorted.
        shuffle: Whether rows get a fixed random order in which each class is spread evenly, as
            `validation_split` needs. By default, only images from class folders are shuffled.
        skip_damaged: Whether to leave out the files that cannot be decoded, with a warning.

    Returns:
        The pair `(x, y)`. `x` holds uint8 pixels of shape `(images, height, width, channels)`, and
        `y` holds the labels, or is None without any. The pair also has `class_names` and
        `file_paths`.

    Raises:
        ValueError: Some files cannot be decoded. The message names them all.
    """
    if color_mode not in _CHANNELS:
        raise ValueError(f"`color_mode` must be one of {list(_CHANNELS)}, not {color_mode!r}.")
    shape = (*_height_and_width(size), _CHANNELS[color_mode])
    if importlib.util.find_spec("PIL") is None:
        raise ImportError("manyfit.images needs Pillow: pip install 'manyfit[images]'")
    notes: list[str] = []
    catalog = catalog_of(folder_or_paths, labels, class_names, shuffle, notes)
    for note in notes:
        warnings.warn(note, stacklevel=2)

    x, errors = _decode(catalog.paths, shape)
    if errors:
        lines = sorted(
            f"\n  {catalog.paths[row]}: {error_text}" for row, error_text in errors.items()
        )
        report = f"{len(errors)} of {len(x)} images cannot be read:{''.join(lines)}\n"
        if len(errors) == len(x):
            raise ValueError(f"{report}Check the paths, and that the files are whole.")
        if not skip_damaged:
            raise ValueError(f"{report}Replace them, or pass `skip_damaged=True`.")
        warnings.warn(f"{report}They are left out.", stacklevel=2)
        x, catalog = _without(list(errors), x, catalog)

    result = Images((x, None if catalog.labels is None else share(catalog.labels)))
    result.class_names, result.file_paths = catalog.class_names, catalog.paths
    if result[1] is not None and catalog.class_names:
        classes.remember(result[1], catalog.class_names)
    return result


def _decode(paths: list[str], shape: tuple[int, ...]) -> tuple[NDArray[np.uint8], dict[int, str]]:
    workers = min(usable_cores(), math.ceil(len(paths) / _FILES_PER_TASK))
    with Pool(workers, devices="cpu") as pool:  # They start while the memory is being allocated.
        x = allocate((len(paths), *shape), np.uint8)
        parts = [slice(s, s + _FILES_PER_TASK) for s in range(0, len(paths), _FILES_PER_TASK)]
        done = pool.imap(_fill, [(x[part], paths[part]) for part in parts])
        errors = {}
        with contextlib.closing(ProgressBar(f"{len(x):,} images", x.nbytes)) as bar:
            for part, found in zip(parts, done, strict=True):
                errors.update(
                    {part.start + index: error_text for index, error_text in found.items()}
                )
                bar.advance(x[part].nbytes)
    return x, errors


def _fill(task: tuple[NDArray[np.uint8], list[str]]) -> dict[int, str]:
    from manyfit.decoding import pixels  # That module needs Pillow, which is optional.

    return pixels.fill(*task)


def _without(
    rows: list[int], x: NDArray[np.uint8], catalog: Catalog
) -> tuple[NDArray[np.uint8], Catalog]:
    """Remove rows by closing the gaps in place, since there may be no room for a copy."""
    kept = np.delete(np.arange(len(x)), rows)
    for row in range(min(rows), len(kept)):
        x[row] = x[kept[row]]
    return x[: len(kept)], catalog.take(kept)


def _height_and_width(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Iterable) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"`size` must be (height, width) or one number of pixels, not {size!r}.")
    return int(sides[0]), int(sides[1])
