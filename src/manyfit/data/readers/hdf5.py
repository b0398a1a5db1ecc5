"""Reads HDF5, and with it MATLAB 7.3 and netCDF-4."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from manyfit.data.readers import bit_fields, flat, gaps, matlab
from manyfit.data.readers.blocks import blocks, with_plug_ins
from manyfit.data.readers.stored import Advance, FileContents, StoredArray, Unreadable, already_read
from manyfit.data.source_file import SourceFile
from manyfit.system import locks

#: Blocks that are read in place need no buffer, so their size only paces the progress bar.
_DIRECT_BYTES = 32 * 2**20
#: Blocks that are copied are small enough to be transposed within the processor's cache.
_COPIED_BYTES = 4 * 2**20


@contextlib.contextmanager
def opened(path: str, *, is_matlab: bool) -> Iterator[FileContents]:
    with _open(path) as file:

        def find(name: str) -> StoredArray | None:
            node = file.get(name) if name else None
            if node is None and name and name in file:
                link = file.get(name, getlink=True)
                if not isinstance(link, h5py.HardLink):
                    target = f"{link.path!r} in {getattr(link, 'filename', 'the same file')}"
                    raise Unreadable(f"{name!r} is a link to {target}, which cannot be opened.")
                node = file[name]  # The node is damaged, and this raises the cause.
            if is_matlab and node is not None and "MATLAB_sparse" in node.attrs:
                raise matlab.no_array(name, "sparse")
            if not isinstance(node, h5py.Dataset):
                return None
            return _variable(node, name) if is_matlab else describe(node)

        yield FileContents(lambda: list(_names(file, is_matlab=is_matlab)), find)


def describe(dataset: Any) -> StoredArray:
    """Describe a data set with h5py's shape, this machine's byte order, and text as `str`."""
    name, dtype = dataset.name or "", _dtype(dataset)
    if dataset.shape is None:
        raise Unreadable(f"{name!r} is a placeholder, without a shape or any data.")
    warning = gaps.check(dataset, _open)
    if h5py.check_string_dtype(dtype):
        return already_read(name, _text(dataset))
    if dtype.hasobject:
        raise Unreadable(
            f"{name!r} holds references, or rows or fields of differing lengths, which make no "
            "array of numbers. Read it with h5py, bring it to one shape, and call `manyfit.share`."
        )
    if has_bit_fields := bit_fields.are_in(dataset):
        dtype = bit_fields.dtype_of(dataset)
    source_file = _source_file_of(dataset)
    if source_file and (offset := _offset(dataset)) is not None:
        layout = flat.FlatLayout(dataset.shape, dtype)
        layout.require(min(layout.nbytes, max(0, source_file.status.st_size - offset)), repr(name))
        return flat.in_file(name, layout, source_file, offset)

    def fill(out: NDArray[Any], advance: Advance) -> None:
        with with_plug_ins(dataset):
            is_copied = has_bit_fields or dtype.subdtype
            for block in blocks(dataset, _COPIED_BYTES if is_copied else _DIRECT_BYTES):
                if has_bit_fields:
                    out[(*block, ...)] = bit_fields.read(dataset, block)
                elif is_copied or not block:
                    out[(*block, ...)] = dataset[block]
                else:
                    dataset.read_direct(out, block, block)
                advance(out[(*block, ...)].nbytes)

    shape = dataset.shape + dtype.shape
    return StoredArray(
        name, shape, dtype.base.newbyteorder("="), fill, source_file, warning=warning
    )


def locked(path: str) -> OSError:
    """Return the error for a file whose lock a writer holds."""
    return BlockingIOError(
        errno.EAGAIN,
        "Another program has this file open for writing, and holds its lock. Close it there (a "
        "notebook's kernel keeps it until `file.close()`), or load a copy. If that program has "
        "flushed all its data, `manyfit.share(h5py.File(path, locking=False)[name])` reads past "
        "the lock",
        path,
    )


def _open(path: str) -> Any:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "already open for write" in str(error):
            raise Unreadable(
                "it is marked as open for writing, which locks it. Close it in the program that "
                "writes it; if that has crashed, `h5clear -s` removes the mark."
            ) from None
        if "locking flag" in str(error) or _has_no_locks(error):
            # This process has opened it without a lock already, or the file system has none.
            return _open_without_lock(path)
        if "unable to lock" in str(error).lower():
            raise locked(path) from None
        raise


def _open_without_lock(path: str) -> Any:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if not _has_no_locks(error):
            raise
        raise Unreadable(
            "its file system has no locks, and the environment variable HDF5_USE_FILE_LOCKING "
            "makes HDF5 ask for one. Unset the variable, or set it to FALSE, before Python starts."
        ) from None


def _has_no_locks(error: OSError) -> bool:
    return "unable to lock" in str(error).lower() and error.errno in locks.UNSUPPORTED


def _dtype(dataset: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = dataset.dtype
    except TypeError as error:
        raise Unreadable(
            f"{dataset.name!r} has an HDF5 type that NumPy lacks ({error}). Read it with the "
            "library that wrote it, and call `manyfit.share`."
        ) from None
    return dtype


def _names(group: Any, *, is_matlab: bool, above: tuple[Any, ...] = ()) -> Iterator[str]:
    """Yield the names of a group's data sets. Unlike h5py's `visit`, this follows links."""
    for key in group:
        node = group.get(key)
        if node in (*above, group) or (is_matlab and key in ("#refs#", "#subsystem#")):
            continue
        if isinstance(node, h5py.Group) and "MATLAB_sparse" not in node.attrs:
            inside = _names(node, is_matlab=is_matlab, above=(*above, group))
            yield from (f"{key}/{name}" for name in inside)
        elif not isinstance(node, h5py.Datatype):
            yield str(key)


def _source_file_of(dataset: Any) -> SourceFile | None:
    """Return the one file that holds the data set's values, unless the file may be changing."""
    file = dataset.file
    is_settled = file.driver in ("sec2", "windows") and file.mode == "r" and not file.swmr_mode
    if not is_settled or dataset.is_virtual or dataset.external:
        return None
    with contextlib.suppress(OSError, NotImplementedError):
        source_file = SourceFile.of(file.filename)
        # Since it was opened, the file may have been replaced, or the working directory changed.
        if os.path.samestat(source_file.status, os.fstat(file.id.get_vfd_handle())):
            return source_file
    return None


def _offset(dataset: Any) -> int | None:
    """Return the data set's offset in its file, if it lies in one piece and in NumPy's layout."""
    is_plain = dataset.dtype.kind in "biufc" and dataset.chunks is None and dataset.size > 0
    if not is_plain or dataset.id.get_storage_size() != dataset.size * dataset.dtype.itemsize:
        return None
    is_standard = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    offset: int | None = dataset.id.get_offset()
    return offset if is_standard else None


def _text(dataset: Any) -> NDArray[Any]:
    with with_plug_ins(dataset):
        encoded = np.asarray(dataset[()]).astype(bytes)
    try:
        return np.char.decode(encoded, "utf-8") if encoded.size else encoded.astype(str)
    except UnicodeDecodeError:
        return encoded


def _variable(dataset: Any, name: str) -> StoredArray:
    """Describe a MATLAB variable with the shape that MATLAB shows. HDF5 has its axes reversed."""
    kind = dataset.attrs.get("MATLAB_class", "double")
    kind = kind.decode() if isinstance(kind, bytes) else kind
    if kind not in matlab.CLASSES or dataset.dtype.hasobject:
        raise matlab.no_array(name, kind)
    if dataset.attrs.get("MATLAB_empty"):  # Then its data is its shape.
        shape = (0,) if kind == "char" else tuple(map(int, dataset[()].flat))
        if 0 not in shape:
            raise ValueError(f"{name!r} is marked as empty, but has shape {shape}")
        return already_read(name, np.zeros(shape, matlab.CLASSES[kind]))
    if kind == "char":
        with with_plug_ins(dataset):
            codes = np.ascontiguousarray(dataset[()].T, "<u2")
        rows = [row.tobytes().decode("utf-16-le") for row in codes.reshape(-1, codes.shape[-1])]
        return already_read(name, np.array(rows).reshape(codes.shape[:-1]))

    dtype = np.dtype(bool) if kind == "logical" else dataset.dtype.newbyteorder("=")
    if is_complex := dtype.names == ("real", "imag"):
        dtype = np.result_type(dataset.dtype["real"], np.complex64)

    def fill(out: NDArray[Any], advance: Advance) -> None:
        """Fill the array in C order, since rows are what training reads."""
        with with_plug_ins(dataset):
            for block in blocks(dataset, _COPIED_BYTES, transposed=True):
                values, part = dataset[block], out.T[(*block, ...)]
                if is_complex:
                    part.real, part.imag = values["real"], values["imag"]
                else:
                    part[...] = values
                advance(part.nbytes)

    return StoredArray(dataset.name, dataset.shape[::-1], dtype, fill, _source_file_of(dataset))
