"""Brings the files that a remote worker writes back to the caller's folders.

The worker writes to a scratch folder that stands in for a folder of the caller, and only what has
changed there is sent. The agent does that for working directories, and `trainer.file_sync` for the
folders of trials.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class FileChange(NamedTuple):
    #: This many bytes stay, and `data` follows them. So a growing log is not sent whole each time.
    kept: int
    data: bytes


class FolderChanges(NamedTuple):
    #: The folder's path on the caller's host.
    folder: str
    #: By relative path; None for a file that was removed.
    files: Mapping[str, FileChange | None]

    def apply(self, folder: Path | None = None) -> None:
        """Write the changes to `folder`, or else to the caller's folder."""
        for name, change in self.files.items():
            apply_change(Path(folder or self.folder, name), change)


class _FileState(NamedTuple):
    modified: int
    size: int
    checksum: int


class WatchedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen: dict[str, _FileState] = {}

    def changes(
        self, skip: Callable[[str], object] = lambda name: False
    ) -> dict[str, FileChange | None]:
        """Return what has changed since the last call, as in `FolderChanges.files`."""
        names = {
            Path(parent, file).relative_to(self.path).as_posix()
            for parent, _, files in os.walk(self.path)
            for file in files
        }
        found: dict[str, FileChange | None] = dict.fromkeys(self._seen.keys() - names)
        for name in found:
            del self._seen[name]
        for name in names:
            with suppress(OSError):  # A temporary file, which is gone again.
                if not skip(name) and (change := self._change_of(name)):
                    found[name] = change
        return found

    def _change_of(self, name: str) -> FileChange | None:
        path, seen = self.path / name, self._seen.get(name)
        status = path.stat()
        if not path.is_file() or (seen and seen[:2] == (status.st_mtime_ns, status.st_size)):
            return None
        data = path.read_bytes()
        self._seen[name] = _FileState(status.st_mtime_ns, len(data), zlib.crc32(data))
        if seen and len(data) > seen.size and zlib.crc32(data[: seen.size]) == seen.checksum:
            return FileChange(seen.size, data[seen.size :])
        return FileChange(0, data)


class ScratchFolders:
    """Folders on a remote host, each of which stands in for a folder of the caller."""

    def __init__(self, parent: str | Path) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="folders-", dir=parent)).resolve()
        self._folders: dict[str, WatchedFolder] = {}

    def path_for(self, folder: str) -> Path:
        """Return the scratch folder for a folder of the caller. Both have the same name."""
        if folder not in self._folders:
            path = self._root / str(len(self._folders)) / Path(folder).name
            path.mkdir(parents=True)
            self._folders[folder] = WatchedFolder(path)
        return self._folders[folder].path

    def changes(self) -> list[FolderChanges]:
        """Return what was written to the scratch folders since the last call."""
        found = (FolderChanges(name, folder.changes()) for name, folder in self._folders.items())
        return [changes for changes in found if changes.files]

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def apply_change(path: Path, change: FileChange | None) -> None:
    if change is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if change.kept:
        with open(path, "ab") as file:
            file.write(change.data)
    else:
        partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        partial.write_bytes(change.data)
        os.replace(partial, path)
