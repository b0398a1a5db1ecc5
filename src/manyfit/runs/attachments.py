"""Stores large values that many trials have in common, once each, under their content's hash."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.runs import files

FOLDER = "manyfit-shared"
#: The pattern of the files' names.
NAME = r"[0-9a-f]{24}\.(npy|json|txt)"


def attach(run: Path, value: Any) -> str:
    """Store row positions as npy, a text as it is or a dict as JSON. Return the file's name."""
    if isinstance(value, np.ndarray):
        np.save(stream := io.BytesIO(), value.astype(np.min_scalar_type(value.max())))
        content, suffix = stream.getvalue(), ".npy"
    elif isinstance(value, str):
        content, suffix = value.encode(errors="backslashreplace"), ".txt"
    else:
        content, suffix = files.to_json(value), ".json"
    path = run / FOLDER / (hashlib.sha256(content).hexdigest()[:24] + suffix)
    if not path.exists() or path.stat().st_size != len(content):
        with files.explaining(path.parent):
            path.parent.mkdir(exist_ok=True)
        files.write((path, content))
    return path.name


def read(run: Path, name: str) -> Any:
    """Return the rows or the dict of this name. Raises `FileNotFoundError`, and `Damaged`."""
    path = run / FOLDER / os.path.basename(name)
    if path.suffix != ".npy":
        return files.read_json(path)
    try:
        return np.load(path).astype(np.intp)
    except (EOFError, ValueError) as error:
        raise files.Damaged(path, error) from None
