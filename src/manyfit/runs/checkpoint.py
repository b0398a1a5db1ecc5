"""A checkpoint's file: a zip archive of JSON and raw arrays, whose checksums show any damage."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from manyfit.runs import files
from manyfit.runs.spool import Spool

_ABOUT, _STATE, _ARRAYS = "about.json", "state.json", "arrays.bin"


def file_name(commit: int | None = None) -> str:
    """Return a checkpoint's file name. `commit` numbers a set that a population commits at once."""
    return "checkpoint.zip" if commit is None else f"checkpoint-{commit}.zip"


def write(path: Path, about: Mapping[str, Any], state: bytes, arrays: Spool) -> None:
    with files.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_ABOUT, files.to_json(dict(about)))
        archive.writestr(_STATE, state)
        entry = zipfile.ZipInfo(_ARRAYS, archive.getinfo(_STATE).date_time)
        entry.file_size = len(arrays)  # It decides whether the entry may pass 2 GB.
        with archive.open(entry, "w") as member:
            member.writelines(arrays)


def read_about(path: Path) -> dict[str, Any]:
    with _reading(path) as archive:
        content = archive.read(_ABOUT)
    return files.from_json(content, path)


def read_state(path: Path) -> tuple[bytes, Spool]:
    with _reading(path) as archive, archive.open(_ARRAYS) as arrays:
        return archive.read(_STATE), Spool.of_file(arrays)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except (zipfile.BadZipFile, KeyError, EOFError, OSError, RuntimeError, ValueError) as error:
            raise files.Damaged(path, error) from None
