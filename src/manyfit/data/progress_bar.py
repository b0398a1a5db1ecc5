"""The progress bar of `load`: one line, which terminals and notebooks both redraw in place."""

from __future__ import annotations

import os
import shutil
import sys
import time
from typing import TextIO

from manyfit.system.memory import format_bytes

#: Fewer bytes load too quickly to need a bar.
_WORTH_SHOWING = 64 * 2**20
_SECONDS_BETWEEN_DRAWINGS = 0.1
_WIDTH = 20


class ProgressBar:
    def __init__(self, label: str, total: int) -> None:
        # A file's name may hold control characters.
        self._label = "".join(c if c.isprintable() else "?" for c in label)
        self._total = total
        self._done = 0
        self._screen = _screen() if total >= _WORTH_SHOWING else None
        self._drawn_at: float | None = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._drawn_at is None or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def close(self) -> None:
        if self._drawn_at is not None:
            self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        if self._screen is None:
            return
        share = self._done / self._total
        bar = "#" * int(share * _WIDTH)
        figures = f" [{bar:<{_WIDTH}}] {share:4.0%} of {format_bytes(self._total)}"
        room = max(0, shutil.get_terminal_size().columns - len(figures) - 1)
        print(
            f"\r{f'Loading {self._label}'[:room]}{figures}", end=end, file=self._screen, flush=True
        )
        self._drawn_at = time.monotonic()


def _screen() -> TextIO | None:
    """Return the stream of a terminal or a notebook, or None if nobody is watching."""
    if "ipykernel" in sys.modules and hasattr(sys.stdout, "parent_header"):
        return sys.stdout  # A notebook shows stderr in red.
    isatty = getattr(sys.stderr, "isatty", None)
    return sys.stderr if isatty and isatty() and os.environ.get("TERM") != "dumb" else None
