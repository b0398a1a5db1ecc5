"""32 small models on real GPUs, packed against one per GPU: `python -m benchmarks.gpu [--help]`.

Both ways are `manyfit.fit` without groups, each timed as a whole process, so the ratio is that of
packing alone. The data is synthetic, since the machine may have no data set.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

import manyfit
from benchmarks.workloads import Synthetic, mlp
from manyfit.serialization.inheritance import keras_backend

TARGET = 3.0
ACCURACY_TOLERANCE = 0.01
#: Sized for minutes in all. PyTorch's steps launch several times as many kernels.
EPOCHS = {"jax": 16, "tensorflow": 16, "torch": 4}
_PROGRAM = "from benchmarks.gpu import sweep; print(sweep{})"


class Timing(NamedTuple):
    seconds: float
    accuracy: float | None
    """None if the time ran out first."""


def main(
    models: int = 32, rows: int = 32_768, epochs: int | None = None, seconds: float = 1800
) -> None:
    gpus = [device for device in manyfit.current().devices if device != "cpu"]
    if not gpus:
        print("\nThe GPU benchmark is skipped: there is no GPU.")
        return
    epochs = epochs or EPOCHS[keras_backend()]
    print(f"\n{models} MLPs, {epochs} x {rows} rows, on {keras_backend()} and {', '.join(gpus)}")
    if os.environ.get("MANYFIT_SIMULATED_GPUS") == "1":
        print("  SIMULATED GPUs: all ran on the CPU, so these figures say nothing of a GPU.")
    packed = _time(("auto", models, rows, epochs), seconds / 2)
    _show("packed", packed)
    alone = _time((1, models, rows, epochs), seconds - packed.seconds)
    _show("one per GPU", alone)
    print(f"  {verdict(packed, alone)}", flush=True)


def sweep(per_gpu: int | str, models: int, rows: int, epochs: int) -> float:
    """The mean of the models' final accuracies."""
    x, y, _ = Synthetic("", mlp, [], rows, 0).load()
    rates = manyfit.grid(lr=np.geomspace(1e-4, 1e-2, models).tolist())
    with tempfile.TemporaryDirectory() as folder:
        results = manyfit.fit(
            mlp,
            x,
            y,
            params=rates,
            epochs=epochs,
            per_gpu=per_gpu,
            directory=folder,
            verbose=0,
            timeout=3600,  # Under which each trial trains alone.
        )
    assert all(trial.status == "completed" for trial in results)
    return float(np.mean([trial.history["accuracy"][-1] for trial in results]))


def verdict(packed: Timing, alone: Timing) -> str:
    if packed.accuracy is None:
        return f"packing did not finish  [target {TARGET:g}x: not measured]"
    ratio = alone.seconds / packed.seconds
    if alone.accuracy is None:
        met = "met" if ratio >= TARGET else "not measured"
        return f"packing is over {ratio:.2f}x as fast  [target {TARGET:g}x: {met}]"
    agree = math.isclose(packed.accuracy, alone.accuracy, abs_tol=ACCURACY_TOLERANCE)
    return (
        f"packing is {ratio:.2f}x as fast  [target {TARGET:g}x: {_met(ratio >= TARGET)}] "
        f"[accuracy: {_met(agree)}]"
    )


def _met(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _time(arguments: tuple[int | str, ...], limit: float) -> Timing:
    began = time.perf_counter()
    command = [sys.executable, "-c", _PROGRAM.format(arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return Timing(limit, None)
    if done.returncode:
        raise SystemExit(f"The sweep with per_gpu={arguments[0]!r} failed:\n{done.stderr}")
    return Timing(time.perf_counter() - began, float(done.stdout.split()[-1]))


def _show(way: str, timing: Timing) -> None:
    end = "out of time" if timing.accuracy is None else f"mean accuracy {timing.accuracy:.4f}"
    print(f"  {way:<13}{timing.seconds:6.1f} s  {end}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("--models", "--rows", "--epochs"):
        parser.add_argument(name, type=int)
    parser.add_argument("--seconds", type=float, help="the time limit for both ways together")
    main(**vars(parser.parse_args()))
