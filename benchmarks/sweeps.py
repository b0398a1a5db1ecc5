"""Whole sweeps against their peers: `python -m benchmarks.sweeps [--help]`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import statistics
import sys
from collections.abc import Sequence

import psutil

from benchmarks.races import ALLOCATOR, Run, family_of, report, timed, verdict, watched
from benchmarks.ways import PLAIN, TUNED
from benchmarks.workloads import BEYOND_ARRAYS, SHARING, WORKLOADS

BACKENDS = ("jax", "tensorflow", "torch")
SWEEPS = WORKLOADS | BEYOND_ARRAYS | SHARING
PEERS = tuple(way for way in (*PLAIN, *TUNED) if way != "manyfit")
#: These meet every peer. The other workloads meet joblib, plain and tuned.
CONTESTED = ("mlp", "cnn")
#: How many times as fast as plain joblib manyfit means to be.
TARGETS = {"mlp": {"jax": 5, "tensorflow": 5}, "mlp128": {"jax": 10, "tensorflow": 10, "torch": 5}}
TARGET_OF_THE_MEAN = 2.5
#: How many times as fast as tuned joblib.
TUNED_TARGETS = {
    "tf.data": dict.fromkeys(BACKENDS, 3),
    "pydataset": dict.fromkeys(BACKENDS, 3),
    "stock": dict.fromkeys(BACKENDS, 1),
    "layers": {"torch": 3},
    "hook": dict.fromkeys(BACKENDS, 1.5),
    "table": {"jax": 5, "tensorflow": 10, "torch": 10},
}
ACCURACY_TOLERANCE = 0.01
#: The ways that listen on a port, and so run where only loopback exists.
_OFFLINE = ("Ray Tune", "KerasTuner")
_PACKAGES = {"Ray Tune": "ray", "Optuna": "optuna", "KerasTuner": "keras_tuner"}


def main(
    workloads: Sequence[str] = tuple(SWEEPS),
    backends: Sequence[str] = BACKENDS,
    peers: Sequence[str] = PEERS,
    runs: int = 3,
    toy: bool = False,
) -> None:
    missing = [p for p in peers if not importlib.util.find_spec(_PACKAGES.get(p, "joblib"))]
    if missing:
        print(f"Not installed, and so left out: {', '.join(missing)}")
    for backend in backends:
        gains = []
        for name in workloads:
            own = [p for p in peers if p not in missing and (name in CONTESTED or "joblib" in p)]
            seconds = _race(name, backend, own, runs, ["--toy"] * toy)
            if "joblib" in seconds and name in WORKLOADS:
                gains.append(seconds["joblib"] / seconds["manyfit"])
        if len(gains) > 1:
            mean = statistics.geometric_mean(gains)
            line = f"\nGeometric mean of {len(gains)} sweeps on {backend}: {mean:.2f}x joblib"
            if len(gains) == len(WORKLOADS):
                line += f"  [target {TARGET_OF_THE_MEAN}x: {verdict(mean >= TARGET_OF_THE_MEAN)}]"
            print(line)


def _race(
    name: str, backend: str, peers: Sequence[str], runs: int, flags: list[str]
) -> dict[str, float]:
    """The median seconds of each way."""
    measured: dict[str, list[Run]] = {way: [] for way in ("manyfit", *peers)}
    peaks = dict.fromkeys(measured, 0)
    for _ in range(runs):
        for way in measured:  # In turns, so that a slow spell of the machine falls on all of them.
            run, peak = run_once(name, way, backend, flags)
            measured[way].append(run)
            peaks[way] = max(peaks[way], peak)
    seconds = {way: statistics.median(run[0] for run in each) for way, each in measured.items()}

    print(f"\n{SWEEPS[name].about}, on {backend}: median of {runs}{', as a toy' * bool(flags)}")
    tables = {} if flags else {"joblib": TARGETS, "tuned joblib": TUNED_TARGETS}
    targets = {peer: table.get(name, {}).get(backend) for peer, table in tables.items()}
    report(measured, targets, ACCURACY_TOLERANCE)
    print("  Peak memory:", ", ".join(f"{way} {n / 2**30:.1f} GiB" for way, n in peaks.items()))
    if name in WORKLOADS:
        limit = timed("benchmarks.limit", [name, *flags], backend)[1]
        reached = limit / seconds["manyfit"]
        print(f"  The limit is {limit:.2f} s: manyfit reaches {reached:.0%} of it")
    if peers:
        fastest = min(peers, key=seconds.__getitem__)
        gain = seconds[fastest] / seconds["manyfit"]
        print(f"  The fastest peer is {fastest}: {gain:.2f}x  [target 1x: {verdict(gain >= 1)}]")
    sys.stdout.flush()
    return seconds


def run_once(name: str, way: str, backend: str, flags: Sequence[str]) -> tuple[Run, int]:
    """With the peak of the proportional set size of all its processes."""
    command = ["benchmarks.ways", name, way, *flags]
    if way in _OFFLINE:
        command = ["benchmarks.offline", sys.executable, "-m", *command]
    sizes = [0]

    def weigh(process: psutil.Process) -> None:
        sizes.append(0)
        for member in family_of(process):
            with contextlib.suppress(psutil.Error):
                sizes[-1] += member.memory_full_info().pss

    run = watched(command[0], command[1:], backend, ALLOCATOR if way in TUNED else {}, weigh)
    return run, max(sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SWEEPS, default=tuple(SWEEPS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="two points and two batches of each")
    main(**vars(parser.parse_args()))
