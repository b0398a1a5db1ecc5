"""A trial's files, between the caller's run directory and a worker on another host.

There the trial gets a scratch folder. What its callbacks have written comes back ahead of each
checkpoint and of its end, and goes out again when the trial goes on elsewhere.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from manyfit.cluster import folders
from manyfit.cluster.worker_environment import SCRATCH_VARIABLE
from manyfit.scheduler import decisions, events
from manyfit.training.spec import messages

_MILESTONES = (messages.Checkpoint, events.Paused, events.Ended)
#: What the caller keeps in a trial's folder, and no worker reads.
_OF_THE_RUN = re.compile(
    r"\..*|trial\.json|output\.log|model\.(keras|h5|weights\.h5)|checkpoint(-\d+)?\.zip"
)

#: In a remote worker, by a trial's scratch folder: the stand-in for each of the caller's folders.
_stand_ins: dict[Path, dict[str, folders.Folder]] = {}


@dataclass(frozen=True)
class TrialFiles(events.Report):
    #: As the caller names it.
    folder: str
    changes: folders.Changes

    @classmethod
    def for_(cls, order: messages.OpenTrial) -> TrialFiles:
        """In the caller: what earlier attempts have left."""
        changes = folders.Folder(order.directory).changes(skip=_OF_THE_RUN.fullmatch)
        return cls(order.trial, order.attempt, str(order.directory), changes)

    def unpack(self, folder: Path | None = None) -> None:
        for name, change in self.changes.items():
            folders.apply(Path(folder or self.folder, PurePosixPath(name)), change)


def stand_in_for(path: str, trial_folder: Path) -> str:
    """Where a trial writes what is to end up in the caller's folder `path`."""
    if trial_folder not in _stand_ins or "://" in path:
        return path
    known = _stand_ins[trial_folder]
    new = folders.Folder(trial_folder.with_name(f"{trial_folder.name}.{len(known)}"))
    return str(known.setdefault(path, new).path)


class FileSyncConnection:
    """The line of a remote worker."""

    def __init__(self, line: messages.Connection) -> None:
        self._line = line
        self._arrived: dict[int, TrialFiles] = {}
        self._folders: dict[int, Path] = {}

    def send(self, obj: object) -> None:
        if isinstance(obj, _MILESTONES) and obj.trial in self._folders:
            for path, folder in _stand_ins[self._folders[obj.trial]].items():
                if changes := folder.changes():
                    self._line.send(TrialFiles(obj.trial, obj.attempt, path, changes))
            if isinstance(obj, events.Ended):
                self._clear(obj.trial)
        self._line.send(obj)

    def receive(self) -> Any:
        while isinstance(command := self._line.receive(), TrialFiles):
            self._arrived[command.trial] = command
        if isinstance(command, messages.OpenTrial):
            return replace(command, directory=self._move_in(command))
        if isinstance(command, decisions.Close):
            self._clear(command.trial)
        return command

    def poll(self) -> bool:
        return self._line.poll()

    def _move_in(self, order: messages.OpenTrial) -> Path:
        self._clear(order.trial)
        scratch = tempfile.mkdtemp(prefix="trial-", dir=os.environ[SCRATCH_VARIABLE])
        folder = folders.Folder(Path(scratch, order.directory.name))
        folder.path.mkdir()
        if luggage := self._arrived.pop(order.trial, None):
            luggage.unpack(folder.path)
            folder.changes()
        self._folders[order.trial] = folder.path
        _stand_ins[folder.path] = {str(order.directory): folder}
        return folder.path

    def _clear(self, trial: int) -> None:
        if folder := self._folders.pop(trial, None):
            del _stand_ins[folder]
            shutil.rmtree(folder.parent, ignore_errors=True)
