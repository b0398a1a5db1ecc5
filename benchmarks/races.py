"""What the benchmarks that time whole processes against peers have in common."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

BACKENDS = ("jax", "tensorflow", "torch")
_LONGEST = 3600

#: glibc's allocator, set as manyfit sets it in its workers.
ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}

#: The seconds from starting a process to its exit, and its best validation accuracy.
Run = tuple[float, float]


def one_thread_each() -> None:
    """For a peer's workers. joblib does this for BLAS and OpenMP, but not for the frameworks."""
    for name in ("PJRT_NPROC", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[name] = "1"


def hide_tensorflow() -> None:
    """On other backends, act as if it were not installed: Keras would take seconds to import it."""
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        sys.modules.setdefault("tensorflow", None)


def timed(module: str, arguments: Sequence[str], backend: str, **variables: str) -> Run:
    """Run a module that prints its accuracy last."""
    seconds, output = watched(module, arguments, backend, variables, lambda process: None)
    return seconds, float(output.split()[-1])


def watched(
    module: str,
    arguments: Sequence[str],
    backend: str,
    variables: Mapping[str, str],
    look: Callable[[psutil.Process], object],
) -> tuple[float, str]:
    """Return a module's seconds and its output, after a `look` at its process once a second."""
    began = time.perf_counter()
    with psutil.Popen(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, **variables, "KERAS_BACKEND": backend},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=1)
                break
            except subprocess.TimeoutExpired:
                look(process)
            if time.perf_counter() - began > _LONGEST:
                kill_family(process.pid)
    if process.returncode:
        raise SystemExit(f"{module} {' '.join(arguments)} failed with {backend}:\n{errors}")
    return time.perf_counter() - began, output


def family_of(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_family(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in family_of(psutil.Process(pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def report(
    measured: Mapping[str, Sequence[Run]],
    targets: Mapping[str, float | None],
    accuracy_tolerance: float | None = None,
) -> None:
    """A line for each way. `targets` has how many times as fast as a peer manyfit means to be."""
    medians = {
        way: [statistics.median(column) for column in zip(*runs, strict=True)]
        for way, runs in measured.items()
    }
    our_seconds, our_accuracy = medians["manyfit"]
    for way, (seconds, accuracy) in medians.items():
        each = " ".join(f"{run[0]:.1f}" for run in measured[way])
        line = f"  {way:<14}{seconds:6.1f} s ({each})  best accuracy {accuracy:.4f}"
        if way != "manyfit":
            line += f"  manyfit is {seconds / our_seconds:.2f}x as fast"
        if target := targets.get(way):
            line += f"  [target {target:g}x: {verdict(seconds / our_seconds >= target)}]"
            if accuracy_tolerance is not None:
                is_close = abs(accuracy - our_accuracy) <= accuracy_tolerance
                line += f" [accuracy: {verdict(is_close)}]"
        print(line, flush=True)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
