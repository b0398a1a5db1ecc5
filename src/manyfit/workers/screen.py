"""Shows the output of several workers on the caller's one screen."""

from __future__ import annotations

import os
import re
import sys
import threading
from contextlib import suppress

#: A line that TensorFlow prints as it is imported, in either format of its C++ log.
BANNER = re.compile(
    r"WARNING: All log messages before absl::InitializeLog|To enable the following instructions"
    r"|(?:[IWE]\d{4} [\d:.]+ +\d+|[\d-]{10} [\d:.]+: [IWE]) (?:\S*/)?"
    r"(?:(?:port|cpu_feature_guard|cudart_stub|computation_placer)\.cc:\d+"
    r"|\S+\] (?:Unable to register cu\w+ factory|TF-TRT Warning))"
)
_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x08")
_TIME_AND_PROCESS = re.compile(r"^[^\]]* (?=\S+\] )")

# By process id, since a fork of the caller may inherit a lock that is held.
_locks: dict[int, threading.RLock] = {}
#: The writer whose progress bar is on the screen's last line.
_drawing: Writer | None = None
_banner_so_far: set[str] = set()


def show(name: str, text: str) -> None:
    """Write to `sys.stdout` or `sys.stderr`, from any thread."""
    # Looked up each time, since notebooks and progress displays swap it.
    stream = getattr(sys, name)
    # A closed, broken or missing stream loses the text, but must not block the worker.
    with _lock(), suppress(Exception):
        try:
            stream.write(text)
        except UnicodeEncodeError:
            encoding = stream.encoding
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


class Writer:
    """One worker's stdout or stderr.

    One progress bar is drawn at a time. Another shows when its line is whole, and whole lines go
    above the bar.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        #: What its unfinished line was last drawn as, with the carriage return.
        self.bar = ""

    def write(self, text: str) -> None:
        """Show text that ends in a line feed or a carriage return."""
        global _drawing
        with _lock():
            if self._name == "stderr":
                text = "".join(filter(_is_news, text.splitlines(keepends=True)))
            whole = self.bar + text
            frames = re.findall(r"[^\r]*\r", whole.rpartition("\n")[2])
            self.bar = next((frame for frame in reversed(frames) if frame != "\r"), "")
            if _drawing not in (None, self):
                if "\n" not in text:
                    return
                show(_drawing._name, " " * len(_STYLE.sub("", _drawing.bar)[:-1]) + "\r")
            show(self._name, (text if _drawing is self else whole).replace(os.linesep, "\n"))
            _drawing = self if self.bar else None


def _is_news(line: str) -> bool:
    """Let TensorFlow's banner through once, unless the caller has printed it itself."""
    if not BANNER.match(line):
        return True
    gist = _TIME_AND_PROCESS.sub("", line)
    is_new = gist not in _banner_so_far and "tensorflow" not in sys.modules
    _banner_so_far.add(gist)
    return is_new


def _lock() -> threading.RLock:
    return _locks.setdefault(os.getpid(), threading.RLock())
