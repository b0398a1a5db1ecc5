"""Held trials depend on each other, so their checkpoints are committed as a set: a mark."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyfit.runs import checkpoint, files

_FILE = "manyfit-mark.json"


@dataclass(frozen=True)
class GenerationCommit:
    #: It is in the names of the checkpoints' files. 0 before the first.
    number: int = 0
    note: dict[str, Any] | None = None
    #: The keys of the trials that had ended.
    ended: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, run: Path) -> GenerationCommit:
        try:
            return cls(**files.read_json(run / _FILE))
        except FileNotFoundError:
            return cls()
        except files.Damaged as error:
            warnings.warn(f"{error} The population starts again.", RuntimeWarning, stacklevel=1)
            return cls()

    def commit(self, run: Path, content: bytes, folders: Iterable[Path]) -> None:
        """Once its checkpoints are written. Until then, those of the last one count."""
        files.write((run / _FILE, content))
        for path in (path for folder in folders for path in folder.glob("checkpoint-*.zip")):
            is_marked = path.stem.removeprefix("checkpoint-").isdigit()
            if is_marked and path.name != checkpoint.file_name(self.number):
                path.unlink()
