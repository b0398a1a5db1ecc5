"""A machine with GPUs, for the real nvidia-ml-py: here, in workers and in subprocesses."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

MIB, GIB = 2**20, 2**30
T4, A100 = 15109 * MIB, 40 * GIB


class Machine:
    """`machine("tttt", visible="3,1")` is four T4s under that CUDA_VISIBLE_DEVICES.

    devices/nvml.c lists the letters. The methods take a GPU's place among those letters, and act
    at once, on every process. With `simulated=False`, a framework that sees no GPU is an error.
    """

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch

    def __call__(self, gpus, visible=None, *, simulated=True):
        for file in self._folder.iterdir():
            file.unlink()
        variables = {
            "FAKE_GPUS": gpus,
            "FAKE_GPU_STATE": str(self._folder),
            "CUDA_DEVICE_ORDER": None,
            "CUDA_VISIBLE_DEVICES": visible,
            "CUDA_MPS_PIPE_DIRECTORY": str(self._folder),
            "MANYFIT_SIMULATED_GPUS": "1" if simulated else None,
        }
        for name, value in variables.items():
            if value is None:
                self._monkeypatch.delenv(name, raising=False)
            else:
                self._monkeypatch.setenv(name, value)
        return self

    def fuse(self, gpu, how="lost"):
        """Return a path for a task to `touch()`. Then the GPU is "lost", or its memory "faulty"."""
        return self._folder / f"{gpu}.{how}"

    def fail(self, gpu, how="lost"):
        self.fuse(gpu, how).touch()

    def resize(self, gpu, total):
        (self._folder / f"{gpu}.total").write_text(str(total))

    def hold(self, gpu, memory, pid=4_999_999):
        with open(self._folder / f"{gpu}.holders", "a") as holders:
            print(pid, memory, file=holders)

    def refuse(self, call):
        """Answer "not supported" to a call, such as "nvmlDeviceGetMemoryInfo", on every GPU."""
        (self._folder / call).touch()

    def run_mps(self):
        """Leave the files that a running MPS daemon has in its pipe directory."""
        (self._folder / "control").touch()
        (self._folder / "nvidia-cuda-mps-control.pid").write_text(str(os.getpid()))


@pytest.fixture(scope="session")
def _stand_in_nvml(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVML is built for Linux")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parent / "devices" / "nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def machine(_stand_in_nvml, monkeypatch, tmp_path_factory):
    import pynvml

    # In place of the driver that it would load, or that an earlier test has made it load.
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(_stand_in_nvml)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(_stand_in_nvml.parent), prepend=os.pathsep)
    return Machine(tmp_path_factory.mktemp("gpus"), monkeypatch)
