"""The benchmark's figures as a table whose rows appear as their cases end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

_ROW = "{:<17}{:>6}{:>9}{:>9}{:>12}  {}"


def lines_of(all_figures: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield _ROW.format("Sweep", "Models", "manyfit", "A loop", "Difference", "Counts")
    notes = []
    for figures in all_figures:
        case = figures["case"]
        if "error" in figures:
            yield f"{case:<17}failed"
            notes.append(f"{case}: {figures['error']}")
            continue
        seconds = (f"{figures[name]:.1f} s" for name in ("seconds", "loop_seconds"))
        counts = ", ".join(f"{name}: {count}" for name, count in figures["counts"].items())
        yield _ROW.format(case, figures["models"], *seconds, f"{figures['difference']:.0e}", counts)
        notes += [f"{case}, {count} models: {way}" for way, count in figures["engines"].items()]
    yield ""
    yield "The loop's time is reckoned from one epoch of stock Keras, without its compiling."
    yield "Without a GPU the sweeps are tiny, and manyfit's time is mostly that of starting."
    yield "The difference is that from stock Keras's first losses, as a share of them."
    yield from notes
