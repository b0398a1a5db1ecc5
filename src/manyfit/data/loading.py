"""`manyfit.load`, which reads the arrays of a file straight into shared memory."""

from __future__ import annotations

import contextlib
import difflib
import errno
import os
from collections.abc import Iterator
from typing import Any, overload

from numpy.typing import NDArray

from manyfit.data.readers.stored import FileContents, StoredArray, Unreadable

_NAMES_SHOWN = 20


@overload
def load(path: str | os.PathLike[str], name: str = ..., /) -> NDArray[Any]: ...
@overload
def load(
    path: str | os.PathLike[str], name: str, other: str, /, *names: str
) -> tuple[NDArray[Any], ...]: ...
def load(path: str | os.PathLike[str], *names: str) -> NDArray[Any] | tuple[NDArray[Any], ...]:
    """Read arrays from a file straight into memory that workers read without a copy.

        images = manyfit.load("train-images-idx3-ubyte.gz")
        low, high = manyfit.load("data.h5", "LOW", "HIGH")

    The file may be HDF5, MATLAB, npy, npz or IDX, whatever it is called. The arrays behave like
    those of `manyfit.share`. An array that is too large for memory is mapped from disk, and is
    read-only.

    Args:
        path: The file to read.
        names: The arrays to read, such as `"train/x"`. A file with only one array needs no name.

    Returns:
        The array or, for several names, a tuple of them.

    Raises:
        KeyError: The file has no array of that name.
        ValueError: The file is damaged, or holds something other than arrays.
        MemoryError: Neither memory nor the disk has room.
    """
    from manyfit.data.memory_or_disk import read_arrays
    from manyfit.data.readers.formats import opened

    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"`load` takes a file's path, not a {type(path).__name__}. For an array or an open "
            "h5py data set, use `manyfit.share`."
        )
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(
            f"An array's name must be a string, not {wrong[0]!r}. Pass several names one by one: "
            "`load(path, 'x', 'y')`."
        )
    file = os.path.expanduser(os.fsdecode(path))
    with _naming_file(file), opened(file) as contents:
        stored = [_find(contents, name, file) for name in names or [_only_name(contents)]]
        arrays = read_arrays(stored, os.path.basename(file))
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def load_dataset(dataset: Any) -> NDArray[Any]:
    """Read an open `h5py.Dataset` into a shared array."""
    from manyfit.data.memory_or_disk import read_arrays
    from manyfit.data.readers.hdf5 import describe

    if not dataset:
        raise ValueError(
            "This h5py data set's file has been closed. Use the data set inside the `with` block "
            "that opens it, or read it with `manyfit.load(path, name)`."
        )
    file = dataset.file.filename
    with _naming_file(file):
        return read_arrays([describe(dataset)], os.path.basename(file))[0]


class _NoSuchArray(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # A KeyError's own would put the message in quotes.


def _only_name(contents: FileContents) -> str:
    names = contents.names()
    if not names:
        raise Unreadable("it holds no arrays.")
    if len(names) > 1:
        raise Unreadable(
            f"it holds {len(names)} arrays: {_listing(names)}. Name those that you want, as in "
            f"`manyfit.load(path, {names[0]!r}, {names[1]!r})`."
        )
    return names[0]


def _find(contents: FileContents, name: str, file: str) -> StoredArray:
    if stored := contents.find(name):
        return stored
    names = contents.names()
    if names == [""]:
        hint = "It holds one array, without a name: call `manyfit.load(path)`."
    elif inside := [other for other in names if other.startswith(f"{name.strip('/')}/")]:
        hint = f"That is a group, which holds {_listing(inside)}."
    else:
        hint = f"It holds {_listing(names) or 'none'}."
        by_lower_case = {other.lower(): other for other in names}
        for close in difflib.get_close_matches(name.lower(), by_lower_case, n=1):
            hint += f" Did you mean {by_lower_case[close]!r}?"
    raise _NoSuchArray(f"{file} has no array {name!r}. {hint}")


def _listing(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


@contextlib.contextmanager
def _naming_file(file: str) -> Iterator[None]:
    """Name the file in every error. On damage, libraries raise nearly anything."""
    try:
        yield
    except (_NoSuchArray, Warning):
        raise
    except Unreadable as error:
        raise ValueError(f"Cannot load {file}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"Cannot load {file}. {error}") from None
    except Exception as error:
        # A damaged offset makes `seek` give EINVAL. Other numbers are the system's own trouble.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            error.filename = error.filename or file
            raise
        raise ValueError(
            f"Cannot load {file}: it is damaged or cut short ({error}). Copy or download it again."
        ) from error
