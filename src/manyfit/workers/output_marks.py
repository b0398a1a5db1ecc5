"""Marks in a worker's stdout and stderr, which tell the caller whose output follows.

They travel in the streams themselves, so they keep their place among what C libraries and
grandchildren write, and need no file system in common with the caller.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from manyfit.system.stdio import flush_c_stdout
from manyfit.workers import patches

#: A mark holds one JSON list: ["begin"], ["trial", key, number], ["warning", gist, place], ["end"].
MARK = re.compile(rb"\0manyfit(\[[^\0\n]*\])\0\r?\n")
# A pipe keeps only short writes in one piece. The log has the whole of a warning.
_LONGEST_WARNING = 1500


class _Marker:
    def __init__(self) -> None:
        # Copies, since a trial may point the standard descriptors at files of its own.
        self._stdout, self._stderr = os.dup(1), os.dup(2)
        self._show_warning = warnings.showwarning
        self.key = ""
        self.trial: int | None = None

    def write(self, *fields: object) -> None:
        _flush()
        for descriptor in (self._stdout, self._stderr):
            _write(descriptor, fields)

    def close(self) -> None:
        self.write("end")
        os.close(self._stdout)
        os.close(self._stderr)

    def on_warning(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        self._show_warning(message, category, filename, lineno, *rest, **named)
        if self.trial is not None:  # Else it is from importing a framework.
            gist = f"{category.__name__}: {message}"[:_LONGEST_WARNING]
            _write(self._stderr, ("warning", gist, f"{filename}:{lineno}"))


_marker: _Marker | None = None


@contextlib.contextmanager
def diverting() -> Iterator[None]:
    """Keep this worker's output off the caller's screen. The other functions act only inside."""
    global _marker
    marker = _marker = _Marker()
    try:
        marker.write("begin")
        with patches.SHOW_WARNING.applied(lambda _: marker.on_warning):
            yield
    finally:
        _marker = None
        marker.close()


def address(key: str) -> None:
    """Name the logs that get the output, from the beginning on: `output.receiving` gave the key."""
    if _marker is not None:
        _marker.key = key
        _marker.write("trial", key, None)


@contextlib.contextmanager
def attributed_to(trial: int) -> Iterator[None]:
    """Attribute what is written from now on to this trial, until another is named."""
    if _marker is not None and _marker.trial != trial:
        _marker.trial = trial
        _marker.write("trial", _marker.key, trial)
    try:
        yield
    finally:
        if _marker is not None:
            _flush()  # The worker may be ended as soon as it has reported.


def _write(descriptor: int, fields: tuple[object, ...]) -> None:
    with contextlib.suppress(OSError):
        os.write(descriptor, b"\0manyfit%s\0\n" % json.dumps(fields).encode())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A trial may have closed or replaced it.
            stream.flush()
    flush_c_stdout()
