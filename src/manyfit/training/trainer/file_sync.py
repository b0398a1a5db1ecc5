"""Moves a trial's files between the caller's run directory and a worker on another host.

On that host the trial gets a scratch folder. What its callbacks have written comes back ahead of
each checkpoint and of its end, and goes out again when the trial goes on elsewhere.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyfit.cluster.folders import FolderChanges, ScratchFolders, WatchedFolder
from manyfit.cluster.worker_environment import SCRATCH_VARIABLE
from manyfit.runs.records import TRIAL_FILES
from manyfit.scheduler import decisions, events
from manyfit.training.spec import messages

#: The reports ahead of which a trial's files are sent.
_SYNC_POINTS = (messages.Checkpoint, events.Paused, events.Ended)
#: The files that the caller keeps in a trial's folder, and that no worker reads.
_CALLERS_FILES = re.compile(rf"\..*|{TRIAL_FILES}")

#: In a remote worker, the scratch folders of each open trial, by the trial's own folder.
_scratch_folders: dict[Path, ScratchFolders] = {}


@dataclass(frozen=True)
class TrialFiles(events.Report):
    """Changes to a trial's folders. The caller applies them only with the report that follows."""

    changes: Sequence[FolderChanges]

    @classmethod
    def from_earlier_attempts(cls, command: messages.OpenTrial) -> TrialFiles:
        """Collect, in the caller, the files that earlier attempts of the trial have left."""
        files = WatchedFolder(command.directory).changes(skip=_CALLERS_FILES.fullmatch)
        changes = [FolderChanges(str(command.directory), files)] if files else []
        return cls(command.trial, command.attempt, changes)

    def apply(self, folder: Path | None = None) -> None:
        for changes in self.changes:
            changes.apply(folder)


def scratch_path_for(path: str, trial_folder: Path) -> str:
    """Return the folder where a trial writes what is to end up in the caller's folder `path`."""
    if trial_folder not in _scratch_folders or "://" in path:
        return path
    return str(_scratch_folders[trial_folder].path_for(path))


class FileSyncConnection:
    """A remote worker's `Connection`, which sends and receives the trials' files on the side."""

    def __init__(self, connection: messages.Connection) -> None:
        self._connection = connection
        self._arrived: dict[int, TrialFiles] = {}
        self._folders: dict[int, Path] = {}

    def send(self, obj: object) -> None:
        if isinstance(obj, _SYNC_POINTS) and obj.trial in self._folders:
            if changes := _scratch_folders[self._folders[obj.trial]].changes():
                self._connection.send(TrialFiles(obj.trial, obj.attempt, changes))
            if isinstance(obj, events.Ended):
                self._remove_folders(obj.trial)
        self._connection.send(obj)

    def receive(self) -> Any:
        while isinstance(command := self._connection.receive(), TrialFiles):
            self._arrived[command.trial] = command
        if isinstance(command, messages.OpenTrial):
            return replace(command, directory=self._make_folder(command))
        if isinstance(command, decisions.Close):
            self._remove_folders(command.trial)
        return command

    def poll(self) -> bool:
        return self._connection.poll()

    def _make_folder(self, command: messages.OpenTrial) -> Path:
        self._remove_folders(command.trial)
        scratch = ScratchFolders(os.environ[SCRATCH_VARIABLE])
        folder = self._folders[command.trial] = scratch.path_for(str(command.directory))
        _scratch_folders[folder] = scratch
        if files := self._arrived.pop(command.trial, None):
            files.apply(folder)
            scratch.changes()  # The caller has these already.
        return folder

    def _remove_folders(self, trial: int) -> None:
        if folder := self._folders.pop(trial, None):
            _scratch_folders.pop(folder).remove()
