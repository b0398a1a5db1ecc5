"""What every reader gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from manyfit.data.source_file import SourceFile

#: Is told how many more bytes have been filled in.
Advance = Callable[[int], None]


class Unreadable(Exception):
    """Why a file cannot be loaded and what to do, in words that follow "Cannot load FILE: "."""


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that has not been read yet, in a file that has been found able to hold it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Writes the values to an array of that shape and dtype, in C order.
    fill: Callable[[NDArray[Any], Advance], None]
    #: The file that decides the values, if there is one such file and nobody is writing to it.
    origin: SourceFile | None
    #: Where the very bytes lie in that file, if they can be mapped from there.
    offset: int | None = None
    #: Whether the user gets the transpose, which is in Fortran order.
    is_transposed: bool = False
    #: What to warn of, once the array has been read.
    doubt: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Contents(NamedTuple):
    """An open file's arrays. The one of a format without names is called ""."""

    names: Callable[[], list[str]]
    find: Callable[[str], Stored | None]

    @classmethod
    def of_one(cls, stored: Stored) -> Contents:
        return cls(lambda: [""], {"": stored}.get)


def already_read(name: str, array: NDArray[Any]) -> Stored:
    """For an array whose size shows only when it has been read."""

    def fill(out: NDArray[Any], advance: Advance) -> None:
        out[...] = array
        advance(out.nbytes)

    return Stored(name, array.shape, array.dtype.newbyteorder("="), fill, None)
