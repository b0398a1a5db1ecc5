"""`manyfit doctor`, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest

from gpus import GIB

#: What the probe uses of a PyTorch that has two GPUs.
TORCH_ON_GPUS = """
from unittest.mock import MagicMock
__version__, ones, nn, cuda = "9.9", MagicMock(), MagicMock(), MagicMock()
cuda.device_count.return_value = 2
"""


def doctor(*options, inside=()):
    command = [*inside, sys.executable, "-m", "manyfit", "doctor", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_says(report, *patterns):
    assert not [pattern for pattern in patterns if not re.search(pattern, report)], report


@pytest.fixture
def frameworks(tmp_path, monkeypatch):
    """Replaces each framework by a module with this source, or by none."""

    def set_up(**sources):
        missing = {"tensorflow", "jax", "torch"} - sources.keys()
        hide = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
        for name, source in {**sources, "sitecustomize": hide}.items():
            (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return set_up


def test_it_shows_the_gpus_their_holders_and_what_each_real_framework_sees(machine):
    machine("txnl").hold(0, 12 * GIB, os.getpid())
    assert_says(
        doctor("--timeout=170"),
        r"Driver: 550",
        r"gpu:0  Tesla T4, 2.8 GiB of 14.8 GiB free \(GPU-00000000\)",
        rf"held by process {os.getpid()} \(.*\) with 12.0 GiB",
        r"exclusive mode, which admits one process.\n.*-c DEFAULT",
        r"does not tell the memory of gpu:2.*\n.*per_gpu",
        r"GPU 3 does not answer",
        r"MPS: not running",
        r"TensorFlow sees only the CPU.*\n.*tensorflow\[and-cuda\]",
        r"JAX sees only the CPU.*\n.*jax\[cuda12\]",
        r"PyTorch sees only the CPU.*\n.*pytorch.org",
        r"Cores: \d+.*\n  Memory: .* free .*\n  Shared memory: /dev/shm has",
    )


def test_a_framework_that_fails_crashes_or_hangs_is_reported(machine, frameworks):
    machine("")
    frameworks(
        tensorflow="raise ImportError('[bold]libcudnn.so.9 is missing')",
        jax="import os; os.kill(os.getpid(), 4)",
    )
    assert_says(
        doctor(),
        r"no NVIDIA driver.*\n.*--gpus all",
        r"TensorFlow failed .*ImportError: \[bold\]libcudnn.so.9 is missing\n.*Reinstall",
        r"JAX was killed by SIGILL",
        r"PyTorch: not installed",
    )
    frameworks(tensorflow="len._tf_api_names = ()")  # As TensorFlow 2.22 does to NumPy 2.6.
    assert_says(doctor(), r'TensorFlow failed .*\n.*pip install "numpy<2.6"')
    frameworks(torch="import time; time.sleep(600)")
    assert_says(doctor("--timeout=0.5"), r"PyTorch did not answer within 0.5 seconds")


def test_a_sound_machine_has_no_problems(machine, frameworks, monkeypatch):
    machine("tt").run_mps()
    frameworks(torch=TORCH_ON_GPUS)
    for name, value in ("KERAS_BACKEND", "torch"), ("NCCL_SHM_DISABLE", "1"):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert_says(doctor(), "MPS: running", "PyTorch 9.9: sees 2 GPUs", "No problems found")


def test_mistakes_in_the_setup_each_get_a_remedy(machine, frameworks, monkeypatch):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    machine("ttt", visible="0,1,7")
    frameworks(torch=TORCH_ON_GPUS)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".5")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    assert_says(
        doctor(inside=["unshare", "-rm", "sh", "-c", mount, "sh"]),
        r"'0,1,7' names no GPU.*\n.*nvidia-smi -L",
        r"PREALLOCATE=true.*\n.*Unset it",
        r"JAX refuses to start with both",
        r"backend is 'jax'.*\n.*KERAS_BACKEND=torch",
        r"/dev/shm has 64.0 MiB",
        r"NCCL.*\n.*--shm-size=1g",
    )
