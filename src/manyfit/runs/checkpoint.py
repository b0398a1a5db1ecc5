"""A checkpoint's file: a zip archive of JSON and raw arrays, whose checksums show any damage."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyfit.runs import files

_ABOUT, _STATE, _ARRAYS = "about.json", "state.json", "arrays.bin"


def file_name(commit: int | None = None) -> str:
    """Return a checkpoint's file name. `commit` numbers a set that a population commits at once."""
    return "checkpoint.zip" if commit is None else f"checkpoint-{commit}.zip"


def write(path: Path, about: Mapping[str, Any], state: bytes, arrays: bytes) -> None:
    with files.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_ABOUT, files.to_json(dict(about)))
        archive.writestr(_STATE, state)
        archive.writestr(_ARRAYS, arrays)


def read_about(path: Path) -> dict[str, Any]:
    (content,) = _read(path, _ABOUT)
    return files.from_json(content, path)


def read_state(path: Path) -> tuple[bytes, bytes]:
    state, arrays = _read(path, _STATE, _ARRAYS)
    return state, arrays


def _read(path: Path, *members: str) -> list[bytes]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return [archive.read(member) for member in members]
        except (zipfile.BadZipFile, KeyError, EOFError, OSError, RuntimeError, ValueError) as error:
            raise files.Damaged(path, error) from None
