"""Reports where the workers' time went, and what would make the run faster. It reads no clock."""

from __future__ import annotations

import re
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
#: The activities that depend on a trial's engine.
_IN_THE_LOOP = ("compiling", "training")
#: The reasons for Keras's own loop that are the user's wish, or that no program can avoid.
_NOBODYS_FAULT = re.compile(
    r'engine="keras" was asked for'
    r"|(on PyTorch )?there is no compiled loop for "
    r"|the model is distributed"
    r"|(each batch is split|the layers are split|the weights are sharded) over "
)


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
        #: The seconds in the loop, of each trial that has not ended.
        self._in_the_loop: defaultdict[str | None, float] = defaultdict(float)
        #: For each reason why trials ran Keras's own loop: their number, and their seconds in it.
        self._stock_trials: Counter[str] = Counter()
        self._stock_seconds: defaultdict[str, float] = defaultdict(float)

    def update(self, event: progress.Progress, now: float) -> None:
        match event:
            case progress.WorkerStarted(number, _, seconds):
                self._began = min(self._began, now - seconds)
                self._workers.setdefault(number, _WorkerTimes(now - seconds)).starting += seconds
            case progress.TimeSpent(number, spent, last) if number in self._workers:
                for activity, seconds in spent.items():
                    self._workers[number].spent[activity] += seconds
                self._in_the_loop[last] += sum(spent.get(each, 0.0) for each in _IN_THE_LOOP)
            case progress.TrialStarted(name, _, _, number) if number in self._workers:
                self._leave(name, now)
                worker = self._worker_of[name] = self._workers[number]
                worker.busy_since = worker.busy_since if worker.trials else now
                worker.trials += 1
            case progress.TrialRested(name) | progress.TrialPostponed(name):
                self._leave(name, now)
            case progress.TrialEnded(trial):
                self._leave(trial.name, now)
                seconds = self._in_the_loop.pop(trial.name, 0.0)
                if trial.engine == "keras" and trial.engine_reason:
                    self._stock_trials[trial.engine_reason] += 1
                    self._stock_seconds[trial.engine_reason] += seconds

    def lines(self, now: float) -> list[str]:
        """Return the lines to print, which are none if nothing was trained."""
        if not any(worker.spent for worker in self._workers.values()):
            return []
        seconds, took = self._seconds(now), now - self._began
        total = sum(seconds.values()) or 1.0
        shares = {name: spent / total for name, spent in seconds.items()}
        listed = ", ".join(
            f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_SHARE
        )
        workers = counted(len(self._workers), "worker")
        lines = [f"Took {timedelta(seconds=round(took))} on {workers}: {listed}."]
        if sum(self._stock_seconds.values()) > sum(seconds[each] for each in _IN_THE_LOOP) / 2:
            del shares["compiling"]  # Its advice is to share programs, which Keras's loop cannot.
        costly = [
            name
            for name in sorted(shares, key=shares.__getitem__, reverse=True)
            if name in _ADVICE and _is_worth_advice(shares[name], took)
        ]
        on_the_engine = self._advice_on_the_engine(total, took)
        advice = [f"  {name}: {_ADVICE[name]}" for name in costly]
        return lines + advice[: _MOST_ADVICE - len(on_the_engine)] + on_the_engine

    def _seconds(self, now: float) -> dict[str, float]:
        """Return each activity's seconds, without what a killed worker never reported."""
        seconds: defaultdict[str, float] = defaultdict(float, dict.fromkeys(_ORDER, 0.0))
        for worker in self._workers.values():
            seconds["start-up"] += worker.starting
            for activity, spent in worker.spent.items():
                seconds[activity] += spent
            busy = worker.busy + (now - worker.busy_since if worker.trials else 0.0)
            busy = max(busy, sum(worker.spent.values()))
            seconds["idle"] += max(now - worker.began - worker.starting - busy, 0.0)
        return seconds

    def _advice_on_the_engine(self, total: float, took: float) -> list[str]:
        """Return a line if trials that need not have run Keras's own loop spent long in it."""
        costs = {r: cost for r, cost in self._stock_seconds.items() if not _NOBODYS_FAULT.match(r)}
        share = sum(costs.values()) / total
        if not _is_worth_advice(share, took):
            return []
        count = sum(self._stock_trials[reason] for reason in costs)
        worst = max(costs, key=costs.__getitem__)
        which = f" {self._stock_trials[worst]} of them" if len(costs) > 1 else ""
        return [
            f"  engine: {counted(count, 'trial')} ran Keras's own, slower loop for {share:.0%} of "
            f"the time,{which} since {printable(worst)}."
        ]

    def _leave(self, name: str, now: float) -> None:
        if worker := self._worker_of.pop(name, None):
            worker.trials -= 1
            worker.busy += 0.0 if worker.trials else now - worker.busy_since


def _is_worth_advice(share: float, took: float) -> bool:
    return share >= _WORTH_SHARE and share * took >= _WORTH_SECONDS
