"""Finds a TFRecord file's compression and counts its records. No framework is imported.

A record is its length (8 bytes), that length's checksum (4), the data, and the data's checksum (4).
Only lengths are checked here. TensorFlow checks the data as it reads it, far faster.
"""

from __future__ import annotations

import functools
import io
import os
import struct
import zlib
from typing import Any, BinaryIO, NamedTuple

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_PIECE_BYTES = 2**18
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class RecordFile(NamedTuple):
    path: str
    #: In the words of `tf.data.TFRecordDataset`: "", "GZIP" or "ZLIB".
    compression: str
    records: int


def scan(path: str) -> RecordFile:
    """Count a file's records by walking through them. Its name has no say in how it is read."""
    with open(path, "rb") as file:
        compression = _compression(path, file.read(_HEADER.size))
        file.seek(0)
        stream = io.BufferedReader(_Inflated(file), _PIECE_BYTES) if compression else file
        count = 0
        try:
            while header := stream.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise EOFError
                length, checksum = _HEADER.unpack(header)
                if checksum != checksum_of(length):
                    raise damaged(path, count, "its length does not match its checksum")
                _skip(stream, length + _FOOTER_BYTES)
                count += 1
        except EOFError:
            raise damaged(path, count, "the file is cut short") from None
        except zlib.error as error:
            raise damaged(path, count, f"its compression breaks here or later ({error})") from None
    return RecordFile(path, compression, count)


def name_record(path: str, index: int) -> str:
    return f"record {index} (counting from 0) of {path}"


def damaged(path: str, index: int, cause: str) -> ValueError:
    return ValueError(
        f"Cannot read {name_record(path, index)}: {cause}. "
        "Copy or write the file again, or leave it out."
    )


def _compression(path: str, start: bytes) -> str:
    # A plain record is tried first, since its length can begin with the very bytes that gzip does.
    if len(start) == _HEADER.size:
        length, checksum = _HEADER.unpack(start)
        if checksum == checksum_of(length):
            return ""
    if start.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if len(start) >= 2 and start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0:
        return "ZLIB"
    if len(start) < _HEADER.size:
        return ""
    raise ValueError(
        f"{path} is no TFRecord file, or is damaged at record 0: it begins with {start!r}, which "
        "is neither a record nor gzip or zlib. Leave it out, with a narrower pattern."
    )


def _skip(stream: BinaryIO, count: int) -> None:
    """Skip `count` bytes, holding at most one piece of them, whatever the header claims."""
    if count > _PIECE_BYTES and stream.seekable():
        if count > os.fstat(stream.fileno()).st_size - stream.tell():
            raise EOFError
        stream.seek(count, os.SEEK_CUR)
        return
    while count:
        if not (piece := stream.read(min(count, _PIECE_BYTES))):
            raise EOFError
        count -= len(piece)


class _Inflated(io.RawIOBase):
    """The contents of gzip or zlib streams, one after the other. `gzip.open` reads no zlib."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            inflater = self._inflater
            waiting = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            packed = waiting or self._file.read(_PIECE_BYTES // 8)
            if inflater.eof:
                if not packed:
                    return 0
                inflater = self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            if data := inflater.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed and not inflater.eof:
                raise EOFError


@functools.lru_cache(maxsize=4096)
def checksum_of(length: int) -> int:
    """Return the CRC-32C of a record's length, masked as TensorFlow masks it."""
    crc = 0xFFFFFFFF
    for byte in length.to_bytes(8, "little"):
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value
