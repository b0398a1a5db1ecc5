"""Chooses the display that suits the place where the output goes."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from manyfit.devices import Placement
from manyfit.display.lines import LineDisplay, counted, print_line
from manyfit.display.live import LiveDisplay, Screen
from manyfit.display.notebook import Notebook, is_notebook
from manyfit.display.run_state import Ranking
from manyfit.display.time_breakdown import TimeBreakdown
from manyfit.runs.progress import Progress
from manyfit.runs.text import is_terminal, printable


@dataclass
class _ByLoss:
    monitor: str = "loss"
    mode: str | None = "min"


@contextlib.contextmanager
def watching(
    verbose: int | str,
    trials: int,
    directory: Path,
    *,
    may_redraw: bool,
    ranking: Ranking | None = None,
    placements: Sequence[Placement] = (),
) -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows a run's events, and print the time breakdown at the end.

    As in Keras, `verbose` 0 shows nothing, 2 a line per epoch, and 1 or "auto" what suits the
    output.
    """
    if verbose == 0:
        yield lambda event: None
        return
    print_line(printable(f"Training {counted(trials, 'model')}; the run is kept in {directory}"))
    breakdown = TimeBreakdown(time.monotonic())
    with contextlib.ExitStack() as stack:
        display: LineDisplay | LiveDisplay = LineDisplay(trials)
        if verbose != 2 and may_redraw and (screen := _screen(stack)):
            display = stack.enter_context(
                LiveDisplay(screen, trials, ranking or _ByLoss(), placements)
            )

        def show(event: Progress) -> None:
            breakdown.update(event, time.monotonic())
            display.show(event)

        yield show
    for line in breakdown.lines(time.monotonic()):
        print_line(line)


def _screen(stack: contextlib.ExitStack) -> Screen | None:
    if is_notebook():
        return Notebook()
    if is_terminal(sys.stdout) and os.environ.get("TERM") != "dumb":
        from manyfit.display.terminal import Terminal  # Only then is rich imported.

        terminal = Terminal()
        return stack.enter_context(terminal) if terminal.can_redraw else None
    return None
