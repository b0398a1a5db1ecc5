"""Draws learning curves with matplotlib."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit.runs.summary import Summary
from manyfit.runs.text import printable, rounded_name
from manyfit.runs.trial import Trial


def plot_curves(
    points: Sequence[Summary], metric: str | None, monitor: str, top: int, ax: Any
) -> Any:
    """Draw each trial's curve, in one colour for the repeats and folds of a point."""
    try:
        from matplotlib import collections, ticker
    except ImportError:
        raise ImportError(
            "`plot` needs matplotlib: run `pip install matplotlib`. "
            "The command `manyfit report DIRECTORY` draws the curves without it."
        ) from None
    trials = [trial for point in points for trial in point.trials]
    known = list(dict.fromkeys(name for t in trials for name in t.history if has_curve(t, name)))
    if metric is None:  # What `after` returns has no history.
        metric = next((name for name in (monitor, "val_loss") if name in known), "loss")
    if metric not in known:
        raise ValueError(
            f"No trial has a history of {metric!r} with one number per epoch. "
            + (f"Pass one of {', '.join(map(repr, known))}." if known else "None ended an epoch.")
        )
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(8, 4.5), layout="constrained")[1]

    lines, labels, others = [], [], []
    for place, point in enumerate(points):
        curves = [_curve(trial, metric) for trial in point.trials if has_curve(trial, metric)]
        if place >= top or point.mean is None:
            others += curves
        elif curves:
            style = {"color": f"C{place}", "zorder": 3 + 1 / (place + 1), "markevery": [-1]}
            lines += [ax.plot(*curve.T, marker="o", ms=4, **style)[0] for curve in curves][:1]
            labels.append(_plain(rounded_name(point)))
    if others:
        ax.add_collection(collections.LineCollection(others, colors="0.6", lw=0.8, alpha=0.5))
        ax.scatter(*np.array([curve[-1] for curve in others]).T, s=5, color="0.6")
    if lines:
        ax.legend(lines, labels, frameon=False, fontsize="small", loc="best")
    ax.autoscale_view()
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    # With `validation_freq`, a history does not say which epochs its values are from.
    is_sparse = any(0 < len(t.history.get(metric, ())) < epochs_of(t) - 1 for t in trials)
    ax.set(xlabel="evaluation" if is_sparse else "epoch", ylabel=_plain(metric))
    return ax


def has_curve(trial: Trial, metric: str) -> bool:
    values = trial.history.get(metric, [])
    return bool(values) and isinstance(values[0], float | int | np.number)


def epochs_of(trial: Trial) -> int:
    return max(map(len, trial.history.values()), default=0)


def _curve(trial: Trial, metric: str) -> Any:
    values = np.array(trial.history[metric], float)
    values[~np.isfinite(values)] = np.nan
    return np.column_stack([np.arange(1, len(values) + 1), values])


def _plain(text: str) -> str:
    """Wrap a label and escape its dollar signs, between which matplotlib would read a formula."""
    return "\n".join(textwrap.wrap(printable(text), 60, max_lines=2)).replace("$", r"\$")
