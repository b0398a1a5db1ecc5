"""The types in which every reader describes a file's arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from manyfit.data.source_file import SourceFile

#: A function that is told how many more bytes have been filled in.
Advance = Callable[[int], None]


class Unreadable(Exception):
    """A file cannot be loaded. The message follows "Cannot load FILE: ", and has a remedy."""


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array that has not been read yet, in a file that has been found able to hold it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Writes the values to an array of that shape and dtype, in C order.
    fill: Callable[[NDArray[Any], Advance], None]
    #: The file that decides the values, if there is one such file and nobody is writing to it.
    source_file: SourceFile | None
    #: Where the very bytes lie in that file, if they can be mapped from there.
    offset: int | None = None
    #: Whether the user gets the transpose, which is in Fortran order.
    is_transposed: bool = False
    #: The warning to give once the array has been read.
    warning: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FileContents(NamedTuple):
    """The arrays of an open file. In a format without names, the one array is called ""."""

    names: Callable[[], list[str]]
    find: Callable[[str], StoredArray | None]

    @classmethod
    def of_one(cls, stored: StoredArray) -> FileContents:
        return cls(lambda: [""], {"": stored}.get)


def already_read(name: str, array: NDArray[Any]) -> StoredArray:
    """Describe an array that had to be read before its size was known."""

    def fill(out: NDArray[Any], advance: Advance) -> None:
        out[...] = array
        advance(out.nbytes)

    return StoredArray(name, array.shape, array.dtype.newbyteorder("="), fill, None)
