"""Runs one case's sweep and one of its models in stock Keras, and prints a line of JSON."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections import Counter
from typing import Any

import numpy as np

import manyfit
from manyfit.cli.benchmark.cases import CASES, Case, keras
from manyfit.system import counts

_EPOCHS = 3
_WORKER = "worker"


def measure(case: Case, steps: int, most_models: int) -> dict[str, Any]:
    arguments = case.data(steps) | {"epochs": _EPOCHS, "shuffle": False, "verbose": 0}
    rates = manyfit.grid(lr=np.geomspace(1e-5, 1e-4, min(case.models, most_models)).tolist())
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trials = manyfit.fit(
            case.build, **arguments, params=rates, after=_counts_so_far, directory=folder
        )
    seconds, last = time.perf_counter() - began, trials[-1]
    if failed := [trial for trial in trials if trial.status != "completed"]:
        raise SystemExit(str(failed[0].error))
    began = time.perf_counter()
    keras.utils.set_random_seed(last.seed)
    stock = case.build(**last.params).fit(**arguments).history
    ways = Counter(f"{trial.engine}: {trial.engine_reason}" for trial in trials)
    return {
        "models": len(trials),
        "seconds": seconds,
        "stock_seconds": time.perf_counter() - began,
        "difference": max(
            float(np.abs(np.divide(last.history[name], stock[name]) - 1).max())
            for name in ("loss", "val_loss")
        ),
        "engines": dict(ways.most_common()),
        "counts": _total_counts(trials, set(stock)),
    }


def _counts_so_far(model: Any) -> dict[str, int]:
    return {_WORKER: os.getpid(), **counts.counts}


def _total_counts(trials: manyfit.Results, logged: set[str]) -> Counter[str]:
    """Add up the latest counts of each worker."""
    latest: dict[int, Counter[str]] = {}
    for trial in trials:
        own = {name: int(n) for name, n in trial.metrics.items() if name not in logged}
        worker = own.pop(_WORKER)
        latest[worker] = latest.get(worker, Counter()) | Counter(own)
    return sum(latest.values(), Counter(workers=len(latest)))


if __name__ == "__main__":
    print(json.dumps(measure(CASES[sys.argv[1]], *map(int, sys.argv[2:]))))
