"""Reports where the workers' time went, and what would make the run faster. It reads no clock."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

from manyfit.display.lines import counted
from manyfit.runs import progress
from manyfit.runs.text import printable

_ORDER = ("start-up", "building", "compiling", "input", "training", "saving", "idle")
# Advice is for what takes this share of the time, and so many seconds of the run.
_WORTH_SHARE, _WORTH_SECONDS = 0.2, 10.0
_MOST_ADVICE = 2
# A smaller share would be printed as 0%.
_LEAST_SHARE = 0.005
_ADVICE = {
    "start-up": "Each new worker imports Keras. Train more in one call, or keep the workers by "
    "giving each `fit` the same `pool`.",
    "building": "Each trial runs the builder anew. Load data or pretrained weights outside it.",
    "compiling": "Each new architecture or batch size is compiled. Trials that differ only in "
    "seed or learning rate can share a program.",
    "input": "Training waited for batches. Prepare the data once and pass arrays, as from "
    "`manyfit.load` or `manyfit.images`, or raise `batch_size`.",
    "saving": "That is checkpoints, model files, last evaluations and `after`. Keep `directory` "
    "on a local disk, and `after` short.",
    "idle": "Workers had no trial to train. List the longest trials first, or give them more "
    "trials at a time.",
}


@dataclass
class _WorkerTimes:
    began: float
    starting: float = 0.0
    spent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The number of running trials, when the worker last became busy, and its earlier busy seconds.
    trials: int = 0
    busy_since: float = 0.0
    busy: float = 0.0


class TimeBreakdown:
    def __init__(self, now: float) -> None:
        self._began = now
        self._workers: dict[int, _WorkerTimes] = {}
        self._worker_of: dict[str, _WorkerTimes] = {}
        #: Why trials ran Keras's own loop.
        self._reasons: Counter[str] = Counter()

    def update(self, event: progress.Progress, now: float) -> None:
        match event:
            case progress.WorkerStarted(number, _, seconds):
                self._began = min(self._began, now - seconds)
                self._workers.setdefault(number, _WorkerTimes(now - seconds)).starting += seconds
            case progress.TimeSpent(number, spent) if number in self._workers:
                for activity, seconds in spent.items():
                    self._workers[number].spent[activity] += seconds
            case progress.TrialStarted(name, _, _, number) if number in self._workers:
                self._leave(name, now)
                worker = self._worker_of[name] = self._workers[number]
                worker.busy_since = worker.busy_since if worker.trials else now
                worker.trials += 1
            case progress.TrialRested(name) | progress.TrialPostponed(name):
                self._leave(name, now)
            case progress.TrialEnded(trial):
                self._leave(trial.name, now)
                if trial.engine == "keras" and trial.engine_reason:
                    self._reasons[trial.engine_reason] += 1

    def lines(self, now: float) -> list[str]:
        """Return the lines to print, which are none if nothing was trained."""
        if not any(worker.spent for worker in self._workers.values()):
            return []
        shares, took = self._shares(now), now - self._began
        listed = ", ".join(
            f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_SHARE
        )
        workers = counted(len(self._workers), "worker")
        lines = [f"Took {timedelta(seconds=round(took))} on {workers}: {listed}."]
        costly = [
            name
            for name in sorted(shares, key=shares.__getitem__, reverse=True)
            if shares[name] >= _WORTH_SHARE and shares[name] * took >= _WORTH_SECONDS
        ]
        advice = [(name, text) for name in costly if (text := self._advice(name))]
        return lines + [f"  {name}: {text}" for name, text in advice[:_MOST_ADVICE]]

    def _shares(self, now: float) -> dict[str, float]:
        """Return each activity's share of the time, without what a killed worker never reported."""
        seconds: defaultdict[str, float] = defaultdict(float, dict.fromkeys(_ORDER, 0.0))
        for worker in self._workers.values():
            seconds["start-up"] += worker.starting
            for activity, spent in worker.spent.items():
                seconds[activity] += spent
            busy = worker.busy + (now - worker.busy_since if worker.trials else 0.0)
            busy = max(busy, sum(worker.spent.values()))
            seconds["idle"] += max(now - worker.began - worker.starting - busy, 0.0)
        total = sum(seconds.values()) or 1.0
        return {name: spent / total for name, spent in seconds.items()}

    def _advice(self, activity: str) -> str | None:
        if activity not in ("training", "compiling") or not self._reasons:
            return _ADVICE.get(activity)
        reason, count = self._reasons.most_common(1)[0]
        cause = f"{counted(count, 'trial')} ran Keras's own loop, since {printable(reason)}."
        if activity == "compiling":
            return f"{cause} That loop compiles for each trial anew."
        return f"{cause} It pays for Python at each step, so a larger `batch_size` helps."

    def _leave(self, name: str, now: float) -> None:
        if worker := self._worker_of.pop(name, None):
            worker.trials -= 1
            worker.busy += 0.0 if worker.trials else now - worker.busy_since
