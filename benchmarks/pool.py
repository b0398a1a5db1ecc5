"""The pool against its peers: start-up and empty tasks against loky, one array against joblib.

    python -m benchmarks.pool

Every measurement runs in a new interpreter, the contenders take turns, and the figure is the median
of three. All use two workers and their default settings.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

# Each program prints the seconds that it measured. Their tasks are defined in `__main__`, as in a
# user's script, so both sides send them by value.
EXECUTORS = {
    "manyfit": "import manyfit; pool = manyfit.Pool(2, devices='cpu')",
    "loky": "import loky; pool = loky.get_reusable_executor(2)",
}

IMPORTS = {name: f"import time; began = time.perf_counter(); import {name}\n" for name in EXECUTORS}

START_UP = """
import os, time
def pid(): time.sleep(0.001); return os.getpid()
began = time.perf_counter()
{executor}
workers = set()
while len(workers) < 2:
    workers.update(future.result() for future in [pool.submit(pid), pool.submit(pid)])
"""
REPORT = "print(time.perf_counter() - began)"

MANY_AT_ONCE = """
def empty(n): return n
began = time.perf_counter()
futures = [pool.submit(empty, n) for n in range(10_000)]
assert [future.result() for future in futures] == list(range(10_000))
"""

ONE_BY_ONE = """
def empty(n): return n
began = time.perf_counter()
assert [pool.submit(empty, n).result() for n in range(2_000)] == list(range(2_000))
"""

# Each task sums its own hundredth of the array. The clock includes import and start-up.
ONE_ARRAY = """
import time
import numpy as np
x = np.ones(2**27)
def part(x, n): return x[n * len(x) // 100 : (n + 1) * len(x) // 100].sum()
began = time.perf_counter()
{mapping}
assert sum(sums) == len(x)
"""
MAPPINGS = {
    "manyfit": """import manyfit
with manyfit.Pool(2, devices='cpu') as pool:
    sums = pool.starmap(part, [(x, n) for n in range(100)])""",
    "joblib": """from joblib import Parallel, delayed
sums = Parallel(n_jobs=2)(delayed(part)(x, n) for n in range(100))""",
}


class Race(NamedTuple):
    title: str
    programs: dict[str, str]
    show: Callable[[float], str]


def after_start_up(program: str) -> dict[str, str]:
    return {name: START_UP.format(executor=code) + program for name, code in EXECUTORS.items()}


RACES = [
    Race("The import alone", IMPORTS, lambda s: f"{s:.3f} s"),
    Race("Import, until both workers have answered", after_start_up(""), lambda s: f"{s:.3f} s"),
    Race(
        "An empty task, 10,000 at once", after_start_up(MANY_AT_ONCE), lambda s: f"{s * 100:.0f} us"
    ),
    Race("An empty task, one by one", after_start_up(ONE_BY_ONE), lambda s: f"{s * 500:.0f} us"),
    Race(
        "100 tasks over one 1 GiB array",
        {name: ONE_ARRAY.format(mapping=code) for name, code in MAPPINGS.items()},
        lambda s: f"{s:.2f} s",
    ),
]


def seconds(program: str, bytecode: str) -> float:
    # An editable install may have no bytecode, unlike the peers. One cache puts all on equal terms.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", program + REPORT]
    return float(subprocess.check_output(command, env=environment))


def main(runs: int = 3) -> None:
    with tempfile.TemporaryDirectory() as bytecode:
        for race in RACES:
            for program in race.programs.values():
                seconds(program, bytecode)  # Not counted: it fills the caches.
            times: dict[str, list[float]] = {name: [] for name in race.programs}
            for _ in range(runs):
                for name, program in race.programs.items():
                    times[name].append(seconds(program, bytecode))
            medians = {name: statistics.median(each) for name, each in times.items()}
            ours, theirs = medians.values()
            figures = "".join(f"{name:>9} {race.show(s):<8}" for name, s in medians.items())
            print(f"{race.title:<42}{figures}  {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    main(**vars(parser.parse_args()))
