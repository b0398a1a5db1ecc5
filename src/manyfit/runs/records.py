"""Reads and writes `trial.json`: an ended trial, and the notes by which a later call knows it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyfit.runs import files
from manyfit.runs.details import Details
from manyfit.runs.encoding import abridged
from manyfit.runs.spool import Spool
from manyfit.runs.trial import Trial

RECORD = "trial.json"
#: A pattern for the names of all the files that manyfit keeps in a trial's folder.
TRIAL_FILES = r"trial\.json|model\.(keras|h5|weights\.h5)|checkpoint(-\d+)?\.zip|output\.log"
_FIELDS = [
    field.name
    for field in dataclasses.fields(Trial)
    if field.name not in ("directory", "model_path") and not field.name.startswith("_")
]


def write(trial: Trial, notes: Mapping[str, Any], model: bytes | Spool | None = None) -> None:
    """Write a trial's model and then its record, so that a trial which has a record is whole."""
    record = {name: getattr(trial, name) for name in _FIELDS}
    record["params"] = abridged(trial.params)
    record["schedule"] = trial.schedule and [(n, abridged(then)) for n, then in trial.schedule]
    record |= {"model": trial.model_path and trial.model_path.name, "notes": dict(notes)}
    record |= {"attached": dict(trial._attached), "details": vars(trial._details)}
    with files.explaining(trial.directory):
        trial.directory.mkdir(parents=True, exist_ok=True)
    before = [(trial.model_path, model)] if trial.model_path and model is not None else []
    files.write(*before, (trial.directory / RECORD, files.to_json(record)))


def read(folder: Path) -> tuple[Trial, dict[str, Any]]:
    """Return the trial of a folder, and its notes.

    Raises `FileNotFoundError` for a trial that has not ended, and `Damaged`.
    """
    path = os.path.join(folder, RECORD)
    record = files.read_json(path)
    try:
        model = record["model"] and folder / os.path.basename(record["model"])
        fields = {name: record[name] for name in _FIELDS if name in record}
        notes = dict(record["notes"])
        fields["_attached"] = dict(record.get("attached", {}))
        fields["_details"] = Details(**record.get("details") or _details_in(notes, record))
        fields["_monitor"], fields["_mode"] = notes.get("monitor"), notes.get("mode")
        return Trial(**fields, directory=folder, model_path=model), notes
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise files.Damaged(path, f"it is no trial's record ({error})") from None


def _details_in(notes: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a record without `details`, which format 1 allows, tells of them."""
    epochs = max(map(len, record.get("history", {}).values()), default=0)
    call = "build(**trial.params)" if notes.get("needs_code") else None
    return {"first_epoch": notes.get("epoch", epochs) - epochs, "call": call}
