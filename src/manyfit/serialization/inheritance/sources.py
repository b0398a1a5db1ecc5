"""The text of the user's code, which says what a library cannot: what has been done to it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence

from manyfit.serialization.module_origin import file_of


def stamp(users_modules: Mapping[str, object]) -> object:
    """While it stays equal, another search of the text would find the same."""
    return len(sys.modules), len(vars(sys.modules["__main__"])), len(_cells()), users_modules


def of_script() -> tuple[str, ...]:
    """Its file, and the cells of a notebook."""
    return of_module("__main__", None), *_cells()


def of_module(name: str, version: object) -> str:
    return _read(file_of(sys.modules.get(name)), version)


def _cells() -> Sequence[str]:
    cells: Sequence[str] = vars(sys.modules["__main__"]).get("_ih", ())  # IPython's inputs.
    return cells


@functools.cache
def _read(file: str | None, version: object) -> str:
    try:
        with open(file or "", encoding="utf-8", errors="replace") as source:
            return source.read()
    except OSError:
        return ""
