"""Decodes TIFF files to the same pixels as any other format would give.

Pillow turns a TIFF image by its orientation tag, in a way that depends on Pillow's version, and
misreads some signed and inverted samples. So Pillow gets a copy of the file without those tags,
and the samples are interpreted here.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from manyfit.decoding import patches

SIGNATURES = tuple(TiffImagePlugin.PREFIXES)

_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES = 258, 262, 274, 277
_PLANAR, _SAMPLE_FORMAT, _XMP = 284, 339, 700
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SEPARATE_PLANES = 2
_SHORT = 3


def decode(data: bytes) -> Any:
    """Return the file's first image with 8 bits a sample, and its rows in the order stored."""
    directory = _Directory(data)
    (bits, *_), (kind, *_) = directory.get(_BITS, 1), directory.get(_SAMPLE_FORMAT, _UNSIGNED)
    (samples,) = directory.get(_SAMPLES, 1)
    if kind == _FLOAT or bits > 16:
        numbers = "floats" if kind == _FLOAT else "whole numbers"
        raise ValueError(
            f"its pixels are {numbers} of {bits} bits, whose range is unknown. "
            "Convert it to whole numbers of 8 or 16 bits"
        )
    is_signed = kind == _SIGNED and bits >= 8
    is_inverted = bits > 8 and directory.get(_PHOTOMETRIC, _BLACK_IS_ZERO) == (_WHITE_IS_ZERO,)
    changes: dict[int, int | None] = {_ORIENTATION: None, _XMP: None}  # XMP has an orientation too.
    if is_signed:
        changes[_SAMPLE_FORMAT] = None
    if is_inverted:
        changes[_PHOTOMETRIC] = _BLACK_IS_ZERO
    if samples == 1:
        changes[_PLANAR] = None
    has_planes = samples > 1 and directory.get(_PLANAR, 1) == (_SEPARATE_PLANES,)
    try:
        image = _open(directory.file_with(changes), with_libtiff=has_planes and bits > 8)
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"Pillow cannot read this TIFF file, whose pixels have {samples}x{bits} bits. "
            "Convert it to grey or RGB of 8 or 16 bits, or copy it again if it is one of those"
        ) from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    if flipped_bits := (0x80 if is_signed else 0) ^ (0xFF if is_inverted else 0):
        image = image.point(lambda level: level ^ flipped_bits)
    return image


def _open(data: bytes, *, with_libtiff: bool) -> Any:
    with patches.READ_LIBTIFF.applied(lambda stock: with_libtiff):
        return Image.open(io.BytesIO(data), formats=["TIFF"])


class _Directory:
    """The table of tags that describes a file's first image, in classic TIFF or BigTIFF."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._order = order = "<" if data.startswith(b"II") else ">"
        is_big = b"+" in data[2:4]
        self._offset = struct.Struct(order + ("Q" if is_big else "I"))
        self._count = struct.Struct(order + ("Q" if is_big else "H"))
        #: A tag, its type, the number of its values, and the values or their offset.
        self._entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
        (self._start,) = self._read(self._offset, self._offset.size)
        (count,) = self._read(self._count, self._start)
        first = self._start + self._count.size
        entries = (self._read(self._entry, first + n * self._entry.size) for n in range(count))
        self._entries = {entry[0]: entry for entry in entries}

    def get(self, tag: int, default: int) -> tuple[int, ...]:
        """Return the values of a tag that holds whole numbers."""
        if tag not in self._entries:
            return (default,)
        _, kind, count, field = self._entries[tag]
        code = {1: "B", 4: "I", 16: "Q"}.get(kind, "H")
        values = struct.Struct(f"{self._order}{count}{code}")
        if values.size <= len(field):
            return values.unpack_from(field) or (default,)
        return self._read(values, *self._offset.unpack(field))

    def file_with(self, changes: Mapping[int, int | None]) -> bytes:
        """Return the file with these tags set, or removed where the value is None."""
        if all(value is None and tag not in self._entries for tag, value in changes.items()):
            return self._data
        entries = {tag: entry for tag, entry in self._entries.items() if tag not in changes}
        for tag, value in changes.items():
            if value is not None and tag in self._entries:
                entries[tag] = (tag, _SHORT, 1, struct.pack(self._order + "H", value))
        rows = [self._entry.pack(*entries[tag]) for tag in sorted(entries)]
        table = b"".join([self._count.pack(len(rows)), *rows, self._offset.pack(0)])
        return self._data[: self._start] + table + self._data[self._start + len(table) :]

    def _read(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        if offset + layout.size > len(self._data):
            raise ValueError("the file is cut short")
        return layout.unpack_from(self._data, offset)
