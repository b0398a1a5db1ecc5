"""What keeping a run costs: `python -m benchmarks.runs [--help]`.

Two whole runs differ by more than checkpoints cost, so these are timed directly, in every process.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import manyfit
from benchmarks.models import mlp
from benchmarks.races import verdict
from benchmarks.suite import MLPS
from benchmarks.ways import with_manyfit
from manyfit.runs import files, records
from manyfit.runs.directory import MANIFEST

MOST_SHARE = 0.05
MOST_SECONDS_TO_OPEN = 1.5
_LOG = "BENCHMARK_LOG"
_OPENING = """
import sys, time
from manyfit import open_run
began = time.perf_counter()
count = len(open_run(sys.argv[1]))
print(count, time.perf_counter() - began)
"""


def main(
    backends: Sequence[str] = ("jax",), runs: int = 3, trials: int = 10_000, toy: bool = False
) -> None:
    for backend in backends:
        print(f"\nCheckpoints in the sweep of 16 MLPs, on {backend}: {runs} runs")
        shares = [_share_of_checkpoints(backend, toy) for _ in range(runs)]
        share = statistics.median(shares)
        print(f"  median {share:.1%}  [target {MOST_SHARE:.0%}: {verdict(share <= MOST_SHARE)}]")
    seconds = statistics.median(_seconds_to_open(trials, runs))
    is_met = seconds <= MOST_SECONDS_TO_OPEN * trials / 10_000
    print(f"\nOpening {trials:,} trials of 10 epochs: {seconds:.2f} s  [target: {verdict(is_met)}]")


def _share_of_checkpoints(backend: str, toy: bool) -> float:
    """As if nothing else went on meanwhile, though the other workers train."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", f"from benchmarks.runs import sweep; sweep({toy})"],
            env={**os.environ, "KERAS_BACKEND": backend, _LOG: str(log)},
            check=True,
        )
        whole = time.perf_counter() - began
        seconds: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for label, spent in map(str.split, log.read_text().splitlines()):
            seconds[label] += float(spent)
            counts[label] += 1
    assert counts["snapshots"] >= counts["writes"] >= len(MLPS.points), counts
    parts = ", ".join(f"{counts[label]} {label} {spent:.2f} s" for label, spent in seconds.items())
    print(f"  {seconds.total() / whole:.1%} of {whole:.1f} s: {parts}", flush=True)
    return seconds.total() / whole


def sweep(toy: bool) -> None:
    from manyfit.training.inspection.fingerprints import arrays
    from manyfit.training.resume.run_store import RunStore

    # CPU time, since these threads wait for a core and for the disk while workers train.
    _clock(RunStore, "_write", "writes", time.thread_time)
    _clock(arrays, "_crc", "checksums", time.thread_time)
    with_manyfit(replace(MLPS, build=clocked_mlp, train_rows=64 if toy else MLPS.train_rows))


def clocked_mlp(lr: float) -> Any:
    from manyfit.training.trainer.live_trial import LiveTrial

    _clock(LiveTrial, "snapshot", "snapshots", time.perf_counter)
    return mlp(lr)


def _clock(owner: Any, name: str, label: str, now: Callable[[], float]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def clocked(*arguments: Any) -> Any:
        began = now()
        result = function(*arguments)
        spent = now() - began
        with open(os.environ[_LOG], "a") as log:
            print(label, spent, file=log)
        return result

    if not hasattr(function, "__wrapped__"):
        setattr(owner, name, clocked)


def _seconds_to_open(count: int, runs: int) -> list[float]:
    """Each time in a new process. The trials are copies of a real one's record."""
    x, y, validation = MLPS.toy().load()
    with tempfile.TemporaryDirectory() as folder:
        options = {"epochs": 10, "validation_data": validation, "directory": folder, "verbose": 0}
        (trial,) = manyfit.fit(mlp, x, y, params=[{"lr": 0.01}], **options)
        record = (trial.directory / records.RECORD).read_text()
        names = [f"lr={number}" for number in range(count)]
        for name in names:
            trial.directory.with_name(name).mkdir()
            path = trial.directory.with_name(name) / records.RECORD
            path.write_text(record.replace(trial.name, name))
        manifest = Path(folder, MANIFEST)
        manifest.write_bytes(files.to_json(files.read_json(manifest) | {"trials": names}))
        command = [sys.executable, "-c", _OPENING, folder]
        printed = [subprocess.check_output(command).split() for _ in range(runs)]
    assert all(int(found) == count for found, _ in printed)
    return [float(seconds) for _, seconds in printed]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=("jax",))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--toy", action="store_true", help="two batches to an epoch")
    main(**vars(parser.parse_args()))
