"""Measures how busy and how full this machine's devices are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from manyfit.devices import nvml


class Utilization(NamedTuple):
    """How busy a device is, and its memory in bytes. A figure that it does not tell is None."""

    percent: float | None = None
    used: int | None = None
    total: int | None = None


@contextlib.contextmanager
def measuring(uuids: Mapping[str, str]) -> Iterator[Callable[[], dict[str, Utilization]]]:
    """Yield a function that measures "cpu" and these GPUs. It may wait for the driver."""
    import psutil

    with contextlib.ExitStack() as stack:
        library, handles = _open(stack) if uuids else (None, {})
        with contextlib.suppress(OSError):
            psutil.cpu_percent()  # Each call tells of the time since the last.

        def read() -> dict[str, Utilization]:
            found = {name: handles[uuid] for name, uuid in uuids.items() if uuid in handles}
            loads = {name: _of_gpu(library, handle) for name, handle in found.items()}
            with contextlib.suppress(OSError):
                memory = psutil.virtual_memory()
                used = memory.total - memory.available
                loads["cpu"] = Utilization(psutil.cpu_percent(), used, memory.total)
            return loads

        yield read


def _open(stack: contextlib.ExitStack) -> tuple[Any, dict[str, Any]]:
    import pynvml

    try:
        return pynvml, nvml.handles_by_uuid(stack.enter_context(nvml.session()))
    except pynvml.NVMLError:
        return None, {}


def _of_gpu(library: Any, handle: Any) -> Utilization:
    rates = nvml.try_query(library, library.nvmlDeviceGetUtilizationRates, handle)
    memory = nvml.try_query(library, library.nvmlDeviceGetMemoryInfo, handle)
    percent = None if rates is None else rates.gpu
    return (
        Utilization(percent, memory.used, memory.total)
        if memory and memory.total
        else Utilization(percent)
    )
