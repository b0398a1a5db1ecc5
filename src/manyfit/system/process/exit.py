"""Tells whether a process has ended, and how."""

from __future__ import annotations

import signal
import sys
from typing import NamedTuple

#: How many seconds the system's figure for the start of a process may be off.
_CLOCK_ERROR = 5.0
# Windows has no signals: these statuses mean the same as the signals beside them.
_WINDOWS_STATUS = {
    0xC0000005: "SIGSEGV",  # access violation
    0xC00000FD: "SIGSEGV",  # stack overflow
    0xC000001D: "SIGILL",
    0xC0000409: "SIGABRT",
    signal.SIGTERM: "SIGTERM",  # what `os.kill` and psutil leave
}


class Exit(NamedTuple):
    """The status of a process that has ended."""

    code: int
    """The exit code, as in `subprocess.Popen.returncode`."""
    peak_memory: int | None = None
    """The most that the process held, in bytes, where the system tells."""
    progress_counter: int = 0
    """The last number that the process gave to its progress counter."""

    @property
    def signal(self) -> str | None:
        """The name of the signal that ended the process, or None if it exited."""
        if sys.platform == "win32":
            return _WINDOWS_STATUS.get(self.code)
        if self.code >= 0:
            return None
        try:
            return signal.Signals(-self.code).name
        except ValueError:
            return f"signal {-self.code}"

    @property
    def killed(self) -> bool:
        """True if the end came from outside, and so says nothing about the code that ran."""
        return self.signal in ("SIGKILL", "SIGTERM")


def is_running(pid: int, since: float) -> bool:
    """Tell whether the process that had this id at the time `since` still runs. Ids are reused."""
    import psutil

    try:
        process = psutil.Process(pid)
        is_same = process.create_time() < since + _CLOCK_ERROR
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
