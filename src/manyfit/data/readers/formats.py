"""Tells a file's format by its content, and opens the file with that format's reader."""

from __future__ import annotations

import contextlib
import errno
import gzip
import stat
from collections.abc import Iterator
from typing import IO, cast

from manyfit.data.readers import flat, matlab, npz
from manyfit.data.readers.headers import layout_of
from manyfit.data.readers.stored import FileContents, StoredArray, Unreadable
from manyfit.data.source_file import SourceFile

_HDF5 = b"\x89HDF\r\n\x1a\n"
_FORMATS = "`load` reads HDF5, MATLAB, npy, npz and IDX files."
#: The first bytes of formats that `load` cannot read, and how its error describes each.
_OTHERS = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which could run any code",
    (b"version https://git-lfs",): "a Git LFS pointer, whose data `git lfs pull` fetches",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, perhaps from a download that failed",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image, for `manyfit.images`",
    (b"PAR1",): "a Parquet table, for `pandas.read_parquet`",
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "netCDF in its classic form",
    (b"\x0e\x03\x13\x01",): "HDF4",
    (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf"): "an archive, to be unpacked first",
}


@contextlib.contextmanager
def opened(path: str) -> Iterator[FileContents]:
    source_file = SourceFile.of(path)
    if stat.S_ISDIR(source_file.status.st_mode):
        hint = "`load` reads one file; for a folder of images there is `manyfit.images`"
        raise IsADirectoryError(errno.EISDIR, f"Is a directory. {hint}", path)
    if not stat.S_ISREG(source_file.status.st_mode):
        raise Unreadable("it is a pipe or a device. Save its contents to a file first.")
    with open(path, "rb") as file, _reader(file, source_file) as contents:
        yield contents


def _reader(
    file: IO[bytes], source_file: SourceFile
) -> contextlib.AbstractContextManager[FileContents]:
    try:
        head = file.read(512)
    except PermissionError:  # On Windows, a writer's lock keeps readers out.
        from manyfit.data.readers.hdf5 import locked

        raise locked(source_file.path) from None
    file.seek(0)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return npz.opened(file, source_file)
    if head.startswith(b"\x1f\x8b"):
        return _gzipped(file, source_file)
    if layout := layout_of(file):
        layout.require(source_file.status.st_size - file.tell())
        return contextlib.nullcontext(
            FileContents.of_one(flat.in_file("", layout, source_file, file.tell()))
        )
    version = matlab.version_of(head)
    if version in ("4", "5"):
        return contextlib.nullcontext(matlab.older(file, version))
    if version or _is_hdf5(file, source_file.status.st_size):
        from manyfit.data.readers import hdf5

        return hdf5.opened(source_file.path, is_matlab=version is not None)
    raise Unreadable(f"it is {_kind_of(head)}. {_FORMATS}")


@contextlib.contextmanager
def _gzipped(file: IO[bytes], source_file: SourceFile) -> Iterator[FileContents]:
    size = source_file.status.st_size
    file.seek(max(0, size - 4))
    unpacked = int.from_bytes(file.read(4), "little")  # Modulo 2**32, and of the last part only.
    file.seek(0)
    with gzip.GzipFile(fileobj=file) as unzipped:
        yield FileContents.of_one(_unzipped(cast("IO[bytes]", unzipped), source_file, unpacked))


def _unzipped(stream: IO[bytes], source_file: SourceFile, unpacked: int) -> StoredArray:
    layout = layout_of(stream)
    if layout is None:
        raise Unreadable(
            f"it is gzipped, and holds neither IDX nor npy. Unpack it first: {_FORMATS}"
        )
    is_possible = 0 < layout.nbytes <= source_file.status.st_size * flat.BEST_COMPRESSION
    if not is_possible or (stream.tell() + layout.nbytes) % 2**32 != unpacked:
        layout.require(flat.count_rest(stream))
    return flat.in_stream("", layout, source_file, stream)


def _is_hdf5(file: IO[bytes], size: int) -> bool:
    """Look for HDF5's signature, which follows a user block of 0, 512, 1024, ... bytes."""
    offset = 0
    while offset < size:
        file.seek(offset)
        if file.read(len(_HDF5)) == _HDF5:
            return True
        offset = max(512, 2 * offset)
    return False


def _kind_of(head: bytes) -> str:
    if not head:
        return "empty"
    for signatures, kind in _OTHERS.items():
        if head.startswith(signatures):
            return kind
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        return "text; a table can be read with `pandas.read_csv`"
    return f"in an unknown format, which begins with {head[:8]!r}"
