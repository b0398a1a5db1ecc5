"""A display that is redrawn by a thread of its own, so that an event costs the run no drawing."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from manyfit.devices import Placement
from manyfit.devices.utilization import Utilization, measuring
from manyfit.display.lines import ended_line, kept_line, postponed_line
from manyfit.display.run_state import Ranking, RunState
from manyfit.display.view import View, view_of
from manyfit.runs import progress

_SECONDS_BETWEEN_FRAMES = 0.5
#: A run of so few trials gets a line for each. A larger one gets lines for so many problems.
_MOST_NOTES = 20
_STYLES = {"completed": "", "failed": "red", "stopped": "yellow"}

#: A line that stays above the display, and its colour.
Note = tuple[str, str]


class Screen(Protocol):
    """A place where the live display is drawn: a terminal or a notebook."""

    @property
    def lines(self) -> int: ...

    def draw(self, notes: Sequence[Note], view: View) -> None: ...

    def release(self, notes: Sequence[Note], view: View) -> None:
        """Print the notes, and leave the screen to the user's code."""


class LiveDisplay:
    def __init__(
        self, screen: Screen, trials: int, ranking: Ranking, placements: Sequence[Placement]
    ) -> None:
        self._screen = screen
        self._state = RunState(trials, ranking, time.monotonic())
        here = [where for where in placements if not where.is_remote]
        self._cpu = next((_name(where, "cpu") for where in here), None)
        self._uuids = {
            _name(where, device): uuid
            for where in here
            for device, uuid in zip(where.devices, where.uuids, strict=False)
        }
        names = [_name(where, device) for where in placements for device in where.devices]
        self._devices = list(dict.fromkeys(filter(None, [*names, self._cpu])))
        self._loads: dict[str, Utilization] = {}
        self._notes: list[Note] = []
        self._problems = 0
        self._last_event_at = self._state.began
        #: This lock guards the run's state and the notes, and is never held while drawing.
        self._lock = threading.Lock()
        self._drawing = threading.Lock()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="manyfit-display", daemon=True)

    def __enter__(self) -> LiveDisplay:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_over.set()
        self._draw(releases=True)
        self._thread.join(timeout=2)  # The driver of a failed GPU may never answer.

    def show(self, event: progress.Progress) -> None:
        with self._lock:
            self._last_event_at = time.monotonic()
            self._state.update(event, self._last_event_at)
            self._add_note(event)
        if self._state.is_at_rest and self._notes:  # Before the user's code prints or asks.
            self._draw(releases=True)

    def _add_note(self, event: progress.Progress) -> None:
        state = self._state
        match event:
            case progress.TrialsAdded(_, kept) if kept and not state.has_workers:
                self._notes.append((kept_line(event), ""))
            case progress.TrialPostponed():
                self._note_problem((postponed_line(event), "yellow"))
            case progress.TrialEnded(trial) if trial.error or state.total <= _MOST_NOTES:
                note = ended_line(trial, state.ended_count, state.total), _STYLES[trial.status]
                (self._note_problem if trial.error else self._notes.append)(note)

    def _note_problem(self, note: Note) -> None:
        self._problems += 1
        if self._problems <= _MOST_NOTES:
            self._notes.append(note)
        elif self._problems == _MOST_NOTES + 1:
            self._notes.append(("Further failures are only counted; see `trial.error`.", "red"))

    def _run(self) -> None:
        """Redraw until the run is over. A table stays through a short rest, or it would flicker."""
        released = None
        with measuring(self._uuids) as read:
            while not self._is_over.wait(_SECONDS_BETWEEN_FRAMES):
                last = self._last_event_at
                if not self._state.is_at_rest:
                    self._loads = {
                        (self._cpu or "") if name == "cpu" else name: load
                        for name, load in read().items()
                    }
                    self._draw(releases=False)
                elif last != released and time.monotonic() - last >= _SECONDS_BETWEEN_FRAMES:
                    released = last
                    self._draw(releases=True)

    def _draw(self, *, releases: bool) -> None:
        # A terminal that has been closed is no reason to end the run.
        with self._drawing, contextlib.suppress(OSError, ValueError):
            lines, now = self._screen.lines, time.monotonic()
            with self._lock:
                if not releases and (self._state.is_at_rest or self._is_over.is_set()):
                    return
                devices = () if releases else self._devices
                view = view_of(self._state, devices, self._loads, now, lines)
                notes, self._notes = self._notes, []
            (self._screen.release if releases else self._screen.draw)(notes, view)


def _name(where: Placement, device: str) -> str:
    return device if where.host is None else f"{where.host}/{device}"
