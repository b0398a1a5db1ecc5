"""Takes a trial to a host that cannot see its run's directory."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.runs import attachments
from manyfit.runs.trial import Trial

_FOLDER = Path("trials", "carried")


class Carried:
    """Pickles as the trial, with copies of its model and its attachments where it arrives."""

    def __init__(self, trial: Trial) -> None:
        shared = [Path(attachments.FOLDER, os.path.basename(n)) for n in trial._attached.values()]
        paths = {name: trial._run / name for name in shared}
        if trial.model_path is not None:
            paths[_FOLDER / trial.model_path.name] = trial.model_path
        self._trial, self._contents = trial, dict[str, Any]()
        for name, path in paths.items():
            with contextlib.suppress(OSError):  # Then whoever needs the file says that it is gone.
                # As an array, it travels to each host once, however many trials take it.
                self._contents[name.as_posix()] = np.fromfile(path, np.uint8)

    def __reduce__(self) -> Any:
        return _unpacked, (self._trial, self._contents)


def _unpacked(trial: Trial, contents: dict[str, Any]) -> Trial:
    run = Path(tempfile.mkdtemp(prefix="manyfit-"))
    model_path = trial.model_path and run / _FOLDER / trial.model_path.name
    copy = replace(trial, directory=run / _FOLDER, model_path=model_path)
    weakref.finalize(copy, shutil.rmtree, run, ignore_errors=True)
    for name, content in contents.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        content.tofile(run / name)
    return copy
