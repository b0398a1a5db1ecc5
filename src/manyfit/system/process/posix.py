"""A child on Linux and macOS: the caller's handle on a supervisor (see `supervisor`)."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from manyfit.system.process import progress_counter
from manyfit.system.process.exit import Exit
from manyfit.system.process.link import Link, NativeLink, readable_pipes

assert sys.platform != "win32"

#: The seconds that a supervisor gets to end the worker's descendants and to report.
_SUPERVISOR_TIMEOUT = 1.0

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
            self._counter = progress_counter.create()
            ours.callback(os.close, self._counter)
            passed = (far.fileno(), report, self._counter)
            self._supervisor = subprocess.Popen(
                [sys.executable, *arguments, *map(str, (os.getpid(), *passed))],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=passed,
                # Then Ctrl-C, or any signal to the caller's group, spares the supervisor.
                start_new_session=True,
            )
            ours.pop_all()
        self.link: Link = NativeLink(near)
        self._reaping = threading.RLock()

    def kill(self) -> None:
        """End the child and its descendants, without waiting."""
        with self._reaping, suppress(ProcessLookupError, PermissionError):
            if self._supervisor.returncode is not None:
                return
            if readable_pipes([self._report], 0):  # The supervisor is done, or was killed itself.
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            else:
                os.kill(self._supervisor.pid, signal.SIGTERM)
                os.kill(self._supervisor.pid, signal.SIGCONT)

    def finish(self, grace: float) -> Exit:
        """Wait until all is gone, killing it after `grace` seconds, and release the link."""
        if not readable_pipes([self._report], grace):
            self.kill()
        report = b""
        if readable_pipes([self._report], _SUPERVISOR_TIMEOUT):
            report = os.read(self._report, 64)
        with self._reaping:
            # The supervisor may have failed to. Until it is reaped, its id names no other group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            code = self._supervisor.wait()
        os.close(self._report)
        self.link.close()
        status = Exit(*map(int, report.split())) if report else Exit(code)
        return status._replace(progress_counter=progress_counter.collect(self._counter))
