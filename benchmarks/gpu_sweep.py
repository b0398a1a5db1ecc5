"""64 small MLPs on a GPU, against a loop and Ray Tune: `python -m benchmarks.gpu_sweep [--toy]`.

Each way is a whole process, on the backend that Keras would take. The data is synthetic, since the
machine may have no data set. As a toy, it runs without a GPU too.
"""

from __future__ import annotations

import importlib.util
import sys

import manyfit
from benchmarks.races import report
from benchmarks.sweeps import ACCURACY_TOLERANCE, run_once
from benchmarks.workloads import ON_A_GPU
from manyfit.serialization.inheritance import keras_backend

TARGETS = {"for loop": 30, "Ray Tune": 5}


def main(*flags: str) -> None:
    devices, backend = manyfit.current().devices, keras_backend()
    if devices == ("cpu",) and not flags:
        print("\nThe sweep on a GPU is skipped: there is no GPU.")
        return
    ways = ["manyfit", "for loop", *["Ray Tune"] * bool(importlib.util.find_spec("ray"))]
    for name, workload in ON_A_GPU.items():
        print(
            f"\n{workload.about}, on {backend} and {', '.join(devices)}{', as a toy' * bool(flags)}"
        )
        measured = {way: [run_once(name, way, backend, flags)[0]] for way in ways}
        report(measured, {} if flags else TARGETS, ACCURACY_TOLERANCE)


if __name__ == "__main__":
    main(*sys.argv[1:])
