"""What a cluster costs: `python -m benchmarks.clusters [--help]`. Linux only.

Each engine is started once, by `benchmarks.testbed`, which runs this module again inside it.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from benchmarks import stock, testbed
from benchmarks.races import Run, one_thread_each, report, verdict
from benchmarks.suite import MLPS
from benchmarks.ways import tuned
from benchmarks.workloads import Workload

PARTS = ("one-host", "tune", "bytes", "coordinator")
ENGINES = ("ray", "mpi")
GPUS = 1000
MOST_SLOWDOWN, LEAST_AGAINST_TUNE, MOST_BYTES = 1.15, 3.0, 1.1


def main(parts: Sequence[str] = PARTS, runs: int = 1, tiny: bool = False) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    cores = len(os.sched_getaffinity(0))
    sizes = ["--runs", str(runs), *["--tiny"] * tiny]

    def inside(engine: str, part: str, *options: str) -> None:
        again = [sys.executable, "-m", "benchmarks.clusters", "--inside", engine, *sizes]
        command = testbed.command_for(engine, *again, "--parts", part, options=options)
        subprocess.run(command, check=True)

    if "one-host" in parts:
        print(f"\n{_sweep(tiny).about}, on one host: median of {2 * runs}")
        inside("ray", "one-host", "--hosts=1", f"--cores={cores}")
        inside("mpi", "one-host", "--hosts=1", f"--ranks={cores + 1}", "--only-first")
    if "tune" in parts:
        print(f"\n{_sweep(tiny).about}, on a Ray of two hosts: median of {runs}")
        inside("ray", "tune", f"--cores={max(1, cores // 2)}")
    if "bytes" in parts:
        print("\nBytes sent to another host, by its network interface's count")
        for engine in ENGINES:
            inside(engine, "bytes", "--only-first")
    if "coordinator" in parts:
        print("\nOne coordinator, with half of its workers on another host")
        for engine in ENGINES:
            inside(engine, "coordinator", "--only-first")
        from benchmarks.coordinator import rates_among

        workers = 20 if tiny else GPUS
        _print_rates(f"{workers:,} simulated workers, by the clock", *rates_among(workers))


def one_host(engine: str, runs: int, tiny: bool) -> None:
    """Whole calls of `fit`, with their workers' start. The engine's own start is told apart."""
    import manyfit

    began = time.perf_counter()
    manyfit.Pool(1, cluster=engine).terminate()
    start = time.perf_counter() - began
    sweep = _sweep(tiny)
    data = sweep.load()
    seconds: dict[str | None, list[float]] = {None: [], engine: []}
    for way in (None, engine, engine, None) * runs:  # A machine that drifts favours neither.
        seconds[way].append(_fit(sweep, data, cluster=way)[0])
    local, ours = map(statistics.median, seconds.values())
    print(
        f"  {engine}: {ours:.1f} s against {local:.1f} s locally, {ours / local:.2f}x "
        f"[target {MOST_SLOWDOWN}x: {verdict(ours / local <= MOST_SLOWDOWN)}]; "
        f"joining it took {start:.1f} s"
    )


def against_tune(engine: str, runs: int, tiny: bool) -> None:
    import ray

    ray.init(log_to_driver=False, logging_level="ERROR")
    sweep = _sweep(tiny)
    data = sweep.load()
    measured: dict[str, list[Run]] = {"manyfit": [], "Ray Tune": [], "tuned Tune": []}
    for _ in range(runs):
        measured["manyfit"].append(_fit(sweep, data, cluster="ray"))
        measured["Ray Tune"].append(_tune(sweep, data, is_tuned=False))
        measured["tuned Tune"].append(_tune(sweep, data, is_tuned=True))
    report(measured, dict.fromkeys(("Ray Tune", "tuned Tune"), LEAST_AGAINST_TUNE))


def bytes_per_host(engine: str, runs: int, tiny: bool) -> None:
    """Two workers there read all of the data, in 32 tasks."""
    import numpy as np

    import manyfit

    x = manyfit.share(np.random.default_rng(0).random((2**24 if tiny else 2**28) // 8))
    before = testbed.bytes_sent_to("node2")
    with manyfit.Pool(4, cluster=engine) as pool:
        seen: set[str] = set()
        while "node2" not in seen:
            seen.update(pool.map(lambda _: x.sum() and os.uname().nodename, range(32), 1))
    ratio = (testbed.bytes_sent_to("node2") - before) / x.nbytes
    print(
        f"  {engine}: {ratio:.3f}x the {x.nbytes >> 20} MiB of data "
        f"[target {MOST_BYTES}x: {verdict(ratio <= MOST_BYTES)}]"
    )


def coordinator(engine: str, runs: int, tiny: bool) -> None:
    from benchmarks.coordinator import rates

    _print_rates(f"{engine}, by CPU time", *rates(engine, 20 if tiny else 300))


def _print_rates(label: str, trials: float, epochs: float) -> None:
    print(
        f"  {label}: {trials:.0f} trials or {epochs:.0f} epochs a second.\n"
        f"      It keeps up with {GPUS:,} GPUs whose trials take over {GPUS / trials:.1f} s, and "
        f"whose epochs over {GPUS / epochs:.2f} s"
    )


def _sweep(tiny: bool) -> Workload:
    return MLPS.toy() if tiny else MLPS


def _fit(sweep: Workload, data: Any, cluster: str | None) -> Run:
    import manyfit

    x, y, validation = data
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        results = manyfit.fit(
            sweep.build,
            x,
            y,
            params=sweep.points,
            epochs=sweep.epochs,
            batch_size=sweep.batch_size,
            validation_data=validation,
            monitor="val_accuracy",
            directory=folder,
            verbose=0,
            cluster=cluster,
        )
        assert all(trial.status == "completed" for trial in results)
        return time.perf_counter() - began, results.best.metrics["val_accuracy"]


def _tune(sweep: Workload, data: Any, is_tuned: bool) -> Run:
    """With its actors reused, one thread for each, and the data in Ray's object store."""
    from ray import tune

    def train(config: dict[str, Any], data: Any) -> dict[str, float]:
        one_thread_each()
        own = tuned(sweep, f"{folder}/cache") if is_tuned else sweep
        return {"accuracy": stock.train(own, own.points[config["point"]], data).accuracy}

    # It needs a folder that all hosts see, as they do the home folder.
    with (
        tempfile.TemporaryDirectory(dir=os.environ["HOME"]) as folder,
        contextlib.redirect_stdout(sys.stderr),
    ):
        began = time.perf_counter()
        results = tune.Tuner(
            tune.with_parameters(train, data=data),
            param_space={"point": tune.grid_search(list(range(len(sweep.points))))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        assert not results.errors, results.errors[0]
        return time.perf_counter() - began, max(result.metrics["accuracy"] for result in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="only to see that it works")
    parser.add_argument("--inside", choices=ENGINES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if given.inside is None:
        main(given.parts, given.runs, given.tiny)
    else:
        measures = dict(
            zip(PARTS, (one_host, against_tune, bytes_per_host, coordinator), strict=True)
        )
        measures[given.parts[0]](given.inside, given.runs, given.tiny)
