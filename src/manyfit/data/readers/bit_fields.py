"""HDF5's bit fields. PyTables, and so pandas, stores `bool` as one of a single bit.

h5py cannot read a bit field that is narrower than its bytes, since it asks HDF5 for a conversion to
integers that does not exist. HDF5 does convert it to a bit field of whole bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray


def are_in(dataset: Any) -> bool:
    """Tell whether the data set's values, or any of their fields, are bit fields."""
    return bool(dataset.id.get_type().detect_class(h5t.BITFIELD))


def dtype_of(dataset: Any) -> np.dtype[Any]:
    """Return the data set's dtype in this machine's byte order, with `bool` for a single bit."""
    return _types_in_memory(dataset.id.get_type())[0]


def read(dataset: Any, block: tuple[slice, ...]) -> NDArray[Any]:
    """Read a block of the data set, as `dataset[block]` would."""
    dtype, memory_type = _types_in_memory(dataset.id.get_type())
    shape = tuple(part.stop - part.start for part in block)
    values, selection = np.zeros(shape, dtype), dataset.id.get_space()
    if block:
        selection.select_hyperslab(tuple(part.start for part in block), shape)
    dataset.id.read(h5s.create_simple(shape) if block else h5s.ALL, selection, values, memory_type)
    return values


def _types_in_memory(stored: Any) -> tuple[np.dtype[Any], Any]:
    """Return the dtype and the HDF5 type into which values of this HDF5 type are read."""
    dtype = stored.dtype.newbyteorder("=")
    if not stored.detect_class(h5t.BITFIELD):
        return dtype, h5t.py_create(dtype)
    if stored.get_class() == h5t.BITFIELD:
        whole_bytes = getattr(h5t, f"NATIVE_B{8 * dtype.itemsize}")
        is_bool = dtype.itemsize == 1 and _precision(stored) == 1
        return np.dtype(bool) if is_bool else dtype, whole_bytes
    if stored.get_class() == h5t.ARRAY:
        base, base_type = _types_in_memory(stored.get_super())
        shape = stored.get_array_dims()
        return np.dtype((base, shape)), h5t.array_create(base_type, shape)
    members = [_types_in_memory(stored.get_member_type(n)) for n in range(stored.get_nmembers())]
    packed = np.dtype([(name, each) for name, (each, _) in zip(dtype.names, members, strict=True)])
    record, offset = h5t.create(h5t.COMPOUND, packed.itemsize), 0
    for index, (each, member) in enumerate(members):
        record.insert(stored.get_member_name(index), offset, member)
        offset += each.itemsize
    return packed, record


def _precision(bit_field: Any) -> int:
    """Count the bits of a field of one byte, which h5py does not tell, by converting all ones."""
    ones = np.array([0xFF], np.uint8)
    h5t.convert(bit_field, h5t.NATIVE_B8, 1, ones)
    return int(ones[0]).bit_count()
