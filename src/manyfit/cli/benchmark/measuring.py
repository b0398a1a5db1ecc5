"""Runs a case's sweep, and the first epochs of one of its models in stock Keras."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

import manyfit
from manyfit.cli.benchmark.cases import CASES, Case
from manyfit.system import counts
from manyfit.training.compat.keras_api import is_on_a_gpu

_STOCK_EPOCHS = 2


class Size(NamedTuple):
    steps: int
    epochs: int
    most_models: int


#: On a GPU, eight models take enough steps to be stacked.
_ON_A_GPU, _ON_A_CPU = Size(100, 25, 64), Size(4, 2, 2)


def measure_all(names: Iterable[str] = CASES) -> Iterator[dict[str, Any]]:
    """Yield each case's figures, or its `error`."""
    size = _ON_A_GPU if is_on_a_gpu() else _ON_A_CPU
    for name in names:
        try:
            yield {"case": name, **measure(CASES[name], size)}
        except Exception as error:
            yield {"case": name, "error": f"{type(error).__name__}: {error}"}


def measure(case: Case, size: Size) -> dict[str, Any]:
    data = case.data(size.steps)
    data.update(shuffle=False, verbose=0)
    rates = manyfit.grid(lr=np.geomspace(1e-5, 1e-4, min(case.models, size.most_models)).tolist())
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trials = manyfit.fit(
            case.build,
            **data,
            params=rates,
            epochs=size.epochs,
            after=counts.so_far,
            directory=folder,
        )
    seconds, last = time.perf_counter() - began, trials[-1]
    if failed := [trial for trial in trials if trial.status != "completed"]:
        raise RuntimeError(f"{failed[0].name} {failed[0].status}: {failed[0].error}")
    stock, epoch_seconds = _in_stock_keras(case, last, data)
    errors = (
        np.divide(last.history[n][:_STOCK_EPOCHS], stock[n]) - 1 for n in ("loss", "val_loss")
    )
    ways = Counter(f"{trial.engine}: {trial.engine_reason}" for trial in trials)
    return {
        "models": len(trials),
        "seconds": round(seconds, 1),
        # Only the epochs: a loop would also build and compile each model.
        "loop_seconds": round(len(trials) * size.epochs * epoch_seconds, 1),
        "difference": max(float(np.abs(error).max()) for error in errors),
        "engines": dict(ways.most_common()),
        "counts": _total_counts(trials, set(stock)),
    }


def _in_stock_keras(
    case: Case, trial: manyfit.Trial, data: dict[str, Any]
) -> tuple[dict[str, list[float]], float]:
    """Return the history of a trial's first epochs, and the seconds of the last of those."""
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    keras.utils.set_random_seed(trial.seed)
    history = case.build(**trial.params).fit(**data, epochs=_STOCK_EPOCHS, callbacks=[clock])
    return history.history, ends[-1] - ends[-2]


def _total_counts(trials: manyfit.Results, logged: set[str]) -> Counter[str]:
    """Add up the latest counts of each worker."""
    latest: dict[int, Counter[str]] = {}
    for trial in trials:
        own = {name: int(n) for name, n in trial.metrics.items() if name not in logged}
        worker = own.pop(counts.PROCESS)
        latest[worker] = latest.get(worker, Counter()) | Counter(own)
    return sum(latest.values(), Counter(workers=len(latest)))


if __name__ == "__main__":
    for figures in measure_all(sys.argv[1:] or CASES):
        print(json.dumps(figures), flush=True)
