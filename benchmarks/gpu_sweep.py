"""All that needs a real GPU: `python -m benchmarks.gpu_sweep [PART ...] [--help]`.

It needs a checkout, pytest, joblib, manyfit's dependencies and CUDA builds of the frameworks, but
no installation and no network. Each case prints a line of JSON as it ends. The parts are:

probe    the sweeps of `manyfit doctor --benchmark`
tests    the tests in `tests/gpu`
sweeps   whole processes against a loop, joblib and a `vmap` that is written by hand
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import gpu_ways
from benchmarks.races import kill_family
from benchmarks.suite import ON_A_GPU

ROOT = Path(__file__).resolve().parents[1]
PARTS, BACKENDS = ("probe", "tests", "sweeps"), ("jax", "torch")
#: How many times as fast as the plain loop, the fastest tuned peer and the hand-written stack.
TARGETS = {"mlp64": (30, 10, 0.5), "mlp64 long": (30, 10, 0.5), "cnn8": (None, 2, None)}

Figures = dict[str, Any]


class Bench:
    """Runs the cases of one backend as processes, each of which has what is left of the time."""

    def __init__(self, backend: str, deadline: float, options: argparse.Namespace) -> None:
        self._backend, self._deadline, self._options = backend, deadline, options
        self._flags = ["--toy"] * options.toy

    def probe(self) -> Iterator[Figures]:
        lines = self._output("manyfit.cli.benchmark.measuring", *self._options.cases)
        return (json.loads(line) for line in lines if line.startswith('{"case"'))

    def tests(self) -> Iterator[Figures]:
        for line in self._output("pytest", "tests/gpu", "-m", "gpu", "-v", "--tb=short"):
            if ended := re.match(r"tests\S*::(?P<test>\S+) (?P<outcome>[A-Z]+)", line):
                yield ended.groupdict()
            else:
                print(line, end="", file=sys.stderr)

    def sweeps(self) -> Iterator[Figures]:
        #: A peer's sample stands for each sweep that differs only in its epochs.
        samples: dict[object, tuple[float, Figures]] = {}
        for name in self._options.workloads:
            workload, seconds = ON_A_GPU[name], {}
            workload = workload.toy() if self._flags else workload
            for way in filter(gpu_ways.ways_for(workload).__contains__, self._options.ways):
                key = way, name if way in gpu_ways.WHOLE else workload.build
                if key not in samples:
                    began = time.perf_counter()
                    *_, last = self._output("benchmarks.gpu_ways", name, way, *self._flags)
                    samples[key] = time.perf_counter() - began, json.loads(last)
                seconds[way] = round(gpu_ways.whole_seconds(workload, *samples[key]), 1)
                yield {"sweep": name, "way": way, "seconds": seconds[way], **samples[key][1]}
            if "manyfit" in seconds:
                yield {"sweep": name, **_ratios(seconds, TARGETS[name])}

    def _output(self, *command: str) -> Iterator[str]:
        """Yield a module's lines as they come, and raise if it fails or the time is up."""
        left = self._deadline - time.monotonic()
        with (
            tempfile.TemporaryDirectory() as cache,  # Nothing has been compiled or timed yet.
            subprocess.Popen(
                [sys.executable, "-u", "-m", *command],
                cwd=ROOT,
                env=os.environ | {"KERAS_BACKEND": self._backend, "MANYFIT_CACHE_DIR": cache},
                stdout=subprocess.PIPE,
                text=True,
            ) as child,
        ):
            alarm = threading.Timer(left, kill_family, [child.pid])
            alarm.start()
            try:
                yield from child.stdout or ()
                child.wait()
            finally:
                alarm.cancel()
        if time.monotonic() >= self._deadline:
            raise TimeoutError(f"the time was up during {' '.join(command)}")
        if child.returncode:
            raise ChildProcessError(f"{' '.join(command)} ended with {child.returncode}")


def main(arguments: Sequence[str] = ()) -> int:
    options = _parser().parse_args(arguments)
    deadline, has_failed = time.monotonic() + options.seconds, False
    with _importable(options.wheels):
        from manyfit.devices.gpus import visible_gpus

        if not (gpus := [gpu.name for gpu in visible_gpus()]):
            print("Skipped: there is no GPU here.")
            return 0
        print(json.dumps({"gpus": gpus, "simulated": "MANYFIT_SIMULATED_GPUS" in os.environ}))
        for part in options.parts or PARTS:
            for backend in options.backends:
                for figures in _until_an_error(getattr(Bench(backend, deadline, options), part)()):
                    print(json.dumps({"part": part, "backend": backend, **figures}), flush=True)
                    has_failed |= "error" in figures
    return int(has_failed)


def _until_an_error(cases: Iterable[Figures]) -> Iterator[Figures]:
    try:
        yield from cases
    except (TimeoutError, ChildProcessError) as error:
        yield {"error": str(error)}


def _ratios(seconds: dict[str, float], targets: Sequence[float | None]) -> Figures:
    tuned = [time for way, time in seconds.items() if way.startswith("tuned")]
    peers = {
        "for loop": seconds.get("for loop"),
        "fastest tuned peer": min(tuned, default=None),
        "vmap by hand": seconds.get("vmap by hand"),
    }
    return {
        peer: {"ratio": round(time / seconds["manyfit"], 2), "target": target}
        for (peer, time), target in zip(peers.items(), targets, strict=True)
        if time
    }


@contextlib.contextmanager
def _importable(wheels: Path | None) -> Iterator[None]:
    """Let this process and its children import the checkout, and the wheels that are missing."""
    with tempfile.TemporaryDirectory() as unpacked:
        for wheel in wheels.glob("*.whl") if wheels else ():
            if not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(unpacked)
        sys.path[:0] = paths = [str(ROOT / "src"), unpacked]
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *inherited])
        yield


def _parser() -> argparse.ArgumentParser:
    def part(name: str) -> str:
        return PARTS[PARTS.index(name)]

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, ways = parser.add_argument, (*gpu_ways.WHOLE, *gpu_ways.SAMPLED)
    add("parts", nargs="*", type=part, help="default: all")
    add("--backends", nargs="+", choices=(*BACKENDS, "tensorflow"), default=BACKENDS)
    add("--cases", nargs="+", default=(), help="of the probe, such as MLP or CNN")
    add("--workloads", nargs="+", choices=ON_A_GPU, default=tuple(ON_A_GPU))
    add("--ways", nargs="+", choices=ways, default=ways)
    add("--wheels", type=Path, help="a folder of wheels to use where not installed")
    add("--seconds", type=float, default=570, help="the time limit for all")
    add("--toy", action="store_true", help="two points and two batches of each sweep")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
