"""Keeps what workers print: each trial's output in its folder, and the rest in one file."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from manyfit.runs.text import printable
from manyfit.workers import output, screen

TRIAL_LOG = "output.log"
WORKERS_LOG = "manyfit-workers.log"
# A warning that holds a parameter's value is another one in each of a thousand trials.
_MOST_WARNINGS = 20


@contextlib.contextmanager
def capturing(directory: Path, folder_of: Callable[[int], Path], *, tells: bool) -> Iterator[str]:
    """Write workers' output to the logs during the block, and yield the key that addresses them.

    With `tells`, the user learns at the end where a trial's `print` has gone.
    """
    logs = _Logs(directory, folder_of)
    with output.receiving(logs) as key:
        yield key
    if tells and logs.first_printed:
        path = printable(str(logs.first_printed))
        screen.show("stdout", f"What a trial printed is in its folder, as in {path}\n")


class _Logs:
    def __init__(self, directory: Path, folder_of: Callable[[int], Path]) -> None:
        self._directory, self._folder_of = directory, folder_of
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self.first_printed: Path | None = None

    def write(self, trial: int | None, stream: str, data: bytes) -> None:
        """Append output to its log, or drop it on a full disk.

        The file is opened each time, since thousands of trials may be under way.
        """
        path = self._path(trial)
        with contextlib.suppress(OSError), path.open("ab") as file:
            file.write(data)
            if trial is not None and stream == "stdout":
                self.first_printed = self.first_printed or path

    def warn(self, trial: int | None, gist: str, place: str) -> None:
        with self._lock:
            if gist in self._warned or len(self._warned) > _MOST_WARNINGS:
                return
            self._warned.add(gist)
            text = f"{place}: {gist} (first in trial {self._path(trial).parent.name})"
            if len(self._warned) > _MOST_WARNINGS:
                text = f"Further warnings are only in each trial's {TRIAL_LOG}."
        screen.show("stderr", "".join(f"{printable(line)}\n" for line in text.splitlines()))

    def _path(self, trial: int | None) -> Path:
        if trial is None:
            return self._directory / WORKERS_LOG
        return self._folder_of(trial) / TRIAL_LOG
