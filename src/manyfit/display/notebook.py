"""The live display in a notebook: one output of the cell, updated in place. It needs no widgets."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from html import escape

from manyfit.display.lines import print_line
from manyfit.display.live import Note
from manyfit.display.view import LiveTable, View

_CELL = 'style="text-align:left;white-space:pre;padding:1px 8px"'


def is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    # Spyder's console has a kernel too, but cannot update an output.
    return hasattr(shell, "kernel") and "spyder" not in type(shell).__module__


class Notebook:
    lines = 32

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, notes: Sequence[Note], view: View) -> None:
        for text, _ in notes:
            print_line(text)
        status = ", ".join(view.status)
        # The classes keep Jupyter from reading `$...$` in a name as mathematics.
        page = (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(status)}</b></p>{''.join(map(_table, view.tables))}</div>"
        )
        self._handle.update({"text/plain": status, "text/html": page}, raw=True)

    release = draw


def _table(table: LiveTable) -> str:
    rows = [_row("th", table.header), *(_row("td", row) for row in table.rows)]
    if table.omitted:
        rows.append(_row("td", [f"and {table.omitted} more"]))
    return f'<table style="margin:0 0 8px">{"".join(rows)}</table>'


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag} {_CELL}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
