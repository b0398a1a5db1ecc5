"""Shows progress as plain lines, for a log."""

from __future__ import annotations

import sys

from manyfit.display.run_state import format_epoch, known_epochs
from manyfit.runs import Trial, progress
from manyfit.runs.text import format_metrics, headline, printable
from manyfit.workers import screen


class LineDisplay:
    def __init__(self, trials: int) -> None:
        self._total, self._added, self._ended = trials, 0, 0
        self._epochs: dict[str, int | None] = {}

    def show(self, event: progress.Progress) -> None:
        match event:
            case progress.TrialsAdded(epochs, kept):
                self._added += len(epochs) + len(kept)
                self._ended += len(kept)
                if kept:
                    print_line(kept_line(event))
            case progress.TrialStarted(name, _, epochs):
                self._epochs[name] = known_epochs(epochs)
            case progress.EpochEnded(name, epoch, logs):
                where = format_epoch(epoch, self._epochs.get(name))
                print_line(f"{printable(name)}: epoch {where}  {format_metrics(logs)}")
            case progress.TrialPostponed():
                print_line(postponed_line(event))
            case progress.TrialEnded(trial):
                self._ended += 1
                print_line(ended_line(trial, self._ended, max(self._total, self._added)))


def kept_line(event: progress.TrialsAdded) -> str:
    return f"Kept from an earlier call: {counted(len(event.kept), 'trial')}"


def ended_line(trial: Trial, number: int, total: int) -> str:
    details = headline(trial.error) if trial.error else format_metrics(trial.metrics)
    why = f" ({trial.stop_reason})" if trial.stop_reason else ""
    return printable(f"[{number}/{total}] {trial.name}: {trial.status}{why}  {details}".rstrip())


def postponed_line(event: progress.TrialPostponed) -> str:
    return printable(f"{event.name}: {event.reason}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def print_line(line: str) -> None:
    """Print a line. A closed pipe, or an encoding that lacks a character, does not end the run."""
    screen.show("stdout", f"{line}\n")


def encodable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
