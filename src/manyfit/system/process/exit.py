"""How a process ended."""

from __future__ import annotations

import signal
import sys
from typing import NamedTuple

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
    bookmark: int = 0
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
