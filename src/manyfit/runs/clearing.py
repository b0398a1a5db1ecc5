"""Removes the files that manyfit has written in a run directory, and no others."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from manyfit.runs import attachments, files, records
from manyfit.runs.trial import overwritten_at

_OF_THE_RUN = r"manyfit-(mark\.json|lineage\.json|journal\.jsonl|workers\.log)"
#: Keras's `BackupAndRestore` would give the next trial of the same name these weights.
_OF_A_BACKUP = r"(latest\.weights\.h5|training_metadata\.json)(\.bkp)?"
_OF_A_KERAS_2_BACKUP = r"checkpoint|ckpt-\d+\..+"


def clear(run: Path, trials: Iterable[Path]) -> None:
    """Remove all but the manifest. If this is cut short, what is left is still a run."""
    overwritten_at[run.resolve()] = time.perf_counter()
    _remove(run, _OF_THE_RUN)
    for folder in trials:
        _remove(folder / "backup" / "chief", _OF_A_KERAS_2_BACKUP)
        _remove(folder / "backup", _OF_A_BACKUP)
        _remove(folder, records.TRIAL_FILES)
    _remove(run / attachments.FOLDER, attachments.NAME)


def _remove(folder: Path, names: str) -> None:
    """Remove the files of these names and their drafts, and then the folder if it is empty."""
    pattern = re.compile(rf"{names}|\.({names})\.partial")
    # In this order a trial's record goes before its model.
    for path in sorted(folder.glob("*"), reverse=True):
        if pattern.fullmatch(path.name) and not path.is_dir():
            files.remove(path)
    with contextlib.suppress(OSError):
        folder.rmdir()
