"""One sweep on a GPU in one way: `python -m benchmarks.gpu_ways WORKLOAD WAY [--toy]`.

It prints a line of JSON. The peers would take up to hours, so each of their workers trains two
points for two epochs, on PyTorch with a quarter of the rows. The rest is reckoned from each
worker's second point.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks import by_hand, stock, ways
from benchmarks.models import mlp
from benchmarks.suite import ON_A_GPU
from benchmarks.workloads import Workload

WHOLE = {"manyfit": ways.with_manyfit, "vmap by hand": by_hand.stacked_mlps}
#: The workers of each peer.
SAMPLED = {
    "for loop": 1,
    "tuned loop": 1,
    "tuned joblib 4": 4,
    "tuned joblib 8": 8,
    "tuned joblib 16": 16,
}
_ROUNDS = _EPOCHS = 2


def ways_for(workload: Workload) -> list[str]:
    peers = [way for way, workers in SAMPLED.items() if workers <= len(workload.points)]
    return ["manyfit", *["vmap by hand"] * (workload.build is mlp), *peers]


def whole_seconds(workload: Workload, measured: float, figures: dict[str, Any]) -> float:
    if "workers" not in figures:
        return measured
    rounds = math.ceil(len(workload.points) / figures["workers"])
    more_trials = max(0, rounds - _ROUNDS) * figures["trial_seconds"]
    epochs = max(0, workload.epochs / figures["share_of_rows"] - _EPOCHS)
    more_epochs = rounds * epochs * figures["epoch_seconds"]
    return float(measured + more_trials + more_epochs)


def sample(workload: Workload, workers: int) -> dict[str, Any]:
    import joblib

    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    share = 1 / 4 if os.environ["KERAS_BACKEND"] == "torch" else 1
    x, y, validation = workload.load()
    x, y, *validation = (rows[: math.ceil(share * len(rows))] for rows in (x, y, *validation))
    data, points = (x, y, tuple(validation)), workload.points[: _ROUNDS * workers]
    short, train = replace(workload, epochs=_EPOCHS), joblib.delayed(stock.train)
    last = joblib.Parallel(workers)(train(short, point, data) for point in points)[-workers:]
    trial = statistics.mean(each.ended - each.began for each in last)
    epoch = statistics.mean(each.epochs for each in last) / _EPOCHS
    seconds = {"trial_seconds": round(trial, 2), "epoch_seconds": round(epoch, 3)}
    return {"workers": workers, "share_of_rows": share, **seconds}


def main(name: str, way: str, *flags: str) -> dict[str, Any]:
    workload = ON_A_GPU[name].toy() if "--toy" in flags else ON_A_GPU[name]
    if way in WHOLE:
        return {"accuracy": round(WHOLE[way](workload), 4)}
    with tempfile.TemporaryDirectory() as cache:
        is_tuned = way.startswith("tuned")
        return sample(ways.tuned(workload, cache) if is_tuned else workload, SAMPLED[way])


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
