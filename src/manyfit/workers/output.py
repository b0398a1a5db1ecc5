"""Forwards what a worker prints: to the caller's streams in whole lines, or to the logs of a run.

It reads the worker's descriptors, so it also gets what C libraries and grandchildren write.
"""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from manyfit.system.process.link import readable_pipes
from manyfit.workers.output_marks import MARK
from manyfit.workers.screen import Writer

# No pipe holds more, so one read takes all that was written before it.
_PIPE_CAPACITY = 1 << 20
#: A line without an end is forwarded at this length, so that it cannot fill the caller's memory.
_LONGEST_LINE = 1 << 26
#: The bytes kept of diverted output whose logs are not known yet, and may never be.
_MOST_HELD = 1 << 20
#: The bytes of stderr that a `WorkerDied` quotes: enough for a crash's stack.
_STDERR_TAIL = 2000
#: How often the forwarding thread looks whether it is to end, while its pipes stay open.
_CLOSE_CHECK_SECONDS = 0.5
#: Python lists the extension modules after a crash's stack. A framework's would fill the tail.
_EXTENSION_MODULES = re.compile(rb"(?<=\nExtension modules:).*")


class Logs(Protocol):
    """The logs of a run's trials. The threads of several workers write to them."""

    def write(self, trial: int | None, stream: str, data: bytes) -> None: ...
    def warn(self, trial: int | None, gist: str, place: str) -> None: ...


class Sink(Protocol):
    """Takes the output of one worker."""

    def feed(self, name: str, data: bytes) -> None:
        """Take more of "stdout" or "stderr", which may be cut anywhere."""

    def finish_lines(self) -> None:
        """End the unfinished lines, since a task or the worker has ended."""


# By process id, since a fork of the caller has none of its threads.
_forwarders: dict[int, set[Forwarder]] = {}
_logs: dict[str, Logs] = {}


@contextmanager
def receiving(logs: Logs) -> Iterator[str]:
    """Yield the key by which workers send their output to `logs`: see `output_marks`."""
    key = os.urandom(8).hex()
    _logs[key] = logs
    try:
        yield key
    finally:
        for forwarder in list(_forwarders.get(os.getpid(), ())):
            forwarder.drain()
        del _logs[key]


class Printer:
    """The `Sink` for one worker, here or on another host. For one thread at a time."""

    def __init__(self) -> None:
        self._streams = {name: _Stream(name) for name in ("stdout", "stderr")}

    def feed(self, name: str, data: bytes) -> None:
        self._streams[name].feed(data)

    def finish_lines(self) -> None:
        for stream in self._streams.values():
            stream.finish_line()


class _Stream:
    def __init__(self, name: str) -> None:
        self._name, self._screen = name, Writer(name)
        self._unfinished = bytearray()
        self._is_diverted = False
        #: What was diverted before the worker knew where to.
        self._held = b""
        self._logs: Logs | None = None
        self._trial: int | None = None

    def feed(self, data: bytes) -> None:
        # A carriage return ends a line too, or progress bars would show only when complete.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._route(bytes(self._unfinished) + data[:end])
            self._unfinished.clear()
        self._unfinished += data[end:]
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish_line()

    def finish_line(self) -> None:
        if self._unfinished or self._screen.bar:
            self.feed(b"\n")

    def _route(self, lines: bytes) -> None:
        start = 0
        for mark in MARK.finditer(lines):
            self._deliver(lines[start : mark.start()])
            start = mark.end() if self._apply_mark(mark[1]) else mark.start()
        self._deliver(lines[start:])

    def _apply_mark(self, mark: bytes) -> bool:
        """Act on a mark, and return False if it only looks like one."""
        try:
            fields = json.loads(mark)
        except ValueError:
            return False
        match fields:
            case ["begin" | "end" as edge]:
                self._is_diverted, self._logs, self._held = edge == "begin", None, b""
            case ["trial", str(key), int() | None as trial] if self._is_diverted:
                self._logs, self._trial = _logs.get(key, self._logs), trial
                held, self._held = self._held, b""
                self._deliver(held)
            case ["warning", str(gist), str(place)] if self._is_diverted:
                if self._logs is not None:
                    self._logs.warn(self._trial, gist, place)
            case _:
                return False
        return True

    def _deliver(self, data: bytes) -> None:
        if not data:
            return
        if self._logs is not None:
            self._logs.write(self._trial, self._name, data)
        elif self._is_diverted:
            self._held = (self._held + data)[-_MOST_HELD:]
        else:
            self._screen.write(data.decode(errors="backslashreplace"))


class Forwarder:
    """Owns the two pipes, and a thread that empties them into `sink`."""

    def __init__(self, stdout: int, stderr: int, sink: Sink | None = None) -> None:
        self._sink = Printer() if sink is None else sink
        self._names = {stdout: "stdout", stderr: "stderr"}
        self._open = [stdout, stderr]
        self._recent_errors = b""
        self._reading = threading.Lock()
        self._has_read = False
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="manyfit-output", daemon=True)
        self._thread.start()
        _forwarders.setdefault(os.getpid(), set()).add(self)

    def drain(self) -> None:
        """Forward the whole lines that were written so far."""
        with self._reading:
            self._read()

    def catch_up(self) -> None:
        """Forward all that was written so far: a task's output comes before its result."""
        with self._reading:
            self._read()
            if self._has_read:
                self._sink.finish_lines()
                self._recent_errors, self._has_read = b"", False

    def close(self) -> str:
        """Forward the rest, and return the end of what went to stderr since the last catch-up."""
        self._closing = True
        self._thread.join()
        _forwarders.get(os.getpid(), set()).discard(self)
        with self._reading:
            self._read()
            self._sink.finish_lines()
            self._open = []
        for pipe in self._names:
            os.close(pipe)
        return self._recent_errors.decode(errors="backslashreplace")

    def _run(self) -> None:
        # The pipes normally end with the worker, but a process that escaped may hold them open.
        while (pipes := self._open) and not self._closing:
            if readable_pipes(pipes, timeout=_CLOSE_CHECK_SECONDS):
                self.drain()

    def _read(self) -> None:
        for pipe in readable_pipes(self._open, timeout=0):
            data, self._has_read = os.read(pipe, _PIPE_CAPACITY), True
            if not data:
                self._open = [other for other in self._open if other != pipe]
            if self._names[pipe] == "stderr":
                errors = MARK.sub(b"", self._recent_errors + data)
                self._recent_errors = _EXTENSION_MODULES.sub(b" ...", errors)[-_STDERR_TAIL:]
            self._sink.feed(self._names[pipe], data)
