"""Reads an HDF5 data set in blocks of whole chunks, so that each chunk is unpacked once."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import h5py

from manyfit.data.readers.stored import Unreadable

#: The plug-ins that the package hdf5plugin brings, by their registered numbers.
_PLUG_INS = {
    307: "BZip2",
    32001: "Blosc",
    32004: "LZ4",
    32008: "Bitshuffle",
    32013: "ZFP",
    32015: "Zstandard",
    32017: "SZ",
    32018: "FCIDECOMP",
    32024: "SZ3",
    32026: "Blosc2",
    32028: "SPERR",
}
#: HDF5 keeps some kilobytes of records for each chunk of a read.
_MOST_CHUNKS = 1024
#: Shorter runs of a contiguous data set are slow to read.
_RUN_BYTES = 2**16


def blocks(dataset: Any, size: int, *, transposed: bool = False) -> Iterator[Any]:
    """Yield selections of about `size` bytes that cover the data set, in its copy's order."""
    shape, itemsize = dataset.shape, dataset.dtype.itemsize
    if not shape:
        yield ()
        return
    run = min(shape[-1], max(1, _RUN_BYTES // itemsize))
    block = list(dataset.chunks or (*[1] * (len(shape) - 1), run))
    if dataset.chunks:
        size = min(size, _MOST_CHUNKS * math.prod(block) * itemsize)
    order = -1 if transposed else 1
    for axis in reversed(range(len(shape))[::order]):
        times = max(1, size // (math.prod(block) * itemsize))
        block[axis] = min(shape[axis], block[axis] * times)
    axes = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, block, strict=True)
    ]
    for selection in itertools.product(*axes[::order]):
        yield selection[::order]


@contextlib.contextmanager
def with_plug_ins(dataset: Any) -> Iterator[None]:
    """Load the filters that reading needs, and name the one whose absence makes it fail.

    A missing filter is no reason to stop beforehand: the writer may have gone without it too.
    """
    if _missing_filters(dataset):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # Importing it registers its filters.
    try:
        yield
    except OSError:
        for number, name in _missing_filters(dataset):
            remedy = (
                "Run `pip install hdf5plugin`."
                if number in _PLUG_INS
                else "The package hdf5plugin has the common ones; for others, set HDF5_PLUGIN_PATH "
                "to the folder that holds the plug-in."
            )
            raise Unreadable(
                f"{dataset.name!r} was written with the HDF5 filter plug-in "
                f"{_PLUG_INS.get(number, name or 'without a name')} (number {number}), which is "
                f"not installed. {remedy}"
            ) from None
        raise


def require_plug_ins(dataset: Any) -> None:
    """Raise if a filter is missing for a data set that HDF5 will read on behalf of another."""
    if dataset.size and _missing_filters(dataset):
        with with_plug_ins(dataset):
            dataset[(0,) * dataset.ndim]


def _missing_filters(dataset: Any) -> list[tuple[int, str]]:
    settings = dataset.id.get_create_plist()
    filters = map(settings.get_filter, range(settings.get_nfilters()))
    return [
        (number, name.decode(errors="replace"))
        for number, _, _, name in filters
        if not h5py.h5z.filter_avail(number)
    ]
