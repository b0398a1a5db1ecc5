"""Supports a process that `mpiexec` or `srun` has started. MPI is not imported."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import stat
import sys
import threading
from collections.abc import Mapping
from typing import NoReturn

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK")
#: With these, a child that imports MPI would pose as its parent.
_RANK_PREFIXES = (
    "OMPI_",
    "PMI_",
    "PMIX_",
    "MV2_COMM_WORLD_",
    "MPI_LOCAL",
    "HYDI_",
    "MPIR_CVAR_CH3_",
)
#: The name under which a rank tells MPI that it has left the script before joining the others.
EARLY_EXIT = "manyfit-farewell"


def rank() -> int | None:
    """Return this process's number in its job, or None if no launcher has started it."""
    for name in (*_RANK_VARIABLES, "SLURM_PROCID"):
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value)
    return None


def is_under_hydra() -> bool:
    """Tell whether Hydra, MPICH's launcher, has started this process."""
    return "MPI_LOCALRANKID" in os.environ


def without_rank_variables(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Return the environment for a rank's child, without the variables that identify the rank."""
    if not any(name in environment for name in _RANK_VARIABLES):
        return environment
    return {
        name: value for name, value in environment.items() if not name.startswith(_RANK_PREFIXES)
    }


def cores_of_the_job() -> set[int]:
    """Return the cores that this rank is bound to, and those of the launcher that bound it."""
    if sys.platform != "linux":
        return set()
    import psutil

    cores = os.sched_getaffinity(0)
    try:
        # Slurm's binding is the allocation, which its daemon is not held to.
        if psutil.Process(os.getppid()).name() != "slurmstepd":
            cores |= os.sched_getaffinity(os.getppid())
    except (psutil.Error, OSError):
        pass
    return cores


def bind_to(cores: set[int]) -> None:
    """Bind this thread, and the threads and processes that it starts, to these cores."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)


def end_all_after_an_error() -> None:
    """Have a rank that ends with an error abort its job, or the ranks would wait for each other."""
    if rank() is not None:
        from manyfit.system.process.patches import SYS_EXIT  # Not at the top: few are ranks.

        atexit.register(_abort_after_an_error)
        atexit.register(_publish_early_exit, os.getpid())
        SYS_EXIT.install(lambda stock: _exit)


def note_all_joined() -> None:
    """Note that all ranks have joined the cluster, so that this one cannot leave early any more."""
    atexit.unregister(_publish_early_exit)


def _publish_early_exit(owner: int) -> None:
    """Publish that this rank has left, for any rank that waits for it inside manyfit."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or owner != os.getpid() or not is_under_hydra():
        return
    if mpi.Is_initialized() and not mpi.Is_finalized():
        with contextlib.suppress(mpi.Exception):  # Another rank was first.
            mpi.Publish_name(EARLY_EXIT, str(rank()))


class _Failure(SystemExit):
    """What `sys.exit` raises in a rank, for a status other than 0.

    No exit handler is told the status. But Python reads it from here if nothing has caught this,
    and then no frame is left.
    """

    #: The status that the script has ended with, if it was by one of these.
    status = 0

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _Failure.status = value if isinstance(value, int) else 1
        return value


def _exit(status: object = None, /) -> NoReturn:
    is_failure = status not in (None, 0) and threading.current_thread() is threading.main_thread()
    raise (_Failure if is_failure else SystemExit)(*([] if status is None else [status]))


def _abort_after_an_error() -> None:
    from manyfit.system.process import final_output

    last = getattr(sys, "last_traceback", None)
    # An error that a debugger or a test runner has dealt with does not count.
    is_uncaught = last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if not (status := _Failure.status or int(is_uncaught)):
        return
    final_output.flush_to_launcher()
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
    elif is_under_hydra() and importlib.util.find_spec("mpi4py"):
        _tell_hydra(status)


def _tell_hydra(status: int) -> None:
    """Abort the job through Hydra, which overlooks a rank that fails before it starts MPI."""
    try:
        descriptor = int(os.environ["PMI_FD"])
        # In a child of the rank, the number may be that of something else.
        if os.get_inheritable(descriptor) and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())
    except (KeyError, ValueError, OSError):
        pass
