"""The cores that this process may use, and the memory that it holds."""

from __future__ import annotations

import math
import os
import sys


def usable_cores() -> int:
    """Count the machine's cores, cut down to this process's affinity, container and Slurm job."""
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *_quotas(), *_allocation()])
    if sys.platform == "win32":
        import psutil

        return len(psutil.Process().cpu_affinity() or ()) or os.cpu_count() or 1
    return os.cpu_count() or 1


def private_memory() -> int:
    """Return the bytes that this process holds for itself, without shared arrays and files."""
    if sys.platform == "linux":
        with open("/proc/self/statm", "rb") as statm:
            _, resident, shared, *_ = map(int, statm.read().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    if sys.platform == "win32":
        return int(psutil.Process().memory_info().vms)  # Here, the private bytes committed.
    return int(psutil.Process().memory_full_info().uss)


def _allocation() -> list[int]:
    """Return this Slurm job's cores on this host, if any. Not every cluster enforces them."""
    cores = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return [int(cores)] if cores.isdecimal() and int(cores) else []


def _quotas() -> list[int]:
    """List the CPU quotas of this process's cgroup and those above it, rounded up to cores."""
    quotas = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group as the root, while the path above is the host's.
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            path = "/".join(parts[:depth])
            version_1 = f"/sys/fs/cgroup/cpu{path}/cpu.cfs_"
            for text in (
                _read(f"/sys/fs/cgroup{path}/cpu.max"),
                _read(f"{version_1}quota_us") + " " + _read(f"{version_1}period_us"),
            ):
                match text.split():
                    case [quota, period] if quota.isdigit():  # No limit is "max" or "-1".
                        quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
