"""Runs programs under real Ray, MPI and Slurm, always in a network namespace that leads nowhere."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

MARKS = [
    pytest.mark.cluster,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="hosts are simulated by namespaces"),
    pytest.mark.usefixtures("namespaces"),
]
ROOT = Path(__file__).parents[1]
OFFLINE = [sys.executable, "-m", "benchmarks.offline"]
TESTBED = [sys.executable, "-m", "benchmarks.testbed"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider"]
#: The testbed's engines that start MPI ranks: MPICH, Open MPI and Slurm.
LAUNCHERS = ["mpi", "openmpi", "srun"]
_QUICKLY = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def run(command, timeout=120, **variables):
    path = os.pathsep.join(filter(None, [f"{ROOT}/tests", f"{ROOT}", os.getenv("PYTHONPATH")]))
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path, **_QUICKLY, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output = process.communicate(timeout=timeout)
    except BaseException:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        raise
    return subprocess.CompletedProcess(command, process.returncode, *output)
