"""Formats a run as text, JSON or CSV, for `manyfit show`."""

from __future__ import annotations

import csv
import io
import json
import math
from numbers import Real
from typing import Any

import numpy as np

from manyfit.runs.journal import Unfinished
from manyfit.runs.names import describe
from manyfit.runs.overview import Overview
from manyfit.runs.results import rows_of
from manyfit.runs.table import ROWS, TextTable
from manyfit.runs.text import format_metrics, headline, printable

_TRIAL_FIELDS = (
    "name", "params", "status", "score", "metrics", "history", "seed", "repeat", "fold", "point",
    "device", "engine", "stop_reason", "error", "directory", "model_path",
)  # fmt: skip
_POINT_FIELDS = ("name", "params", "mean", "std", "min", "max", "count", "metrics")


def as_text(overview: Overview, everything: bool, by_trial: bool) -> str:
    results, most = overview.results, None if everything else ROWS
    parts = [f"{printable(str(results.directory))}\n{printable(overview.sentence())}"]
    if results:
        parts.append(results._table(most, by_trial=by_trial).as_text())
    if unfinished := list(overview.unfinished.items()):
        rows = [_progress_row(overview, *item) for item in unfinished[:most]]
        note = f"and {len(unfinished) - len(rows):,} more" * (len(rows) < len(unfinished))
        header = ["unfinished", "state", "device", "epoch", "metrics"]
        parts.append(TextTable(header, rows, note).as_text())
    return "\n\n".join(parts)


def as_json(overview: Overview) -> str:
    results, ranks = overview.results, overview.ranks()
    run = {
        "directory": results.directory,
        "state": overview.journal.state,
        "monitor": results._monitor,
        "mode": results._mode,
        "best": next((trial.name for trial in ranks), None),
        "trials": [{"rank": ranks.get(t), **_fields(t, _TRIAL_FIELDS)} for t in results],
        "summary": [_fields(point, _POINT_FIELDS) for point in results.summary()],
        "unfinished": [
            {
                "name": name,
                "state": overview.state_of(trial),
                "device": trial.span.device,
                "epoch": trial.epoch,
                "epochs": trial.epochs,
                "metrics": trial.logs.get(trial.epoch, {}),
            }
            for name, trial in overview.unfinished.items()
        ],
    }
    return json.dumps(_plain(run), allow_nan=False)


def as_csv(overview: Overview) -> str:
    trials = overview.results._in_order()
    ranks, text = overview.ranks(), io.StringIO()
    rows = [
        {"rank": ranks.get(trial), **row, "error": headline(trial.error or "")}
        for trial, row in zip(trials, rows_of(trials, "rank", "error"), strict=True)
    ]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, rows[0] if rows else ["rank", "name", "status", "score"]))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _progress_row(overview: Overview, name: str, trial: Unfinished) -> list[str]:
    logs, monitor = trial.logs.get(trial.epoch, {}), overview.results._monitor
    shown = {name: logs[name] for name in (monitor, "loss") if name in logs}
    position = f"{trial.epoch}/{trial.epochs}"
    return [name, overview.state_of(trial), trial.span.device, position, format_metrics(shown)]


def _fields(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _plain(value: Any) -> Any:
    """Convert a value to JSON that every parser reads, in which NaN and infinity are null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value)


def _cell(value: Any) -> Any:
    """Convert a value to a cell that a spreadsheet will not run as a formula."""
    if value is None or isinstance(value, Real):
        return value
    value = value.tolist() if isinstance(value, np.ndarray) else value
    text = printable(value if isinstance(value, str) else describe(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
