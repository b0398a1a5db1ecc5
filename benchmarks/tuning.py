"""Finds a peer's best options of `compile`: `python -m benchmarks.tuning [WORKLOAD ...]`.

It prints the CPU seconds of a trial with each, on the backend that KERAS_BACKEND names. The best
ones are written into `benchmarks.suite`.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import time

from benchmarks.races import one_thread_each
from benchmarks.stock import train
from benchmarks.suite import SUITE
from benchmarks.workloads import Hooked, Workload

#: The first is tried with and without XLA.
_STEPS = (64, 8, 512, 1)


def seconds_by_options(workload: Workload) -> dict[tuple[int, bool | str], float]:
    """Return the seconds for each `steps_per_execution` and `jit_compile` that was tried."""
    data, point = workload.load(), workload.points[len(workload.points) // 2]
    is_tensorflow = os.environ["KERAS_BACKEND"] == "tensorflow"
    # JAX's cache spares most of the compiling, where a worker's points differ only in their rate.
    is_cached = not is_tensorflow and point.keys() == {"lr"}
    sharing = len(workload.points) / (os.cpu_count() or 1) if is_cached else 1

    @functools.cache
    def seconds(steps: int, xla: bool | str) -> float:
        options = {"steps_per_execution": steps, "jit_compile": xla}
        trained = train(workload, point | options, data, 0, time.process_time)
        compiling = trained.ended - trained.began + trained.cut_off - trained.epochs
        return trained.epochs + compiling / sharing

    train(workload.toy(), point, workload.toy().load())  # It warms up.
    lengths = (1,) if isinstance(workload, Hooked) else _STEPS  # A hook would miss batches.
    kinds = (False, True) if is_tensorflow else ("auto",)
    best = min(kinds, key=lambda xla: seconds(lengths[0], xla))
    tried = [*((lengths[0], xla) for xla in kinds), *((steps, best) for steps in lengths)]
    return {options: seconds(*options) for options in tried}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[n for n in SUITE if SUITE[n].tuned])
    parser.add_argument("--toy", action="store_true", help="two batches of each")
    given = parser.parse_args()
    one_thread_each()
    importlib.import_module("tensorflow")  # Before `train` hides it, since some need it.
    for name in given.workloads:
        found = seconds_by_options(SUITE[name].toy() if given.toy else SUITE[name])
        ranked = (f"{options} {found[options]:.1f} s" for options in sorted(found, key=found.get))
        print(f"{name:<12}{', '.join(ranked)}", flush=True)


if __name__ == "__main__":
    main()
