"""Gets a rank's last output to the user before the launcher ends all ranks."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time

#: A launcher that has not read the output in so many seconds will not.
_TIMEOUT = 5.0


def flush_to_launcher(text: str = "") -> None:
    """Write `text` to stderr, and wait until the launcher has taken all of this rank's output.

    The launcher reads output from pipes, and an abort from a socket, in any order. What it has
    not read when it ends the job is lost.
    """
    deadline = time.monotonic() + _TIMEOUT
    for descriptor, stream, last in ((2, sys.stderr, text), (1, sys.stdout, "")):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The script has closed it.
            stream.write(last)
            stream.flush()
            while _has_unread(descriptor) and time.monotonic() < deadline:
                time.sleep(0.01)


def _has_unread(descriptor: int) -> bool:
    if sys.platform == "win32" or not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return False
    import fcntl
    import termios

    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
