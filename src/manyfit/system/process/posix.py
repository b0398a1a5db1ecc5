"""A child on Linux and macOS: the caller's handle on a keeper (see `keeper`)."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from manyfit.system.process import bookmark
from manyfit.system.process.exit import Exit
from manyfit.system.process.link import Link, NativeLink, readable_pipes

assert sys.platform != "win32"

#: The seconds that a keeper gets to end the worker's descendants and to report.
_KEEPER_PATIENCE = 1.0

# A fork by another thread, as `multiprocessing.Manager()` makes, must wait while we hold a child's
# ends of the pipes. It would keep them open, and neither `Popen` nor we would ever see them close.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire,
    after_in_parent=_starting.release,
    after_in_child=_starting.release,
)


class Child:
    """A child interpreter and the link to it.

    `kill` may be called from any thread; the rest belongs to the thread that owns the child.

    `stdout` and `stderr` are pipes' descriptors, which their reader closes.
    """

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        with _starting, ExitStack() as theirs, ExitStack() as ours:

            def pipe() -> tuple[int, int]:
                read, write = os.pipe()
                ours.callback(os.close, read)
                theirs.callback(os.close, write)
                return read, write

            self.stdout, stdout = pipe()
            self.stderr, stderr = pipe()
            self._report, report = pipe()
            near, far = socket.socketpair()
            ours.enter_context(near)
            theirs.enter_context(far)
            self._bookmark = bookmark.create()
            ours.callback(os.close, self._bookmark)
            passed = (far.fileno(), report, self._bookmark)
            self._keeper = subprocess.Popen(
                [sys.executable, *arguments, *map(str, (os.getpid(), *passed))],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=passed,
                # Ctrl-C is then the caller's alone, and a signal to its group spares the keeper.
                start_new_session=True,
            )
            ours.pop_all()
        self.link: Link = NativeLink(near)
        self._reaping = threading.RLock()

    def kill(self) -> None:
        """End the child and its descendants, without waiting."""
        with self._reaping, suppress(ProcessLookupError, PermissionError):
            if self._keeper.returncode is not None:
                return
            if readable_pipes([self._report], 0):  # The keeper is done, or was killed itself.
                os.killpg(self._keeper.pid, signal.SIGKILL)
            else:
                os.kill(self._keeper.pid, signal.SIGTERM)
                os.kill(self._keeper.pid, signal.SIGCONT)

    def finish(self, grace: float) -> Exit:
        """Wait until all is gone, killing it after `grace` seconds, and release the link."""
        if not readable_pipes([self._report], grace):
            self.kill()
        report = b""
        if readable_pipes([self._report], _KEEPER_PATIENCE):
            report = os.read(self._report, 64)
        with self._reaping:
            # The keeper may have failed to. Until it is reaped, its id names no other group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            code = self._keeper.wait()
        os.close(self._report)
        self.link.close()
        status = Exit(*map(int, report.split())) if report else Exit(code)
        return status._replace(bookmark=bookmark.collect(self._bookmark))
