"""Reads arrays whose bytes follow one another, in a file or in a compressed stream."""

from __future__ import annotations

import math
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyfit.data.readers.stored import Advance, StoredArray, Unreadable
from manyfit.data.source_file import SourceFile
from manyfit.data.threaded_ranges import for_each_range

#: Deflate packs no tighter than this, so a larger claim is false.
BEST_COMPRESSION = 1032
_PIECE_BYTES = 2**20


class FlatLayout(NamedTuple):
    """The shape and dtype that a header claims. In Fortran order, `shape` is the transpose's."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_transposed: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def needs_swap(self) -> bool:
        return self.dtype.fields is None and not self.dtype.isnative

    def require(self, found: int, subject: str = "it") -> None:
        """Raise unless the `found` bytes behind the header are just those that it describes."""
        if found == self.nbytes:
            return
        shape = self.shape[::-1] if self.is_transposed else self.shape
        figures = f"describes {self.nbytes:,} bytes ({self.dtype.name}, shape {shape})"
        if found < self.nbytes:
            raise Unreadable(
                f"{subject} is cut short: its header {figures}, and only {found:,} follow. "
                "Copy or download it again."
            )
        raise Unreadable(
            f"{subject} is damaged, or holds several arrays in a row: its header {figures}, and "
            f"{found:,} follow. Copy it again, or save the arrays with `np.savez`."
        )


def in_file(name: str, layout: FlatLayout, source_file: SourceFile, offset: int) -> StoredArray:
    """Describe an array that lies uncompressed in a file. Several threads will read it."""

    def fill(out: NDArray[Any], advance: Advance) -> None:
        data = _bytes_of(out)

        def read(start: int, length: int) -> None:
            with open(source_file.path, "rb", buffering=0) as file:
                file.seek(offset + start)
                _read_into(file, data[start : start + length])
            _swap(data[start : start + length], layout)

        for_each_range(len(data), read, advance)

    can_be_mapped = not layout.needs_swap and offset % layout.dtype.alignment == 0
    where = offset if can_be_mapped else None
    return StoredArray(
        name, layout.shape, _dtype(layout), fill, source_file, where, layout.is_transposed
    )


def in_stream(
    name: str, layout: FlatLayout, source_file: SourceFile, stream: IO[bytes]
) -> StoredArray:
    """Describe an array that is the rest of a stream."""

    def fill(out: NDArray[Any], advance: Advance) -> None:
        data = _bytes_of(out)
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            _read_into(stream, piece)
            _swap(piece, layout)
            advance(len(piece))
        layout.require(len(data) + count_rest(stream))  # At its end a stream tests its checksum.

    return StoredArray(
        name, layout.shape, _dtype(layout), fill, source_file, None, layout.is_transposed
    )


def count_rest(stream: IO[bytes]) -> int:
    """Count the bytes that are left in a stream, and keep the stream's position."""
    start = stream.tell()
    count = sum(map(len, iter(lambda: stream.read(_PIECE_BYTES), b"")))
    if count:
        stream.seek(start)
    return count


def read_header(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise Unreadable("it is cut short within a header. Copy or download it again.")
    return data


def _read_into(stream: Any, data: NDArray[np.uint8]) -> None:
    while len(data):
        count = stream.readinto(data.data)
        if not count:
            raise Unreadable("it is cut short within its data. Copy or download it again.")
        data = data[count:]


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _dtype(layout: FlatLayout) -> np.dtype[Any]:
    return layout.dtype.newbyteorder("=") if layout.needs_swap else layout.dtype


def _swap(data: NDArray[np.uint8], layout: FlatLayout) -> None:
    if layout.needs_swap:
        size = layout.dtype.itemsize
        word = {"U": "u4", "c": f"f{size // 2}"}.get(layout.dtype.kind, layout.dtype)
        data.view(word).byteswap(inplace=True)
