"""Gathers all that the page shows, as JSON. Trials and points are in the order of the ranking."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from manyfit.display.report.lineage import lineage_of
from manyfit.display.report.parameters import Parameters, json_number, label_of
from manyfit.display.report.timeline import timeline_of
from manyfit.runs import Trial
from manyfit.runs.overview import Overview
from manyfit.runs.plot import epochs_of, has_curve
from manyfit.runs.summary import Summary, numbers_in
from manyfit.runs.table import metric_names
from manyfit.runs.text import (
    format_duration,
    format_number,
    headline,
    outcome,
    printable,
    status_of,
    tally,
)
from manyfit.runs.trial import history_of

# More columns or charts than these do not fit on a screen.
_MOST_METRICS, _MOST_CHARTS = 4, 8
# More lines than these only darken the chart, and make the file too large to send.
_BEST_CURVES, _OTHER_CURVES, _STEPS_A_CURVE = 100, 200, 150
# Longer texts, in characters, only make the file large.
_LONGEST_NOTE, _LONGEST_TRACEBACK = 300, 20_000


def facts_of(overview: Overview) -> dict[str, Any]:
    results, ranks = overview.results, overview.ranks()
    states = _unfinished(overview)
    trials = [*results._in_order(), *states]
    points = results.summary() if results._has_groups() else []
    place_of = {trial: place for place, point in enumerate(points) for trial in point.trials}
    numbers = {trial.name: number for number, trial in enumerate(trials)}
    parameters = Parameters(results)
    metrics = metric_names(trials, results._monitor)[:_MOST_METRICS]
    curves, drawn = _curve_names(trials, results._monitor), _drawn(trials)
    timeline, lineage = timeline_of(overview.journal, numbers), lineage_of(results, numbers)
    return {
        "name": printable(results.directory.name),
        "state": overview.journal.state,
        "about": printable(overview.sentence()),
        "tiles": _tiles(overview, timeline),
        "monitor": results._monitor,
        "winner": "highest" if results._mode == "max" else "lowest",
        "parameters": parameters.columns,
        "needsNames": parameters.need_names or bool(states or lineage),
        "metrics": metrics,
        "curves": curves,
        "trials": [
            {
                **_trial(trial, metrics, curves if trial in drawn else []),
                "rank": ranks.get(trial),
                "at": parameters.at(trial),
                "point": place_of.get(trial),
                **({"status": states[trial], "note": states[trial]} if trial in states else {}),
            }
            for trial in trials
        ],
        "points": [
            {**_point(point, rank, numbers), "at": parameters.at(point.trials[0])}
            for rank, point in enumerate(points, start=1)
        ]
        or None,
        "lineage": lineage,
        "timeline": timeline,
        "failures": _failures(trials),
    }


def _unfinished(overview: Overview) -> dict[Trial, str]:
    """Return a stand-in record for each trial that has none yet, with the trial's state."""
    ended, directory = {trial.name for trial in overview.results}, overview.results.directory
    return {
        Trial(
            name=name,
            params={},
            status="stopped",
            seed=0,
            repeat=0,
            directory=directory,
            history=history_of(trial.logs.values()),
            metrics=trial.logs.get(trial.epoch, {}),
            device=trial.span.device,
        ): overview.state_of(trial)
        for name, trial in overview.unfinished.items()
        if name not in ended
    }


def _trial(trial: Trial, metrics: Sequence[str], curves: Sequence[str]) -> dict[str, Any]:
    numbers = numbers_in(trial.metrics)
    return {
        "name": printable(trial.name),
        "label": label_of(trial),
        "status": status_of(trial),
        "note": printable(outcome(trial))[:_LONGEST_NOTE],
        "score": json_number(trial.score),
        "values": [json_number(numbers.get(name)) for name in metrics],
        "epochs": epochs_of(trial),
        "repeat": trial.repeat,
        "fold": trial.fold,
        "device": trial.device,
        "curves": {n: _curve(trial.history[n]) for n in curves if has_curve(trial, n)} or None,
    }


def _point(point: Summary, rank: int, numbers: Mapping[str, int]) -> dict[str, Any]:
    states = {*map(status_of, point.trials)}
    return {
        "name": printable(point.name),
        "label": label_of(point),
        "rank": None if point.mean is None else rank,
        "status": states.pop() if len(states) == 1 else "stopped",
        "note": tally(point.trials),
        "score": json_number(point.mean),
        **{name: json_number(getattr(point, name)) for name in ("std", "min", "max")},
        "first": min(numbers[trial.name] for trial in point.trials),
    }


def _curve_names(trials: Sequence[Trial], monitor: str) -> list[str]:
    """List the metrics to draw, in pairs of validation and training, the monitored pair first."""
    names = dict.fromkeys(name for trial in trials for name in trial.history)
    stems = dict.fromkeys(name.removeprefix("val_") for name in [monitor, "loss", *names])
    return [name for stem in stems for name in (f"val_{stem}", stem) if name in names][
        :_MOST_CHARTS
    ]


def _drawn(trials: Sequence[Trial]) -> set[Trial]:
    trained = [trial for trial in trials if trial.history]
    best, rest = trained[:_BEST_CURVES], trained[_BEST_CURVES:]
    return {*best, *rest[::-1][:: math.ceil(len(rest) / _OTHER_CURVES) or 1]}


def _curve(values: Sequence[Any]) -> dict[str, Any]:
    stride = math.ceil(len(values) / _STEPS_A_CURVE)
    kept = [*values[:-1:stride], values[-1]]
    return {"y": list(map(json_number, kept)), "stride": stride, "count": len(values)}


def _failures(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    causes: dict[str, dict[str, Any]] = {}
    for number, trial in enumerate(trials):
        if trial.error or status_of(trial) == "diverged":
            cause = printable(headline(trial.error or "Diverged to NaN or infinity"))
            lines = (trial.error or "")[-_LONGEST_TRACEBACK:].splitlines()
            traceback = "\n".join(map(printable, lines)) or None
            first: dict[str, Any] = {"cause": cause, "traceback": traceback, "trials": []}
            causes.setdefault(cause, first)["trials"].append(number)
    return sorted(
        causes.values(), key=lambda cause: (not cause["traceback"], -len(cause["trials"]))
    )


def _tiles(overview: Overview, timeline: Mapping[str, Any]) -> list[dict[str, str]]:
    results, devices = overview.results, timeline["devices"]
    best = next((point for point in results.summary() if point.mean is not None), None)
    title = f"Best {'mean ' * results._has_groups()}{results._monitor}"
    tiles = [(title, "none", "No trial has a score.")]
    if best is not None and best.mean is not None:
        spread = "" if best.std is None else f" ± {format_number(best.std)}"
        tiles = [(title, format_number(best.mean) + spread, label_of(best))]
    tiles.append(("Trials ended", f"{len(results):,}", tally(results) or "None yet."))
    if devices:
        busy = sum(device["busy"] for device in devices) / len(devices)
        where = devices[0]["name"] if len(devices) == 1 else f"{len(devices)} devices"
        tiles.append(("Time", format_duration(timeline["seconds"]), f"{where}, {busy:.0%} in use"))
    return [dict(zip(("title", "figure", "detail"), tile, strict=True)) for tile in tiles]
