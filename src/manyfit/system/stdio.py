"""Flushes the buffer behind C's `printf`, which Python's `flush` does not reach."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any


def flush_c_stdout() -> None:
    if found := _stdout():
        fflush, stream = found
        fflush(stream)


@functools.cache
def _stdout() -> tuple[Any, ctypes.c_void_p] | None:
    """Find C's `fflush` and `stdout`. `fflush(NULL)` would wait for any thread that is reading."""
    try:
        if sys.platform == "win32":
            library = ctypes.CDLL("ucrtbase")
            standard_stream = library["__acrt_iob_func"]
            standard_stream.restype = ctypes.c_void_p
            return library.fflush, ctypes.c_void_p(standard_stream(1))
        library = ctypes.CDLL(None)
        name = "__stdoutp" if sys.platform == "darwin" else "stdout"
        return library.fflush, ctypes.c_void_p.in_dll(library, name)
    except (OSError, AttributeError, ValueError):
        return None
