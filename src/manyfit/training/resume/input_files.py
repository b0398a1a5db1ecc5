"""Records the contents of the files that trials read, and finds those that have changed since."""

from __future__ import annotations

import functools
import glob
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any

from manyfit.runs import attachments, files
from manyfit.training.inspection.file_use import FileLog, stamp_of
from manyfit.training.inspection.fingerprints.arrays import sampled_file_digest
from manyfit.training.spec.messages import FileUse, Stamp

#: A call reads so many bytes whole. Past them it samples large files, and takes small ones by size.
_BUDGET = 8 << 30
#: What opening a file counts as, and the size below which sampling would be reading.
_COST_OF_A_FILE, _SMALL = 128 << 10, 1 << 20
_WHOLE, _SAMPLED, _BY_SIZE = "whole", "sampled", "size"
_BLOCK_BYTES = 8 << 20


class InputFiles:
    """Digests files in the background until `close`, into attachments of the run."""

    def __init__(self, run: Path) -> None:
        self._run, self._budget, self._is_closed = run, _BUDGET, False
        self._thread = ThreadPoolExecutor(1, "manyfit-files")
        self._digests: dict[tuple[str, Stamp], tuple[str, str]] = {}
        #: By trial, and under None for all: the names of its records.
        self._records: defaultdict[int | None, list[Future[str | None]]] = defaultdict(list)
        self._read = functools.cache(functools.partial(_read_record, run))

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)

    def add(self, trial: int | None, use: FileUse) -> None:
        if any(use):
            self._records[trial].append(self._thread.submit(self._record, use))

    def add_named(self, texts: Iterable[str]) -> None:
        """Record, for all trials, those of these texts that are the paths of files."""

        def record() -> str | None:
            (log := FileLog()).add_named(texts)
            return self._record(log.take())

        self._records[None].append(self._thread.submit(record))

    def names_for(self, trial: int) -> list[str]:
        """Wait for the trial's records, and return their names."""
        names = (future.result() for future in (*self._records[None], *self._records[trial]))
        return [name for name in names if name]

    def changed(self, names: Iterable[str], named_now: Collection[str]) -> list[str]:
        """Return the paths in these records that hold something else now.

        A file that is gone may have been moved, which is no change. It is looked for under the
        absolute paths that the code has `named_now`.
        """
        records = [self._read(name) for name in dict.fromkeys(names)]
        written = {path for record in records for path in record["written"]}
        read = {(path, *facts) for record in records for path, facts in record["read"].items()}
        changed = set()
        for then, *stamp, method, digest in read:
            path = _moved(then, named_now)
            if os.path.abspath(path) in written or (now := stamp_of(path)) in (None, tuple(stamp)):
                continue
            if now and (now[0] != stamp[0] or self._digest(path, method) != digest):
                changed.add(path)
        listed = {(key, *then) for each in records for key, then in each.get("listed", {}).items()}
        for pattern, *then in listed:
            found = {
                path for path in self._matching(pattern) if os.path.abspath(path) not in written
            }
            if found:  # Else the folder may have been moved.
                changed |= found ^ {path for path in then if os.path.abspath(path) not in written}
        return sorted(changed)

    def _record(self, use: FileUse) -> str | None:
        read = {}
        for path, stamp in use.read.items():
            if self._is_of_the_run(path) or stamp_of(path) != stamp:  # Or it is on another host.
                continue
            if (path, stamp) not in self._digests:
                self._budget -= max(stamp[0], _COST_OF_A_FILE)
                method = (
                    _WHOLE if self._budget >= 0 else _SAMPLED if stamp[0] > _SMALL else _BY_SIZE
                )
                self._digests[path, stamp] = method, self._digest(path, method)
            read[path] = [*stamp, *self._digests[path, stamp]]
        written = sorted(path for path in use.written if not self._is_of_the_run(path))
        if not (read or written):
            return None
        return attachments.attach(
            self._run, {"read": read, "written": written, "listed": self._listings(use)}
        )

    def _listings(self, use: FileUse) -> dict[str, list[str]]:
        """Return the files of each pattern by which a trial has found what it read.

        The code may choose among the files of a whole folder, which counts only if it read all.
        """
        read = set(map(os.path.abspath, use.read))
        listings: dict[str, list[str]] = {}
        matched: set[str] = set()
        for pattern in sorted(use.listed, key=lambda pattern: pattern.endswith(os.sep)):
            found = self._matching(pattern)
            paths = set(map(os.path.abspath, found))
            if paths & read and not (
                pattern.endswith(os.sep) and (paths - read or paths & matched)
            ):
                listings[pattern] = found
                matched |= paths
        return listings

    def _matching(self, pattern: str) -> list[str]:
        paths = glob.glob(pattern + "*" * pattern.endswith(os.sep), recursive=True)
        return sorted(
            path for path in paths if os.path.isfile(path) and not self._is_of_the_run(path)
        )

    def _is_of_the_run(self, path: str) -> bool:
        """Return whether manyfit writes the file. The run's folder may hold the user's too."""
        own = f"{self._run / 'trials'}{os.sep}", str(self._run / "manyfit")
        return os.path.abspath(path).startswith(own)

    def _digest(self, path: str, method: str) -> str:
        if method != _WHOLE:
            return sampled_file_digest(path) if method == _SAMPLED else ""
        checksum = 0
        for block in _blocks_of(path):
            if self._is_closed:
                raise InterruptedError
            checksum = zlib.crc32(block, checksum)
        return f"{checksum:08x}"


def _blocks_of(path: str) -> Iterator[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield from iter(functools.partial(file.read, _BLOCK_BYTES), b"")
    except OSError:  # Whoever reads it will say so.
        return


def _read_record(run: Path, name: str) -> dict[str, Any]:
    try:
        return dict(attachments.read(run, name))
    except (FileNotFoundError, files.Damaged):  # Then its trials resume as those without one do.
        return {"read": {}, "written": {}}


def _moved(path: str, named_now: Collection[str]) -> str:
    """Return where the code would now find a file that it once opened by an absolute path."""
    old = PurePath(path)
    named = [PurePath(each) for each in named_now]
    if not old.is_absolute() or any(old.is_relative_to(each) for each in named):
        return path
    for new in named:
        if new.name in old.parts:
            depth = old.parts[::-1].index(new.name)
            return str(new.joinpath(*old.parts[len(old.parts) - depth :]))
    return path
