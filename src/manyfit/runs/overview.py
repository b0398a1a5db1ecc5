"""A run as `manyfit show` and the report see it: its ended trials, and its journal."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyfit.runs import journal as journals
from manyfit.runs.directory import open_run
from manyfit.runs.journal import Journal, Unfinished
from manyfit.runs.results import Results
from manyfit.runs.text import format_duration
from manyfit.runs.trial import Trial


@dataclass(frozen=True)
class Overview:
    results: Results
    journal: Journal
    #: The trials that have begun, and have no result yet.
    unfinished: dict[str, Unfinished]

    @classmethod
    def of(cls, directory: Path, **ranking: Any) -> Overview:
        """Read a run. `ranking` has the options of `open_run`."""
        # The journal is read first, so that a trial which ends meanwhile is in both, not neither.
        journal, results = journals.read(directory), open_run(directory, **ranking)
        ended = {trial.name for trial in results}
        # A trial that a later call trains further has the result of the earlier call.
        since = journal.calls[-1].start if journal.state == "running" else float("inf")
        unfinished = {
            name: trial
            for name, trial in journal.unfinished.items()
            if name not in ended or trial.span.start >= since
        }
        return cls(results, journal, unfinished)

    def ranks(self) -> dict[Trial, int]:
        return {trial: rank for rank, trial in enumerate(self.results._ranked(), start=1)}

    def state_of(self, trial: Unfinished) -> str:
        if self.journal.state != "running":
            return "cut"
        return "running" if trial.span.outcome == "running" else "waiting"

    def sentence(self) -> str:
        """Return a sentence on how far the run has come."""
        if not self.journal.calls:
            return f"Trials that have ended: {len(self.results):,}."
        call = self.journal.calls[-1]
        took, when = format_duration(call.end - call.start), _moment(call.end)
        if call.state == "ended":
            return f"Ended on {when}, after {took}."
        progress = f"{call.ended:,} of {call.trials:,} trials"
        if call.state == "running":
            return (
                f"Running for {took}, as process {call.pid} on {call.host}: {progress} have ended."
            )
        how = f"Interrupted by {call.error} on" if call.error else "Killed, and last heard of on"
        return (
            f"{how} {when}, when {progress} had ended. "
            "To resume, repeat the call with this directory."
        )


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M", time.localtime(seconds))
