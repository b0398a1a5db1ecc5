"""Puts trials, numbers and errors in words for people."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from manyfit.runs.names import describe
from manyfit.runs.ranking import can_rank
from manyfit.runs.summary import Summary, numbers_in
from manyfit.runs.trial import Trial

_STYLE = re.compile(r"\x1b\[[01]m")
_IN_USER_CODE = re.compile(r"^ +\w+(?:Error|Exception): (.+)", re.MULTILINE)
#: What Keras and TensorFlow say beside the cause.
_PREFACES = (
    *("Exception encountered", "'Exception encountered", "Unable to automatically build"),
    *("Graph execution error", "Detected at node", "in user code"),
    *("Arguments received", "Call arguments received"),
)


def status_of(trial: Trial) -> str:
    """Return a trial's status, or "diverged" if it completed with a NaN or an infinity."""
    has_diverged = trial.status == "completed" and trial.score is not None and not can_rank(trial)
    return "diverged" if has_diverged else trial.status


def outcome(trial: Trial) -> str:
    cause = trial.stop_reason or headline(trial.error or "")
    return f"{trial.status}: {cause}" if cause else status_of(trial)


def tally(trials: Iterable[Trial]) -> str:
    counts = Counter(map(status_of, trials))
    order = ("completed", "stopped", "diverged", "failed")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def rounded_name(named: Trial | Summary) -> str:
    """Return the name with each float rounded to four digits, of which a drawn one has 17."""
    name = named.name
    for key, value in named.params.items():
        if isinstance(value, float):
            name = name.replace(f"{key}={describe(value)}", f"{key}={rounded(value)}")
    return name


def rounded(value: float) -> str:
    return repr(float(f"{value:.4g}"))


def format_metrics(metrics: Mapping[str, Any]) -> str:
    pairs = numbers_in(metrics).items()
    return printable("  ".join(f"{name} {format_number(value)}" for name, value in pairs))


def format_number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def format_duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 3599.5:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))


def headline(error: str) -> str:
    """Return the line of a traceback that names the last exception and its cause."""
    text = _STYLE.sub("", error.rsplit("Traceback (most recent call last):\n", 1)[-1])
    first, *rest = [line for line in text.splitlines() if line and not line[0].isspace()] or [""]
    name, _, message = first.partition(": ")
    causes = _IN_USER_CODE.findall(text)[-1:] if "in user code" in text else []
    causes += [line for line in rest if not line.startswith(_PREFACES)]
    return f"{name}: {causes[0]}" if message.startswith(_PREFACES) and causes else first


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def is_terminal(stream: object) -> bool:
    isatty = getattr(stream, "isatty", None)
    return bool(isatty and isatty())
