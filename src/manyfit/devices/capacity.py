"""Estimates how many workers a GPU and the host can take now, and says why no more."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from manyfit.devices import mps
from manyfit.devices.holders import name_holders
from manyfit.devices.nvml import Gpu
from manyfit.devices.placement import CONTEXT_BYTES
from manyfit.system.memory import available_memory, format_bytes

#: The least of a GPU that is worth starting a worker for.
_GPU_BYTES = CONTEXT_BYTES + 256 * 2**20
#: What a worker takes of the host once it has imported Keras, on the heaviest backend.
_HOST_BYTES = 750 * 2**20

UNBOUNDED = sys.maxsize


class Capacity(NamedTuple):
    """A number of workers, what bounds the number, and how to raise it."""

    workers: int
    reason: str = ""
    """For a GPU, these words follow its name in a sentence."""
    remedy: str = ""


def gpu_capacity(gpu: Gpu) -> Capacity:
    if gpu.failure:
        return Capacity(0, gpu.failure, "Reset it or reboot; `nvidia-smi -q` tells more.")
    if gpu.is_divided:  # A GPU with instances is listed as those. A reboot removes them.
        remedy = "An administrator can make one with `nvidia-smi mig -cgi PROFILE -C`."
        return Capacity(0, "is in MIG mode, and has no instance", remedy)
    allow = f"An administrator can change that: `nvidia-smi -i {gpu.uuid} -c DEFAULT`."
    if gpu.mode == "prohibited":
        return Capacity(0, "is in prohibited mode, which admits no process", allow)
    by_memory = _capacity_by_memory(gpu)
    # Under MPS, the daemon's server is the one process, and works for all its clients.
    if gpu.mode == "exclusive" and by_memory.workers and not mps.daemon_runs():
        if gpu.holders:
            taken = f"is in exclusive mode, and taken by {name_holders(gpu.holders)}"
            return Capacity(0, taken, _how_to_free(gpu))
        return Capacity(1, "is in exclusive mode, which admits one process", allow)
    return by_memory


def is_mostly_held(gpu: Gpu) -> bool:
    return gpu.total is not None and gpu.free is not None and gpu.free < gpu.total / 2


def host_capacity() -> Capacity:
    available, where = available_memory()
    return Capacity(
        max(1, available // _HOST_BYTES),
        f"{format_bytes(available)} of memory is free {where}, and a worker with Keras takes "
        f"about {format_bytes(_HOST_BYTES)}",
        "Pass `processes` to choose the number yourself.",
    )


def _capacity_by_memory(gpu: Gpu) -> Capacity:
    if gpu.total is None or gpu.free is None:
        return Capacity(UNBOUNDED)
    reason = f"has {format_bytes(gpu.free)} of {format_bytes(gpu.total)} free"
    if gpu.holders or is_mostly_held(gpu):
        reason += f"; the rest is held by {name_holders(gpu.holders)}"
        return Capacity(gpu.free // _GPU_BYTES, reason, _how_to_free(gpu))
    return Capacity(gpu.free // _GPU_BYTES, reason, f"A worker needs {format_bytes(_GPU_BYTES)}.")


def _how_to_free(gpu: Gpu) -> str:
    if any(holder.pid == os.getpid() for holder in gpu.holders):
        return (
            "A framework keeps what it took until its process ends: restart this one, import "
            "manyfit first, and build models in the workers."
        )
    return "Wait for that work to end, or choose other GPUs with `devices`."
