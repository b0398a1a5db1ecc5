"""The live display in a terminal: below whatever else is printed, and gone at the end.

The cursor waits at its top. So what reaches the terminal unseen, such as a log record or the echo
of Ctrl-C, is never erased, and a run that is killed leaves nothing to repair.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from manyfit.display import patches
from manyfit.display.lines import encodable
from manyfit.display.live import Note
from manyfit.display.view import LiveTable, View
from manyfit.runs.text import is_terminal

_ERASE_BELOW, _ERASE_REST_OF_LINE = "\x1b[J", "\x1b[K"
_GAP = "  "
_MOST_LINES = 40
# Names are shortened this far before any column is left out.
_SHORT_NAME = 28


class Terminal:
    def __init__(self) -> None:
        self._stream = sys.stdout
        self._console = Console(file=self._stream)
        self._lock = threading.RLock()
        self._is_drawn = self._is_in_mid_line = False

    @property
    def can_redraw(self) -> bool:
        return not self._console.legacy_windows

    @property
    def lines(self) -> int:
        return min(self._console.height - 2, _MOST_LINES)

    def __enter__(self) -> Terminal:
        for patch in (patches.STDOUT, patches.STDERR):
            patch.install(self._wrapped)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for patch in (patches.STDOUT, patches.STDERR):
            patch.install(self._unwrapped)

    def draw(self, notes: Sequence[Note], view: View) -> None:
        width = self._console.width - 1  # In the last column, some terminals wrap at once.
        lines = [("", "")]
        for table in view.tables:
            lines += [*_lay_out(table, width), ("", "")]
        lines.append((_status(view.status, width), "bold"))
        picture = self._styled(lines).removesuffix("\n").replace("\n", f"{_ERASE_REST_OF_LINE}\n")
        with self._lock:
            self._print(notes)
            if not self._is_in_mid_line:
                self._is_drawn = True
                self._write(f"{picture}{_ERASE_BELOW}\r\x1b[{len(lines) - 1}A")

    def release(self, notes: Sequence[Note], view: View) -> None:
        with self._lock:
            self._print(notes)
            self._erase()

    def write_above(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._erase()
            count = stream.write(text)
            stream.flush()
            self._is_in_mid_line = not text.endswith("\n") if text else self._is_in_mid_line
        return count

    def _wrapped(self, stream: Any) -> Any:
        return _ErasingStream(stream, self) if is_terminal(stream) else stream

    def _unwrapped(self, stream: Any) -> Any:
        """Undo `_wrapped`, unless the user has put another stream in the place meanwhile."""
        is_ours = isinstance(stream, _ErasingStream) and stream.terminal is self
        return stream.stream if is_ours else stream

    def _print(self, notes: Sequence[Note]) -> None:
        if notes:
            self.write_above(self._stream, "\n" * self._is_in_mid_line + self._styled(notes))

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write(_ERASE_BELOW)

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()

    def _styled(self, lines: Iterable[Note]) -> str:
        """Render styled lines. They go to rich as `Text`, since it reads a string as markup."""
        text = Text.assemble(*((encodable(f"{line}\n"), style) for line, style in lines))
        with self._console.capture() as captured:
            self._console.print(text, end="", soft_wrap=True)
        return captured.get()


class _ErasingStream:
    """A stand-in for a standard stream, which erases the display before anything is printed."""

    def __init__(self, stream: TextIO, terminal: Terminal) -> None:
        self.stream, self.terminal = stream, terminal

    def write(self, text: str) -> int:
        return self.terminal.write_above(self.stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _lay_out(table: LiveTable, width: int) -> list[Note]:
    """Lay out a table in lines of at most `width`. A line that wrapped would move the cursor."""
    rows = [list(map(encodable, row)) for row in (table.header, *table.rows)]
    widths = {n: max(map(cell_len, cells)) for n, cells in enumerate(zip(*rows, strict=True))}

    def room_for_names() -> int:
        return width - sum(size + len(_GAP) for n, size in widths.items() if n)

    for column in table.optional_columns:
        if room_for_names() < min(widths[0], _SHORT_NAME):
            del widths[column]
    widths[0] = min(widths[0], max(room_for_names(), 8))
    texts = [_GAP.join(_fitted(row[n], size) for n, size in widths.items()) for row in rows]
    texts += [f"and {table.omitted} more"] * bool(table.omitted)
    styles = ["dim", *[""] * len(table.rows), "dim"]
    return [(_cut(text.rstrip(), width), style) for text, style in zip(texts, styles, strict=False)]


def _fitted(text: str, width: int) -> str:
    """Pad or shorten text to `width`. It loses its middle, since a grid's names end apart."""
    if cell_len(text) > width:
        head = (width - 2) // 3
        text = f"{set_cell_size(text, head)}..{set_cell_size(text[::-1], width - 2 - head)[::-1]}"
    return set_cell_size(text, width)


def _status(parts: Sequence[str], width: int) -> str:
    lines = (", ".join(parts[:count]) for count in range(len(parts), 0, -1))
    return next((line for line in lines if len(line) <= width), _cut(parts[0], width))


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(width, 0))
