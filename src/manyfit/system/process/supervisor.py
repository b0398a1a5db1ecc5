"""The first code that a child runs: it ties its life, and its children's, to the caller's.

A task may hold the GIL for good or ignore signals, so no thread beside it can be trusted with
that. On Windows the caller's job object does it. Elsewhere the new interpreter, still bare and
without threads, splits in two:

    caller -- supervisor -- worker -- whatever the task starts

The supervisor only waits. When the worker ends, the caller ends, or the caller sends SIGTERM, it
kills all that is below it and reports how the worker ended.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from manyfit.system.process.link import Link

if sys.platform == "win32":

    def attach(incoming: int, outgoing: int, counter: int) -> Link:
        """Return the link to the caller, from the handles that it passed."""
        import msvcrt

        from manyfit.system.process import progress_counter
        from manyfit.system.process.link import NativeLink

        for handle in (incoming, outgoing, counter):
            os.set_handle_inheritable(handle, False)
        progress_counter.adopt(msvcrt.open_osfhandle(counter, os.O_RDONLY | os.O_NOINHERIT))
        return NativeLink(
            msvcrt.open_osfhandle(incoming, os.O_RDONLY | os.O_NOINHERIT),
            msvcrt.open_osfhandle(outgoing, os.O_WRONLY | os.O_NOINHERIT),
        )

else:
    import ctypes
    import signal
    import time

    _PR_SET_PDEATHSIG = 1
    _PR_SET_CHILD_SUBREAPER = 36
    _CHECK_CALLER_EVERY = 0.25
    # In this time, multiprocessing's resource tracker unlinks what a task's children left behind.
    _GRACE_FOR_ORPHANS = 0.3
    _HAS_SUPERVISOR = "MANYFIT_HAS_SUPERVISOR"

    def attach(caller: int, link: int, report: int, counter: int) -> Link:
        """Split off the supervisor, and return in the worker with its link to the caller."""
        if not os.environ.pop(_HAS_SUPERVISOR, None):
            _split(caller, link, report)

        import socket

        from manyfit.system.process import progress_counter
        from manyfit.system.process.link import NativeLink

        os.set_inheritable(link, False)
        os.set_inheritable(counter, False)
        progress_counter.adopt(counter)
        attached = NativeLink(socket.socket(fileno=link))
        # A forked child must neither answer for the worker nor hide its death by holding the link.
        os.register_at_fork(after_in_child=attached.close)
        os.register_at_fork(after_in_child=lambda: progress_counter.adopt(None))
        return attached

    def _split(caller: int, link: int, report: int) -> None:
        """Fork. The child returns as the worker, and the parent stays here as its supervisor."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, there is no status to wait for.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        supervisor = os.getpid()
        if worker := os.fork():
            os.close(link)
            _supervise(worker, caller, report)

        os.close(report)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor:
            os._exit(1)
        if sys.platform == "darwin":
            # Apple's frameworks refuse to run in a forked process that has not called exec.
            os.execve(sys.executable, sys.orig_argv, {**os.environ, _HAS_SUPERVISOR: "1"})

    def _supervise(worker: int, caller: int, report: int) -> NoReturn:
        """Wait for the worker to end, end its descendants, and report its status to the caller."""

        def on_signal(number: int, frame: FrameType | None) -> None:
            # The caller's end of a pipe would not do: any fork of the caller keeps it open.
            if number == signal.SIGTERM or os.getppid() != caller:
                _send(worker, signal.SIGKILL)

        try:
            signal.signal(signal.SIGTERM, on_signal)
            signal.signal(signal.SIGALRM, on_signal)
            signal.setitimer(signal.ITIMER_REAL, _CHECK_CALLER_EVERY, _CHECK_CALLER_EVERY)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            ended = None
            while ended != worker:  # Orphans are adopted, and have to be reaped as they end.
                ended, status, usage = os.wait4(-1, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM, signal.SIGALRM])
            _end_orphans()
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            os.write(report, f"{os.waitstatus_to_exitcode(status)} {peak}".encode())
        finally:
            # Without Linux's adoption of orphans, the process group is all there is to go by.
            os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(1)

    def _end_orphans() -> None:
        """End all descendants, also those that left the process group: each gets adopted."""
        deadline = time.monotonic() + _GRACE_FOR_ORPHANS
        asked: set[int] = set()
        while _has_children() and (orphans := _children()):
            late = time.monotonic() > deadline
            for orphan in orphans if late else orphans - asked:
                _send(orphan, signal.SIGKILL if late else signal.SIGTERM)
            asked |= orphans
            time.sleep(0.005)

    def _has_children() -> bool:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    def _children() -> set[int]:
        children = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{pid}/stat", "rb") as stat:
                    parent = int(stat.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                continue  # The process ended meanwhile.
            if parent == os.getpid():
                children.add(int(pid))
        return children

    def _send(pid: int, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

    def _prctl(option: int, value: int) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
