"""Sorts each parameter's distinct values, so that the page can hold a trial as indices."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from manyfit.runs import Trial
from manyfit.runs.names import brief, describe, is_large
from manyfit.runs.summary import Summary
from manyfit.runs.text import printable, rounded, rounded_name

_MODEL = object()


class Parameters:
    def __init__(self, trials: Sequence[Trial]) -> None:
        points = {trial: {_MODEL: _model_of(trial), **trial.params} for trial in trials}
        self._texts = {
            trial: {name: _words(value) for name, value in point.items()}
            for trial, point in points.items()
        }
        values: dict[object, dict[str, Any]] = {}
        for trial, point in points.items():
            for name, value in point.items():
                values.setdefault(name, {})[self._texts[trial][name]] = value
        if len(values.get(_MODEL, ())) == 1:
            del values[_MODEL]
        in_order = {name: sorted(own.items(), key=_order) for name, own in values.items()}
        self._indices = {
            name: {text: index for index, (text, _) in enumerate(own)}
            for name, own in in_order.items()
        }
        self.columns = [_column(name, own) for name, own in in_order.items()]
        #: Whether the columns fail to tell the points apart.
        self.need_names = not values or len({tuple(self.at(t)) for t in trials}) < len(
            {trial.point or trial.name for trial in trials}
        )

    def at(self, trial: Trial) -> list[int | None]:
        texts = self._texts.get(trial, {})
        return [own[texts[name]] if name in texts else None for name, own in self._indices.items()]


def label_of(named: Trial | Summary) -> str:
    """Return a name for a legend, with a space after each comma."""
    name = rounded_name(named)
    for key in [*named.params, "repeat", "fold"]:
        name = name.replace(f",{key}=", f", {key}=")
    return printable(name)


def text_of(value: Any) -> str:
    return printable(rounded(value) if isinstance(value, float) else _words(value))


def json_number(value: Any) -> float | str | None:
    """Round a number for JSON. NaN and infinity, which JSON lacks, become text."""
    if not isinstance(value, float | int):
        return None
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)


def _model_of(trial: Trial) -> str:
    """Return the name of a trial's model. With several models, it begins the trial's name."""
    name = trial.point or trial.name
    if not trial.params:
        return name
    model, found, _ = f",{name}".partition(f",{next(iter(trial.params))}=")
    return model[1:] if found else ""


def _column(name: object, values: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    labels = [rounded(value) if isinstance(value, float) else text for text, value in values]
    numbers = [value for _, value in values]
    if len(values) < 100 and len(set(labels)) < len(labels):
        labels = [text for text, _ in values]
    return {
        "name": "model" if name is _MODEL else printable(str(name)),
        "labels": list(map(printable, labels)),
        "numbers": numbers if all(map(_is_number, numbers)) else None,
    }


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _order(item: tuple[str, Any]) -> tuple[Any, ...]:
    """Sort numbers by size, and then text, in which `(64,)` comes before `(128,)`."""
    text, value = item
    if _is_number(value):
        return 0, value
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)


def _words(value: Any) -> str:
    return brief(value) if is_large(value) else describe(value)
