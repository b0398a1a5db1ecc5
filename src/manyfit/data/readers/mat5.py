"""The checks that SciPy leaves out when it reads a MATLAB file of version 5 to 7.

Such a file is a row of elements, each a type and a size followed by that many bytes. A variable is
an element that holds others, or one that holds all this compressed.
"""

from __future__ import annotations

import struct
import zlib
from typing import IO, NamedTuple

from manyfit.data.readers.stored import Unreadable

_COMPRESSED = 15
_NUMBERS_AND_TEXT = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
#: How many elements follow the flags, by class. They are the shape, the name and the real values.
_PARTS = {4: 3, 5: 5, **dict.fromkeys(range(6, 16), 3)}  # A sparse matrix adds two of indices.
_IS_COMPLEX = 0x800
_PIECE_BYTES = 2**14


class Element(NamedTuple):
    order: str
    type: int
    start: int
    end: int


def variables(file: IO[bytes]) -> list[Element]:
    """List the file's variables, and raise if it is cut short, which SciPy would overlook."""
    size = file.seek(0, 2)
    file.seek(126)
    order, position, found = "<" if file.read(2) == b"IM" else ">", 128, []
    while position + 8 <= size:
        kind, length = _pair(file, order, position)
        found.append(Element(order, kind, position + 8, position + 8 + length))
        position = found[-1].end
    if position != size:
        raise Unreadable("it is cut short within a variable. Copy or download it again.")
    return found


def require_sound(file: IO[bytes], variable: Element) -> None:
    """Raise if a variable is damaged. Values of an unknown type make SciPy crash the process."""
    if variable.type == _COMPRESSED:
        _test_checksum(file, variable)
        return
    flags, _ = _pair(file, variable.order, variable.start + 8)
    if flags & 0xFF not in _PARTS:
        raise ValueError("a variable has no class of array")
    position = variable.start + 16
    for _ in range(_PARTS[flags & 0xFF] + bool(flags & _IS_COMPLEX)):
        kind, length = _pair(file, variable.order, position)
        if kind >> 16:  # Up to four bytes lie in the place of the size.
            kind, length = kind & 0xFFFF, 0
        if kind not in _NUMBERS_AND_TEXT or position + 8 + length > variable.end:
            raise ValueError("a variable's parts are broken")
        position += 8 + length + -length % 8


def _test_checksum(file: IO[bytes], variable: Element) -> None:
    inflater = zlib.decompressobj()
    for position in range(file.seek(variable.start), variable.end, _PIECE_BYTES):
        inflater.decompress(file.read(min(_PIECE_BYTES, variable.end - position)))


def _pair(file: IO[bytes], order: str, position: int) -> tuple[int, ...]:
    file.seek(position)
    return struct.unpack(f"{order}2I", file.read(8))
