"""What a live display shows, as cells of plain text, for a terminal or a notebook to lay out."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

from manyfit.devices.utilization import Utilization
from manyfit.display.run_state import RunningTrial, RunState, format_epoch
from manyfit.runs.text import format_number, printable

#: More columns do not fit in a terminal.
_MOST_METRICS = 4
#: Eight GPUs and the CPU.
_MOST_DEVICES = 9
#: The lines that a screen needs for each table. On a low one, the running trials come first.
_LINES_FOR_LEADERS, _LINES_FOR_DEVICES, _LINES_FOR_TRIALS = 18, 11, 4


@dataclass(frozen=True)
class LiveTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The columns that may be left out for lack of room, in that order.
    optional_columns: Sequence[int] = ()
    #: The rows that there was no room for.
    omitted: int = 0


@dataclass(frozen=True)
class View:
    tables: Sequence[LiveTable]
    #: The parts of the status line, the more important first.
    status: Sequence[str]


def view_of(
    state: RunState,
    devices: Sequence[str],
    loads: Mapping[str, Utilization],
    now: float,
    lines: int,
) -> View:
    """Return the view of a run that fits in `lines` lines.

    One line is counted between tables, and one for each table's `omitted` rows.
    """
    room = lines - 1
    tables = []
    if state.leaders and room >= _LINES_FOR_LEADERS:
        tables.append(_leaders(state))
    if devices and room >= _LINES_FOR_DEVICES:
        tables.append(_devices(state, devices, loads, min(_MOST_DEVICES, room // 4)))
    room -= sum(len(table.rows) + 2 + bool(table.omitted) for table in tables)
    if (state.running or state.resting) and room >= _LINES_FOR_TRIALS:
        tables.insert(0, _trials(state, room - 2))
    return View(tables, _status(state, now))


def _trials(state: RunState, room: int) -> LiveTable:
    count = len(state.running) + len(state.resting)
    members = itertools.chain(state.running.items(), state.resting.items())
    shown = list(itertools.islice(members, count if count <= room else room - 1))
    metrics = _columns([trial.logs for _, trial in shown], state.ranking.monitor)
    rows = [
        [
            printable(name),
            printable(trial.device),
            format_epoch(trial.epoch, trial.epochs),
            *(_number(trial.logs.get(metric)) for metric in metrics),
            _speed(trial) if name in state.running else "resting",
        ]
        for name, trial in shown
    ]
    speed = 3 + len(metrics)
    header = ["trial", "device", "epoch", *map(printable, metrics), "speed"]
    return LiveTable(header, rows, [*range(speed - 1, 3, -1), speed, 1], count - len(shown))


def _leaders(state: RunState) -> LiveTable:
    metrics = _columns([trial.metrics for trial in state.leaders], state.ranking.monitor)
    rows = [
        [printable(trial.name), *(_number(trial.metrics.get(metric)) for metric in metrics)]
        for trial in state.leaders
    ]
    return LiveTable(["best so far", *map(printable, metrics)], rows, range(len(metrics), 1, -1))


def _devices(
    state: RunState, devices: Sequence[str], loads: Mapping[str, Utilization], room: int
) -> LiveTable:
    trials: Counter[str] = Counter()
    for label, count in Counter(trial.device for trial in state.running.values()).items():
        host, slash, names = label.rpartition("/")
        trials.update({host + slash + name: count for name in names.split(",")})
    rows = []
    for device in devices[:room]:
        percent, used, total = loads.get(device, Utilization())
        busy = "-" if percent is None else f"{percent:.0f}%"
        memory = f"{used / 2**30:.1f} of {total / 2**30:.1f} GiB" if total and used else "-"
        rows.append([printable(device), busy, memory, str(trials[device])])
    return LiveTable(["device", "load", "memory", "trials"], rows, [3, 2], len(devices) - len(rows))


def _status(state: RunState, now: float) -> list[str]:
    parts = [f"{state.ended_count} of {state.total} ended"]
    if state.ended_count < state.total and (left := state.seconds_left(now)) is not None:
        parts.append(f"about {timedelta(seconds=max(round(left), 1))} left")
    parts += [f"{state.ended[how]} {how}" for how in ("failed", "stopped") if state.ended[how]]
    if state.running:
        parts.append(f"{len(state.running)} running")
    elif not state.has_workers and state.ended_count < state.total:
        parts.append("starting workers")
    took = str(timedelta(seconds=round(now - state.began)))
    return [*parts, took + " so far" * (state.ended_count < state.total)]


def _columns(logs: Sequence[Mapping[str, Any]], monitor: str) -> list[str]:
    def interest(name: str) -> tuple[bool, ...]:
        return name != monitor, name == "learning_rate", name != "loss", not name.startswith("val_")

    names = {name: None for each in logs for name, v in each.items() if isinstance(v, Real)}
    return sorted(names, key=interest)[:_MOST_METRICS]


def _number(value: Any) -> str:
    return format_number(float(value)) if isinstance(value, Real) else "-"


def _speed(trial: RunningTrial) -> str:
    if (seconds := trial.epoch_seconds) is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms/epoch"
    return f"{seconds:.1f} s/epoch" if seconds < 120 else f"{seconds / 60:.1f} min/epoch"
