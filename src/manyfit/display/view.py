"""What a live display shows, as cells of plain text, for a terminal or a notebook to lay out."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

from manyfit.devices.load import Load
from manyfit.display.board import Board, Running, position
from manyfit.runs.text import format_number, printable

#: More columns do not fit in a terminal.
_MOST_METRICS = 4
#: Eight GPUs and the CPU.
_MOST_DEVICES = 9
#: The lines that a screen needs for each table. On a low one, the running trials come first.
_LINES_FOR_LEADERS, _LINES_FOR_DEVICES, _LINES_FOR_TRIALS = 18, 11, 4


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The columns that may be left out for lack of room, in that order.
    spare: Sequence[int] = ()
    #: The rows that there was no room for.
    omitted: int = 0


@dataclass(frozen=True)
class View:
    tables: Sequence[Table]
    #: The parts of the status line, the more important first.
    status: Sequence[str]


def view_of(
    board: Board, devices: Sequence[str], loads: Mapping[str, Load], now: float, lines: int
) -> View:
    """Return the view of a run that fits in `lines` lines.

    One line is counted between tables, and one for each table's `omitted` rows.
    """
    room = lines - 1
    tables = []
    if board.leaders and room >= _LINES_FOR_LEADERS:
        tables.append(_leaders(board))
    if devices and room >= _LINES_FOR_DEVICES:
        tables.append(_devices(board, devices, loads, min(_MOST_DEVICES, room // 4)))
    room -= sum(len(table.rows) + 2 + bool(table.omitted) for table in tables)
    if (board.running or board.resting) and room >= _LINES_FOR_TRIALS:
        tables.insert(0, _trials(board, room - 2))
    return View(tables, _status(board, now))


def _trials(board: Board, room: int) -> Table:
    count = len(board.running) + len(board.resting)
    members = itertools.chain(board.running.items(), board.resting.items())
    shown = list(itertools.islice(members, count if count <= room else room - 1))
    metrics = _columns([trial.logs for _, trial in shown], board.ranking.monitor)
    rows = [
        [
            printable(name),
            printable(trial.device),
            position(trial.epoch, trial.epochs),
            *(_number(trial.logs.get(metric)) for metric in metrics),
            _speed(trial) if name in board.running else "resting",
        ]
        for name, trial in shown
    ]
    speed = 3 + len(metrics)
    header = ["trial", "device", "epoch", *map(printable, metrics), "speed"]
    return Table(header, rows, [*range(speed - 1, 3, -1), speed, 1], count - len(shown))


def _leaders(board: Board) -> Table:
    metrics = _columns([trial.metrics for trial in board.leaders], board.ranking.monitor)
    rows = [
        [printable(trial.name), *(_number(trial.metrics.get(metric)) for metric in metrics)]
        for trial in board.leaders
    ]
    return Table(["best so far", *map(printable, metrics)], rows, range(len(metrics), 1, -1))


def _devices(board: Board, devices: Sequence[str], loads: Mapping[str, Load], room: int) -> Table:
    trials: Counter[str] = Counter()
    for label, count in Counter(trial.device for trial in board.running.values()).items():
        host, slash, names = label.rpartition("/")
        trials.update({host + slash + name: count for name in names.split(",")})
    rows = []
    for device in devices[:room]:
        percent, used, total = loads.get(device, Load())
        busy = "-" if percent is None else f"{percent:.0f}%"
        memory = f"{used / 2**30:.1f} of {total / 2**30:.1f} GiB" if total and used else "-"
        rows.append([printable(device), busy, memory, str(trials[device])])
    return Table(["device", "load", "memory", "trials"], rows, [3, 2], len(devices) - len(rows))


def _status(board: Board, now: float) -> list[str]:
    parts = [f"{board.ended_count} of {board.total} ended"]
    if board.ended_count < board.total and (left := board.seconds_left(now)) is not None:
        parts.append(f"about {timedelta(seconds=max(round(left), 1))} left")
    parts += [f"{board.ended[how]} {how}" for how in ("failed", "stopped") if board.ended[how]]
    if board.running:
        parts.append(f"{len(board.running)} running")
    elif not board.has_workers and board.ended_count < board.total:
        parts.append("starting workers")
    took = str(timedelta(seconds=round(now - board.began)))
    return [*parts, took + " so far" * (board.ended_count < board.total)]


def _columns(logs: Sequence[Mapping[str, Any]], monitor: str) -> list[str]:
    def interest(name: str) -> tuple[bool, ...]:
        return name != monitor, name == "learning_rate", name != "loss", not name.startswith("val_")

    names = {name: None for each in logs for name, v in each.items() if isinstance(v, Real)}
    return sorted(names, key=interest)[:_MOST_METRICS]


def _number(value: Any) -> str:
    return format_number(float(value)) if isinstance(value, Real) else "-"


def _speed(trial: Running) -> str:
    if (pace := trial.pace) is None:
        return "-"
    if pace < 0.9995:
        return f"{pace * 1000:.0f} ms/epoch"
    return f"{pace:.1f} s/epoch" if pace < 120 else f"{pace / 60:.1f} min/epoch"
