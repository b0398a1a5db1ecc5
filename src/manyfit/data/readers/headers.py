"""Parses the headers of npy and IDX, the formats that are one header and one array."""

from __future__ import annotations

import io
import struct
from typing import IO

import numpy as np
from numpy.lib.format import read_array_header_2_0

from manyfit.data.readers.flat import FlatLayout, read_header
from manyfit.data.readers.stored import Unreadable

_NPY_MAGIC = b"\x93NUMPY"
_LONGEST_NPY_HEADER = 10_000  # NumPy's own limit.
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def layout_of(stream: IO[bytes], subject: str = "it") -> FlatLayout | None:
    """Read the header of either format. Return None if the stream begins with neither."""
    start = stream.read(4)
    if start == _NPY_MAGIC[:4] and read_header(stream, 2) == _NPY_MAGIC[4:]:
        return _npy(stream, subject)
    if len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES:
        rank = start[3]
        shape = struct.unpack(f">{rank}I", read_header(stream, 4 * rank))
        return FlatLayout(shape, np.dtype(_IDX_TYPES[start[2]]))
    return None


def _npy(stream: IO[bytes], subject: str) -> FlatLayout:
    version, minor = read_header(stream, 2)
    if version not in (1, 2, 3) or minor:
        raise ValueError(f"npy has no version {version}.{minor}")
    length = int.from_bytes(read_header(stream, 2 if version == 1 else 4), "little")
    if length > _LONGEST_NPY_HEADER:
        raise Unreadable(
            f"{subject} is damaged or cut short, unless it is a table with hundreds of fields: its "
            f"header claims {length:,} bytes, more than is safe to parse. If you trust the file, "
            f"call `manyfit.share` on what `np.load(path, max_header_size={length})` gives."
        )
    text = read_header(stream, length)
    if version == 3:  # Only its encoding differs, and NumPy has no public reader for it.
        text = text.decode().encode("latin-1", "backslashreplace")
    shape, is_fortran, dtype = read_array_header_2_0(
        io.BytesIO(struct.pack("<I", len(text)) + text)
    )
    if dtype.hasobject:
        raise Unreadable(
            f"{subject} holds pickled Python objects, and unpickling can run any code. If you "
            "trust the file, read it with `np.load(path, allow_pickle=True)`, and save it again as "
            "numbers or as text (`.astype(str)`)."
        )
    if dtype.subdtype or min(shape, default=0) < 0:
        raise ValueError(f"no array has shape {shape} and dtype {dtype}")
    return FlatLayout(shape[::-1] if is_fortran else shape, dtype, is_fortran)
