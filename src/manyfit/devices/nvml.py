"""Asks NVIDIA's management library about the GPUs, which starts no CUDA in this process."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

from manyfit.devices.holders import Holder

Mode = Literal["shared", "exclusive", "prohibited"]
_MODES: dict[int | None, Mode] = {1: "exclusive", 2: "prohibited", 3: "exclusive"}


class Gpu(NamedTuple):
    """What the driver says of one GPU or MIG instance."""

    uuid: str
    name: str
    instances: tuple[Gpu, ...] = ()
    """The parts of a GPU that MIG has divided."""
    answers: bool = True
    total: int | None = None
    free: int | None = None
    """The free bytes. This and `total` are None where NVML does not tell."""
    mode: Mode = "shared"
    holders: tuple[Holder, ...] = ()
    failure: str | None = None
    """How the GPU is broken, in words that follow its name in a sentence."""
    is_divided: bool = False
    """Whether the GPU is in MIG mode, where only its instances can compute."""


def installed_gpus() -> list[Gpu]:
    """List every GPU in PCI order. One that does not answer keeps its place and its number."""
    import pynvml

    try:
        with session() as nvml:
            found = [_at(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        warnings.warn(
            f"The NVIDIA driver does not answer ({error}), so no GPU is used. See `nvidia-smi`; "
            "after an update of the driver, reboot.",
            stacklevel=1,
        )
        return []
    return [gpu for gpu in found if gpu is not None]


def driver_version() -> str | None:
    import pynvml

    with suppress(pynvml.NVMLError), session() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion())
    return None


def largest_total(uuids: Sequence[str]) -> int | None:
    """Return the size in bytes of the largest of these GPUs, if NVML tells."""
    import pynvml

    with suppress(pynvml.NVMLError), session() as nvml:
        handles = handles_by_uuid(nvml)
        sizes = [nvml.nvmlDeviceGetMemoryInfo(handles[u]).total for u in uuids if u in handles]
        return max(map(int, sizes), default=None)
    return None


def failure(uuid: str) -> str | None:
    """Return how a GPU is broken now, in words that follow its name. None means no known fault."""
    import pynvml

    with suppress(pynvml.NVMLError), session() as nvml:
        handle = handles_by_uuid(nvml).get(uuid)
        return "does not answer: the GPU is lost" if handle is None else _failure(nvml, handle)
    return None


def handles_by_uuid(nvml: Any) -> dict[str, Any]:
    """Return the handles of the GPUs that answer, by UUID.

    NVML's own search fails for all GPUs once one is lost.
    """
    handles: dict[str, Any] = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            handles |= {nvml.nvmlDeviceGetUUID(h): h for h in (gpu, *_instances(nvml, gpu))}
    return handles


@contextmanager
def session() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()  # NVML counts these, so a session of the user's own stays open.
    try:
        yield pynvml
    finally:
        try_query(pynvml, pynvml.nvmlShutdown)


def _at(nvml: Any, index: int) -> Gpu | None:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _describe(nvml, handle, "GPU")
        parts = (_describe(nvml, instance, gpu.name) for instance in _instances(nvml, handle))
        return gpu._replace(instances=tuple(parts), is_divided=_is_divided(nvml, handle))
    except nvml.NVMLError_NoPermission:
        return None  # Slurm or a container has given it to others, and CUDA does not count it.
    except nvml.NVMLError as error:
        warnings.warn(
            f"GPU {index} does not answer ({error}), so it is not used. Reset it or reboot.",
            stacklevel=1,
        )
        return Gpu("", "", answers=False)


def _describe(nvml: Any, handle: Any, default_name: str) -> Gpu:
    memory = try_query(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    total, free = (memory.total, memory.free) if memory and memory.total else (None, None)
    processes = try_query(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    return Gpu(
        nvml.nvmlDeviceGetUUID(handle),
        try_query(nvml, nvml.nvmlDeviceGetName, handle) or default_name,
        total=total,
        free=free,
        mode=_MODES.get(try_query(nvml, nvml.nvmlDeviceGetComputeMode, handle), "shared"),
        holders=tuple(Holder(process.pid, process.usedGpuMemory or None) for process in processes),
        failure=_failure(nvml, handle),
    )


def _is_divided(nvml: Any, handle: Any) -> bool:
    mode = try_query(nvml, nvml.nvmlDeviceGetMigMode, handle)
    return bool(mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE)


def _instances(nvml: Any, handle: Any) -> Iterator[Any]:
    if _is_divided(nvml, handle):
        for index in range(try_query(nvml, nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            if instance := try_query(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
                yield instance


def _failure(nvml: Any, handle: Any) -> str | None:
    try:
        nvml.nvmlDeviceGetMemoryInfo(handle)
    except (nvml.NVMLError_GpuIsLost, nvml.NVMLError_ResetRequired) as error:
        return f"does not answer ({error})"
    except nvml.NVMLError:
        pass  # Sound GPUs give even "unknown error" for this, under some virtual drivers.
    # The count of ECC errors is of no use: it includes old ones, which a GPU survives.
    rows = try_query(nvml, nvml.nvmlDeviceGetRemappedRows, handle)
    return "has faulty memory that it could not replace" if rows and rows[3] else None


def try_query(nvml: Any, query: Callable[..., Any], *arguments: Any) -> Any:
    """Return a query's answer, or None: a driver may lack the query, or a card not support it."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None
