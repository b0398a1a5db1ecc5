"""Tells the versions of MATLAB's files apart, and reads those before 7.3 with SciPy."""

from __future__ import annotations

import struct
from typing import IO, Any

import numpy as np

from manyfit.data.readers import mat5
from manyfit.data.readers.stored import FileContents, StoredArray, Unreadable, already_read

#: MATLAB's classes of arrays, and their dtypes.
CLASSES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    "char": "str",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_VERSIONS = {b"\x00\x01IM": "5", b"\x01\x00MI": "5", b"\x00\x02IM": "7.3", b"\x02\x00MI": "7.3"}


def version_of(head: bytes) -> str | None:
    """Return the format's version if these are the first bytes of a MATLAB file, else None."""
    if head[124:128] in _VERSIONS:
        return _VERSIONS[head[124:128]]
    if head.startswith(b"MATLAB 7.3 MAT-file"):  # Not every other writer sets the number.
        return "7.3"
    # Version 4 has no signature, only a matrix's header: five numbers, then the name.
    for order, machine in (("<", 0), (">", 1000)):
        kind, _, _, is_complex, length = struct.unpack(f"{order}5I", head[:20].ljust(20))
        name = head[20 : 20 + length]
        is_named = name.endswith(b"\0") and name[:-1].decode("latin-1").isidentifier()
        if 0 <= kind - machine <= 52 and is_complex <= 1 and is_named:
            return "4"
    return None


def no_array(name: str, kind: str) -> Unreadable:
    return Unreadable(
        f"{name!r} is of MATLAB's class {kind}, which is no plain array. Convert it in MATLAB "
        "(`cell2mat`, `full`, `table2array`, `char`), or save its parts as variables of their own."
    )


def older(file: IO[bytes], version: str) -> FileContents:
    try:
        from scipy.io import loadmat, whosmat
    except ImportError:
        raise Unreadable(
            f"it is a MATLAB file of version {version}, from before 7.3, and reading those needs "
            "SciPy. Run `pip install scipy`, or save it again in MATLAB with `-v7.3`."
        ) from None
    file.seek(0)
    listed = whosmat(file)
    classes = {name: kind for name, _, kind in listed if not name.startswith("__")}
    elements = mat5.variables(file) if version == "5" else []

    def find(name: str) -> StoredArray | None:
        if name not in classes:
            return None
        if classes[name] not in CLASSES:
            raise no_array(name, classes[name])
        for (other, _, _), element in zip(listed, elements, strict=False):
            if other == name:
                mat5.require_sound(file, element)
        file.seek(0)
        array: Any = loadmat(file, variable_names=[name])[name]
        if not isinstance(array, np.ndarray):
            raise no_array(name, "sparse")
        # MATLAB stores whole numbers in the smallest type that holds them, whatever their class.
        if version == "5" and array.dtype.kind in "iuf":
            array = array.astype(CLASSES[classes[name]], copy=False)
        return already_read(name, array)

    return FileContents(lambda: list(classes), find)
