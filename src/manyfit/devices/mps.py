"""Finds NVIDIA's Multi-Process Service. Workers join the user's daemon; manyfit starts none."""

from __future__ import annotations

import os


def pipe_directory() -> str:
    """Return the folder where CUDA looks for the daemon, here and in workers."""
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"


def daemon_runs() -> bool:
    """Tell by its files whether the daemon runs, since a container may not see the process."""
    names = ("control", "nvidia-cuda-mps-control.pid")
    return all(os.path.exists(os.path.join(pipe_directory(), name)) for name in names)
