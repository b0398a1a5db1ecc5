"""Gives a trial callbacks of its own, which write to files of their own."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from typing import Any

from manyfit.runs.logs import TRIAL_LOG
from manyfit.runs.records import RECORD
from manyfit.training.compat.keras_api import keras
from manyfit.training.spec import nest
from manyfit.training.trainer import file_sync
from manyfit.training.trainer.saving import MODEL_FILES


def copies_of(callbacks: list[Any]) -> list[Any]:
    """Copy the callbacks, which with `processes=0` are the caller's own objects."""
    copies = []
    for callback in callbacks:
        try:
            copies.append(copy.deepcopy(callback))
        except (TypeError, RuntimeError):  # It holds a lock, a file or the like.
            copies.append(copy.copy(callback))
    return copies


def as_list(callbacks: Any) -> list[Any]:
    is_container = isinstance(callbacks, keras.callbacks.CallbackList)
    found = list(callbacks.callbacks) if is_container else nest.leaves(callbacks)
    for callback in found:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(f"`callbacks` must hold Keras callbacks, but has {callback!r}.")
    return found


def give_own_files(callbacks: list[Any], folder: Path) -> None:
    """Keep trials that were given one path from overwriting each other's files."""
    known = keras.callbacks
    for callback in callbacks:
        for kind, attribute in ((known.ModelCheckpoint, "filepath"), (known.CSVLogger, "filename")):
            if isinstance(callback, kind):
                setattr(callback, attribute, _inside(folder, Path(getattr(callback, attribute))))
        if isinstance(callback, known.TensorBoard):
            callback.log_dir = file_sync.scratch_path_for(
                f"{callback.log_dir}/{folder.name}", folder
            )
        if isinstance(callback, known.BackupAndRestore):
            for attribute, path in vars(callback).items():
                if attribute.endswith("_path") and isinstance(path, str):
                    vars(callback)[attribute] = str(folder / "backup" / Path(path).name)
            callback.backup_dir = str(folder / "backup")


def _inside(folder: Path, path: Path) -> str:
    """Move a path into a folder, whole, since `best/model.keras` is not `last/model.keras`."""
    with contextlib.suppress(ValueError):
        path = path.relative_to(Path.cwd())
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    if parts[0] in (RECORD, TRIAL_LOG, *MODEL_FILES):
        parts[0] = f"callback-{parts[0]}"
    moved = folder.joinpath(*parts)
    if "{" not in str(moved.parent):  # Else it is a pattern, whose folders Keras makes.
        moved.parent.mkdir(parents=True, exist_ok=True)
    return str(moved)
