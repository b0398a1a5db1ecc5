"""A worker's share of the hardware, and the environment that pins the worker to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from manyfit.devices import limits, nvml
from manyfit.system.process.usage import usable_cores

#: What CUDA takes of a GPU for each process, outside every framework's limit and peak.
CONTEXT_BYTES = 512 * 2**20

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",  # PyTorch, scikit-learn
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "PJRT_NPROC",  # JAX
)


@dataclass(frozen=True)
class Placement:
    """The devices, threads and memory that one worker gets."""

    devices: tuple[str, ...]
    """Either ("cpu",), or GPUs as the caller counts them, such as ("gpu:1",)."""
    threads: int
    uuids: tuple[str, ...] = ()
    """The same GPUs by the one name that means the same to NVML, CUDA and every process."""
    memory: int | None = None
    """The bytes that were free on the worker's fullest GPU when it was planned, if NVML told."""
    memory_limit: int | None = None
    """The bytes that a framework may take on each of its GPUs. None leaves it to the framework."""
    host: str | None = None
    """The host's name, which no other host of the cluster has had. None without a cluster."""
    address: str = "127.0.0.1"
    """Where the workers of other hosts reach that host."""
    is_remote: bool = False
    """Whether that host is another than the caller's."""
    cpu_builds: frozenset[str] = frozenset()
    """The frameworks that cannot use its host's GPUs, and may use the CPU: nobody named GPUs."""

    def for_backend(self, backend: str) -> Placement:
        """Return this placement without its GPUs, if the backend may do without them."""
        if backend not in self.cpu_builds:
            return self
        return replace(self, devices=("cpu",), uuids=(), memory=None, memory_limit=None)

    @property
    def label(self) -> str:
        """The devices' names, such as "gpu:0,gpu:1" or, in a cluster, "node2/gpu:0"."""
        return ("" if self.host is None else f"{self.host}/") + ",".join(self.devices)

    @property
    def visible_devices(self) -> str:
        """The value of `CUDA_VISIBLE_DEVICES`. It is never empty, since Windows would drop it."""
        return ",".join(self.uuids) or "-1"

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return `inherited` with this worker's devices and limits. A lower thread count stays."""
        pinned = {**inherited, "CUDA_VISIBLE_DEVICES": self.visible_devices}
        for name in _THREAD_VARIABLES:
            threads, given = self.threads, inherited.get(name, "")
            if name == "TF_NUM_INTEROP_THREADS":  # A strategy can hang without a spare one.
                threads = max(threads, len(self.uuids) + 1)
            if not (given.isdecimal() and 0 < int(given) < threads):
                pinned[name] = str(threads)
        if not self.uuids:
            pinned["JAX_PLATFORMS"] = "cpu"  # Else a CUDA build complains of the hidden GPUs.
        else:
            pinned |= limits.growth(inherited)
            # Here those threads only compile, which a GPU's workers seldom do at the same time.
            pinned["PJRT_NPROC"] = inherited.get("PJRT_NPROC") or str(usable_cores())
        pinned.pop(limits.LIMIT_VARIABLE, None)  # This process may be a worker with a limit.
        if self.memory_limit is None:
            return pinned
        total = nvml.largest_total(self.uuids) if self.uuids else None
        return limits.limited(pinned, self.memory_limit, total or self.memory)


#: The functions that stand in for `nvml.failure` for the GPUs of other hosts, by UUID.
remote_probes: dict[str, Callable[[str, bool], str | None]] = {}


def failure_of(placement: Placement, *, waits: bool = True) -> str | None:
    """Return a sentence on how one of the worker's GPUs is broken, or None if none is known to be.

    Without `waits`, another host's answer is the one to the previous call.
    """
    for device, uuid in zip(placement.devices, placement.uuids, strict=False):
        if placement.is_remote:
            failure = (probe := remote_probes.get(uuid)) and probe(uuid, waits)
        else:
            failure = nvml.failure(uuid)
        if failure:
            where = "" if placement.host is None else f" of {placement.host}"
            return f"{device} ({uuid}){where} {failure}."
    return None
