"""The suite against the fastest tuned peer: `python -m benchmarks.sweeps [--help]`."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from benchmarks.races import ALLOCATOR, BACKENDS, family_of, verdict, watched
from benchmarks.suite import SUITE, TARGET_OF_THE_MEAN, TARGETS
from benchmarks.ways import PEERS, PLAIN
from benchmarks.workloads import FILES

#: The ways that listen on a port, and so run where only loopback exists.
_OFFLINE = ("Ray Tune", "KerasTuner")


class Outcome(NamedTuple):
    #: With those that are reckoned.
    seconds: float
    reckoned: float
    accuracy: float
    #: The peak of the proportional set size of all its processes.
    memory: float


class Sweeps:
    """Times whole processes on one backend."""

    def __init__(self, backend: str, files: str, flags: Sequence[str]) -> None:
        self._backend, self._files, self._flags = backend, files, flags
        self._start = self._run("quick", "start").seconds
        print(f"\nOn {backend}, where a peer's start takes {self._start:.1f} s", flush=True)

    def race(self, name: str, peers: Sequence[str], runs: int) -> float:
        """Return how many times as fast as the fastest of these peers manyfit is."""
        ways = ("manyfit", *peers)
        self._run(name, "prepare")
        # In turns, so that a slow spell of the machine falls on all of them.
        rounds = [[self._run(name, way) for way in ways] for _ in range(runs)]
        print(f"{SUITE[name].about}: median of {runs}")
        ours, *theirs = map(_summary, ways, zip(*rounds, strict=True))
        gain = min(theirs) / ours
        target = dict(zip(BACKENDS, TARGETS.get(name, (1, 1, 1)), strict=True))[self._backend]
        start = f"the start is {self._start / min(theirs):.0%} of the peer's time"
        print(f"  {gain:.2f}x  [target {target}x: {verdict(gain >= target)}]; {start}", flush=True)
        return gain

    def _run(self, name: str, way: str) -> Outcome:
        command = ["benchmarks.ways", name, way, *self._flags]
        if way in _OFFLINE:
            command = ["benchmarks.offline", sys.executable, "-m", *command]
        variables = {FILES: self._files, **({} if way in PLAIN else ALLOCATOR)}
        sizes = [0]

        def weigh(process: psutil.Process) -> None:
            sizes.append(0)
            for member in family_of(process):
                with contextlib.suppress(psutil.Error):
                    sizes[-1] += member.memory_full_info().pss

        seconds, output = watched(command[0], command[1:], self._backend, variables, weigh)
        reckoned, accuracy = map(float, output.split()[-2:])
        return Outcome(seconds + reckoned, reckoned, accuracy, max(sizes))


def _summary(way: str, outcomes: Sequence[Outcome]) -> float:
    """Print the medians of a way's runs, and return its seconds."""
    median = Outcome(*map(statistics.median, zip(*outcomes, strict=True)))
    each = " ".join(f"{outcome.seconds:.1f}" for outcome in outcomes)
    line = f"  {way:<14}{median.seconds:6.1f} s ({each})  {median.memory / 2**30:.1f} GiB"
    line += f"  best accuracy {median.accuracy:.4f}"
    print(line + f"  {median.reckoned:.1f} s are reckoned" * bool(median.reckoned))
    return median.seconds


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=SUITE, default=tuple(SUITE))
    add("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    add("--peers", nargs="+", choices=PEERS, default=["tuned joblib"])
    add("--runs", type=int, default=1)
    add("--cut", default="inf", help="the seconds after which the rest of joblib's is reckoned")
    add("--toy", action="store_true", help="two points and two batches of each")
    given = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as files:
        for backend in given.backends:
            sweeps = Sweeps(backend, files, ["--cut", given.cut, *["--toy"] * given.toy])
            gains = [sweeps.race(name, given.peers, given.runs) for name in given.workloads]
            mean = statistics.geometric_mean(gains)
            target = f"  [target {TARGET_OF_THE_MEAN}x: {verdict(mean >= TARGET_OF_THE_MEAN)}]"
            line = f"Geometric mean of {len(gains)}: {mean:.2f}x; the worst: {min(gains):.2f}x"
            print(line + target * (len(gains) == len(SUITE)))


if __name__ == "__main__":
    main(sys.argv[1:])
