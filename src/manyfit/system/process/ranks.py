"""Supports a process that `mpiexec` or `srun` has started. MPI is not imported."""

from __future__ import annotations

import atexit
import importlib.util
import os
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
RANK_HAS_LEFT = (
    'manyfit: {} has left the script before its first cluster="mpi", so all ranks end. '
    "Every rank must get to that call; only rank 0 returns from it.\n"
)
#: The notes that ranks leave with their launcher.
_WAITS, _HAS_LEFT = "manyfit-waits", "manyfit-has-left"


def rank() -> int | None:
    """Return this process's number in its job, or None if no launcher has started it."""
    for name in (*_RANK_VARIABLES, "SLURM_PROCID"):
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value)
    return None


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

        atexit.register(_abort_if_awaited, os.getpid())
        atexit.register(_abort_after_an_error)  # It runs first.
        SYS_EXIT.install(lambda stock: _exit)


def announce_waiting() -> None:
    """Have any rank that leaves from now on abort the job, and abort it if one has left."""
    from manyfit.system.process import launcher

    if gone := launcher.exchange_notes(_WAITS, str(rank()), _HAS_LEFT):
        _abort_for(gone)


def note_all_joined() -> None:
    """Note that all ranks have joined the cluster, so that this one cannot leave early any more."""
    atexit.unregister(_abort_if_awaited)


def _abort_if_awaited(owner: int) -> None:
    """Abort the job if another rank waits for this one, or have it aborted once one does."""
    if owner != os.getpid() or not importlib.util.find_spec("mpi4py"):
        return
    from manyfit.system.process import launcher

    if launcher.exchange_notes(_HAS_LEFT, str(rank()), _WAITS):
        _abort_for(str(rank()))
    launcher.sign_off()


def _abort_for(gone: str) -> NoReturn:
    from manyfit.system.process import final_output, launcher

    final_output.flush_to_launcher(RANK_HAS_LEFT.format(f"Rank {gone}"))
    launcher.abort(1)
    os._exit(1)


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
    from manyfit.system.process import final_output, launcher

    last = getattr(sys, "last_traceback", None)
    # An error that a debugger or a test runner has dealt with does not count.
    is_uncaught = last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if not (status := _Failure.status or int(is_uncaught)):
        return
    atexit.unregister(_abort_if_awaited)
    final_output.flush_to_launcher()
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
    elif importlib.util.find_spec("mpi4py"):
        launcher.abort(status)
