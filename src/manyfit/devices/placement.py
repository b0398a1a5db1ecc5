"""One worker's share of the hardware."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from manyfit.devices import limits, nvml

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
    devices: tuple[str, ...]
    """("cpu",), or GPUs as the caller counts them, such as ("gpu:1",)."""
    threads: int
    uuids: tuple[str, ...] = ()
    """The same GPUs by the one name that means the same to NVML, CUDA and every process."""
    memory: int | None = None
    """The bytes that were free, when it was planned, on the fullest of its GPUs, if NVML told."""
    memory_limit: int | None = None
    """The bytes that a framework may take on each of its GPUs. None leaves it to the framework."""
    host: str | None = None
    """Its host's name, which no other host of the cluster has had. None without a cluster."""
    address: str = "127.0.0.1"
    """Where the workers of other hosts reach that host."""
    is_remote: bool = False
    """Whether that host is another than the caller's."""
    cpu_builds: frozenset[str] = frozenset()
    """The frameworks that cannot use its host's GPUs, and may use the CPU: nobody named GPUs."""

    def for_backend(self, backend: str) -> Placement:
        """The same worker without its GPUs, if this backend of Keras may do without them."""
        if backend not in self.cpu_builds:
            return self
        return replace(self, devices=("cpu",), uuids=(), memory=None, memory_limit=None)

    @property
    def label(self) -> str:
        """Such as "gpu:0,gpu:1" or, in a cluster, "node2/gpu:0"."""
        return ("" if self.host is None else f"{self.host}/") + ",".join(self.devices)

    @property
    def visible_devices(self) -> str:
        """The value of `CUDA_VISIBLE_DEVICES`. Not empty for none: Windows drops such variables."""
        return ",".join(self.uuids) or "-1"

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """`inherited` with the pin and the budgets laid over it; a lower thread count stays."""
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
        pinned.pop(limits.LIMIT_VARIABLE, None)  # That of a worker which starts a pool itself.
        if self.memory_limit is None:
            return pinned
        total = nvml.largest_total(self.uuids) if self.uuids else None
        return limits.limited(pinned, self.memory_limit, total or self.memory)


#: By UUID, what stands in for `nvml.failure` for the GPUs of other hosts.
remote_probes: dict[str, Callable[[str, bool], str | None]] = {}


def failure_of(placement: Placement, *, waits: bool = True) -> str | None:
    """How one of its GPUs is lost or broken now, as a sentence. None if NVML knows of nothing.

    Unless it `waits`, another host's answer is the one to the previous call.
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
