"""Lays out a ranking as plain text and as HTML."""

from __future__ import annotations

import html
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from manyfit.runs.ranking import can_rank
from manyfit.runs.summary import Summary, numbers_in
from manyfit.runs.text import (
    format_number,
    headline,
    is_terminal,
    outcome,
    printable,
    rounded_name,
    tally,
)
from manyfit.runs.trial import Trial

#: How many rows `print(results)` shows.
ROWS = 25
_MOST_METRICS = 4
_WIDEST_CELL = 60
_UNRANKED_ROWS = 5
# A longer outcome may wrap, since it is the cause of a failure.
_USUAL_OUTCOME = len("stopped: pruned")


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: A line below the rows.
    note: str = ""
    #: The columns that a narrow terminal goes without, the last one first.
    optional_columns: Sequence[int] = ()

    def as_text(self) -> str:
        rows = [_shortened(map(printable, row)) for row in [self.header, *self.rows]]
        widths = {n: max(map(_width, cells)) for n, cells in enumerate(zip(*rows, strict=True))}
        for column in reversed(self.optional_columns):
            *others, last = widths.values()
            if sum(others) + 2 * len(others) + min(last, _USUAL_OUTCOME) > _room():
                del widths[column]
        lines = ["  ".join(_pad(row[n], w) for n, w in widths.items()).rstrip() for row in rows]
        return "\n".join([*lines, printable(self.note)] if self.note else lines)

    def as_html(self) -> str:
        """Return the table as HTML without colours, so that it takes the notebook's theme."""

        def line(tag: str, cells: Sequence[str]) -> str:
            opening = f'<{tag} style="text-align:left">'
            return f"<tr>{''.join(f'{opening}{_escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "\n".join(line("td", row) for row in self.rows)
        note = f"<p>{_escape(self.note)}</p>" if self.note else ""
        # The classes keep MathJax from reading what stands between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead>{line('th', self.header)}</thead><tbody>\n{body}</tbody></table>"
            f"{note}</div>"
        )


def table_of_trials(in_order: Sequence[Trial], monitor: str, most: int | None) -> TextTable:
    """Return the table of trials that are given best first, and unranked ones last."""
    columns = metric_names(in_order, monitor)[:_MOST_METRICS]
    ranks = sum(map(can_rank, in_order))
    rows = []
    for place in _shown(ranks, len(in_order), most):
        trial = in_order[place]
        numbers = numbers_in(trial.metrics)
        cells = [_cell(numbers.get(name)) for name in columns]
        rank = str(place + 1) if place < ranks else "-"
        rows.append([rank, _fitting(trial), *cells, outcome(trial)])
    note = f"{len(rows)} of {len(in_order):,} trials are shown. In all: {tally(in_order)}."
    header = ["rank", "trial", *columns, "status"]
    return TextTable(header, rows, note * (len(rows) < len(in_order)), range(3, len(header) - 1))


def table_of_points(points: Sequence[Summary], monitor: str, most: int | None) -> TextTable:
    trials = [trial for point in points for trial in point.trials]
    columns = metric_names(trials, monitor)[1 : _MOST_METRICS - 1]
    ranks = sum(point.mean is not None for point in points)
    rows = []
    for place in _shown(ranks, len(points), most):
        point = points[place]
        cells = map(_cell, [point.mean, point.std, *map(point.metrics.get, columns)])
        status = tally(point.trials)
        if error := next((trial.error for trial in point.trials if trial.error), None):
            status += f": {headline(error)}"
        rows.append([str(place + 1) if place < ranks else "-", _fitting(point), *cells, status])
    note = f"Metrics are means over each point's trials; std is that of {monitor}."
    if len(rows) < len(points):
        note += f" {len(rows)} of {len(points):,} points are shown. In all: {tally(trials)}."
    header = ["rank", "point", monitor, "std", *columns, "trials"]
    return TextTable(header, rows, note, range(4, len(header) - 1))


def metric_names(trials: Iterable[Trial], monitor: str) -> list[str]:
    """List the metrics that are numbers, the most telling first."""
    names = {name for trial in trials for name in numbers_in(trial.metrics)}
    return [monitor, *sorted(names - {monitor}, key=_interest)]


def _room() -> int:
    return shutil.get_terminal_size().columns if is_terminal(sys.stdout) else sys.maxsize


def _shown(ranks: int, total: int, most: int | None) -> list[int]:
    """Return the rows to show: the best, and some unranked ones, so that no failure is hidden."""
    if most is None or total <= most:
        return list(range(total))
    best = min(ranks, most - min(total - ranks, _UNRANKED_ROWS, most // 4))
    return [*range(best), *range(ranks, ranks + most - best)]


def _fitting(named: Trial | Summary) -> str:
    return named.name if len(named.name) <= _WIDEST_CELL else rounded_name(named)


def _cell(value: float | None) -> str:
    return "-" if value is None else format_number(value)


def _interest(name: str) -> tuple[bool, bool, str]:
    return name == "learning_rate", not name.startswith("val_"), name


def _shortened(cells: Iterable[str]) -> list[str]:
    """Shorten a row's cells. Names lose their middles, and the last cell, a sentence, its end."""
    *others, last = cells
    others = [c if len(c) <= _WIDEST_CELL else _cut(c, _WIDEST_CELL - 20) + c[-20:] for c in others]
    return [*others, _cut(last, _WIDEST_CELL)]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text if not c.isascii())
    return len(text) + wide


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _escape(text: str) -> str:
    return html.escape(_cut(printable(text), 200))
