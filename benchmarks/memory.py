"""The memory that 1 GiB of data adds to four training workers: `python -m benchmarks.memory`.

It is the peak of the proportional set size (PSS) of all processes together, less that of the same
run on tiny data. PSS divides each shared page among its users, so it counts shared data once.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.models import mlp
from benchmarks.races import BACKENDS, verdict

GIB = 2**30
TARGET = 1.2
WORKERS = 4
BATCH_SIZE = 512
ROWS_IN_A_GIB = GIB // (784 * 4)
# With a last partial batch of the same size, so that both runs compile the same programs.
TINY_ROWS = BATCH_SIZE + ROWS_IN_A_GIB % BATCH_SIZE


def main(toy: bool = False) -> None:
    rows, runs = (TINY_ROWS, 1) if toy else (ROWS_IN_A_GIB, 3)
    print(f"\nMemory added by 1 GiB of shared data, {WORKERS} workers: median of {runs}")
    for backend in BACKENDS:
        added = [_peak(backend, rows) - _peak(backend, TINY_ROWS) for _ in range(runs)]
        median, each = statistics.median(added), " ".join(f"{gib:.2f}" for gib in added)
        target = f"[target {TARGET}: {verdict(median <= TARGET)}]"
        print(f"  {backend:<11}{median:.2f} GiB ({each})  {target}", flush=True)


class Usage(NamedTuple):
    #: The peak, in bytes, of a process and all its descendants.
    memory: int
    seconds: float


def measure(command: Sequence[str], backend: str) -> Usage:
    """Run a command, and watch it from its first line of output until it ends."""
    environment = {**os.environ, "KERAS_BACKEND": backend}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        process.stdout.readline()
        threading.Thread(target=process.stdout.read, daemon=True).start()
        began, paused, peak = time.perf_counter(), 0.0, 0
        while process.poll() is None:
            before = time.perf_counter()
            peak = max(peak, _memory_of_family(process))
            paused += time.perf_counter() - before
            time.sleep(0.5)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{errors.read()[-4000:]}\nThe run on {backend} failed.")
    return Usage(peak, time.perf_counter() - began - paused)


def wait_for_all(folder: str, workers: int) -> None:
    """Keep the worker, so that each takes one trial and all are measured at once."""
    Path(folder, f"{os.getpid()}.done").touch()
    deadline = time.monotonic() + 300
    while len(list(Path(folder).glob("*.done"))) < workers:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Fewer than {workers} workers ran at once.")
        time.sleep(0.05)
    time.sleep(1)


def _memory_of_family(process: psutil.Process) -> int:
    """All stand still meanwhile, or a page that changes hands would be counted more than once."""
    family, total = [process], 0
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    try:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.suspend()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_full_info().pss
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.resume()
    return total


def _peak(backend: str, rows: int) -> float:
    """In GiB, from the moment when the data has been shared."""
    return (
        measure([sys.executable, "-m", "benchmarks.memory", "--train", str(rows)], backend).memory
        / GIB
    )


def _train(rows: int) -> None:
    import numpy as np

    import manyfit

    generator = np.random.default_rng(0)
    x = manyfit.share(generator.random((rows, 784), "float32"))
    y = generator.integers(10, size=rows)
    print("shared", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        results = manyfit.fit(
            mlp,
            x,
            y,
            params=manyfit.grid(lr=[1e-4, 3e-4, 1e-3, 3e-3]),
            batch_size=BATCH_SIZE,
            after=lambda model: wait_for_all(folder, WORKERS),
            processes=WORKERS,
            timeout=300,
            directory=folder,
            verbose=0,
        )
    assert all(trial.status == "completed" for trial in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny data twice, in one run")
    parser.add_argument("--train", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.train:
        _train(given.train)
    else:
        main(given.toy)
