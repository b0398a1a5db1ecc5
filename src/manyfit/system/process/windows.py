"""A child on Windows: a process in a job object, which the system ends with its last handle."""

from __future__ import annotations

import _winapi
import ctypes
import msvcrt
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import wintypes

from manyfit.system.process import progress_counter
from manyfit.system.process.exit import Exit
from manyfit.system.process.link import Link, NativeLink

assert sys.platform == "win32"

_PIPE_SIZE = 1 << 20
_KILL_ON_JOB_CLOSE = 0x2000
_EXTENDED_LIMIT_INFORMATION = 9
_KILLED = 15

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_limits", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_limits_and_peaks", ctypes.c_size_t * 4),
    )


class Child:
    """A child interpreter and the link to it.

    `kill` may be called from any thread; the rest belongs to the thread that owns the child.

    `stdout` and `stderr` are pipes' descriptors, which their reader closes.
    """

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        with ExitStack() as theirs, ExitStack() as ours:

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                read, write = (
                    msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
                    for handle in _winapi.CreatePipe(None, _PIPE_SIZE)
                )
                reader.callback(os.close, read)
                writer.callback(os.close, write)
                return read, write

            self.stdout, stdout = pipe(ours, theirs)
            self.stderr, stderr = pipe(ours, theirs)
            incoming, their_outgoing = pipe(ours, theirs)
            their_incoming, outgoing = pipe(theirs, ours)
            self._counter = progress_counter.create()
            ours.callback(os.close, self._counter)
            theirs.callback(os.close, their_counter := os.dup(self._counter))
            passed = list(
                map(msvcrt.get_osfhandle, (their_incoming, their_outgoing, their_counter))
            )
            for handle in passed:
                os.set_handle_inheritable(handle, True)

            job = _new_job()
            ours.callback(_winapi.CloseHandle, job)
            self._process = subprocess.Popen(
                # A virtual environment's python.exe is a launcher, whose child would miss the job.
                [getattr(sys, "_base_executable", sys.executable), *arguments, *map(str, passed)],
                env={**environment, "__PYVENV_LAUNCHER__": sys.executable},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": passed}),
                # Ctrl-C is then the caller's alone.
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW,
            )
            ours.callback(self._process.kill)
            # This is in time, since the child starts nothing before it has heard from us.
            process = wintypes.HANDLE(int(self._process._handle))  # type: ignore[attr-defined]
            _check(_kernel32.AssignProcessToJobObject(wintypes.HANDLE(job), process))
            ours.pop_all()
        self.link: Link = NativeLink(incoming, outgoing)
        self._job: int | None = job
        self._closing = threading.RLock()

    def kill(self) -> None:
        """End the child and its descendants, without waiting."""
        with self._closing:
            if self._job is not None:
                _kernel32.TerminateJobObject(wintypes.HANDLE(self._job), _KILLED)

    def finish(self, grace: float) -> Exit:
        """Wait until all is gone, killing it after `grace` seconds, and release the link."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self.kill()
        code = self._process.wait()
        with self._closing:
            if self._job is not None:
                _winapi.CloseHandle(self._job)
                self._job = None
        self.link.close()
        return Exit(code, progress_counter=progress_counter.collect(self._counter))


def _new_job() -> int:
    job: int = _check(_kernel32.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    _check(
        _kernel32.SetInformationJobObject(
            wintypes.HANDLE(job),
            _EXTENDED_LIMIT_INFORMATION,
            ctypes.byref(limits),
            ctypes.sizeof(limits),
        )
    )
    return job


def _check(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
