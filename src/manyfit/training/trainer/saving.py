"""Turns a trained model into the content of a file, which only the coordinator puts in place."""

from __future__ import annotations

import errno
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from manyfit.runs import checkpoint, files
from manyfit.runs.framework import without_tensorflow
from manyfit.runs.spool import Spool
from manyfit.serialization import CannotTravel, serialize_model_without_weights
from manyfit.training.compat.global_state import remembering_what_saving_skips
from manyfit.training.compat.keras_api import IS_KERAS_2, has_call, keras
from manyfit.training.compat.structure import structure_of
from manyfit.training.spec.messages import SavedModel

# Keras 2 writes HDF5 whatever the name, and Keras 3 refuses HDF5 under the name `.keras`.
_WHOLE = "model.h5" if IS_KERAS_2 else "model.keras"
_WEIGHTS = "model.weights.h5"
MODEL_FILES = (_WHOLE, _WEIGHTS, checkpoint.file_name())
_SCRATCH = ".saving-"


def save(model: Any, scratch: Path) -> SavedModel:
    """Return the whole model as it is saved or, where Keras cannot describe it, its weights."""
    model.built = model.built or not has_call(model)  # Keras marks a model as built in its `call`.
    try:  # Beside the run, since the system's temporary folder may be small or in memory.
        for left_by_a_kill in scratch.glob(f"{_SCRATCH}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        name, content, needs_code = _save_in(model, scratch)
    except (OSError, RuntimeError):  # The disk is full, or on another host: no fault of the trial.
        name, content, needs_code = _save_in(model, None)
    try:
        skeleton = serialize_model_without_weights(model) if needs_code else None
    except CannotTravel:  # Then `load_model` is Keras's own, which says what it needs.
        skeleton = None
    return SavedModel(name, content, needs_code, skeleton, structure_of(model))


def build_config_of(model: Any) -> Any:
    """Return what builds a fresh model as this one is, without a framework's types."""
    config = None if IS_KERAS_2 else model.get_build_config()
    return files.from_json(files.to_json({"config": config}), "")["config"]


def _save_in(model: Any, scratch: Path | None) -> tuple[str, Spool, bool]:
    """Return the file's name and content, and whether loading it needs the user's code."""
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=scratch) as folder,
        without_tensorflow(),
        remembering_what_saving_skips(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Warnings are about loading, which the skeleton sees to.
        path = Path(folder, _WHOLE)
        try:
            model.save(str(path))
            needs_code = IS_KERAS_2 or _names_users_code(keras.saving.serialize_keras_object(model))
        except Exception as error:  # Training never calls `get_config`, so it may raise anything.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            path, needs_code = Path(folder, _WEIGHTS), True
            model.save_weights(str(path))
        with path.open("rb") as file:
            return path.name, Spool.of_file(file), needs_code


def _names_users_code(config: Any) -> bool:
    """Tell whether a config refers to a lambda, or to a module other than Keras's."""
    if isinstance(config, list | tuple):
        return any(map(_names_users_code, config))
    if not isinstance(config, dict):
        return False
    is_foreign = "module" in config and str(config["module"]).partition(".")[0] != "keras"
    is_lambda = config.get("class_name") in ("__lambda__", "Lambda")
    return is_foreign or is_lambda or any(map(_names_users_code, config.values()))
