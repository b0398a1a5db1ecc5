"""Stores large values that many trials have in common, once each, under their content's hash."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.runs import files

_FOLDER = "manyfit-shared"


def attach(run: Path, value: Any) -> str:
    """Store row positions as an npy file or a dict as JSON, and return the file's name."""
    if isinstance(value, np.ndarray):
        np.save(stream := io.BytesIO(), value.astype(np.min_scalar_type(value.max())))
        content, suffix = stream.getvalue(), ".npy"
    else:
        content, suffix = files.to_json(value), ".json"
    path = run / _FOLDER / (hashlib.sha256(content).hexdigest()[:24] + suffix)
    if not path.exists() or path.stat().st_size != len(content):
        with files.explaining(path.parent):
            path.parent.mkdir(exist_ok=True)
        files.write((path, content))
    return path.name


def read(run: Path, name: str) -> Any:
    """Return what was attached under this name. Raises `FileNotFoundError`, and `Damaged`."""
    path = run / _FOLDER / os.path.basename(name)
    if path.suffix != ".npy":
        return files.read_json(path)
    try:
        return np.load(path).astype(np.intp)
    except (EOFError, ValueError) as error:
        raise files.Damaged(path, error) from None
