"""Talks to the `mpiexec` that has started this rank: through MPI if that runs, else directly.

Only Hydra, MPICH's launcher, can be reached directly. Slurm keeps no notes for its ranks, and
ends them by the options of `srun`.
"""

from __future__ import annotations

import contextlib
import os
import select
import stat
import sys
from typing import Any

#: Seconds. A launcher that has not answered by then does not know the command.
_REPLY_TIMEOUT = 10.0


def exchange_notes(own: str, text: str, other: str) -> str | None:
    """Post a note for the whole job, and return the text of another note if a rank has posted it.

    Of two ranks that each look for the other's note, at least one finds it.
    """
    if mpi := _running_mpi():
        if not (_is_under_hydra() or "OMPI_COMM_WORLD_RANK" in os.environ):
            return None
        with contextlib.suppress(mpi.Exception):  # Another rank was first.
            mpi.Publish_name(own, text)
        with contextlib.suppress(mpi.Exception):  # Nobody has posted it.
            return str(mpi.Lookup_name(other))
    elif _is_hydras_child():
        _ask_hydra("cmd=init pmi_version=1 pmi_subversion=1")
        _ask_hydra(f"cmd=publish_name service={own} port={text}")
        return _ask_hydra(f"cmd=lookup_name service={other}").get("port")
    return None


def sign_off() -> None:
    """End the talk of `exchange_notes`, or Hydra would take this rank's exit for a crash."""
    if _is_hydras_child():
        _ask_hydra("cmd=finalize")


def abort(status: int) -> None:
    """End all ranks. Before MPI runs, launchers other than Hydra go by this rank's exit status."""
    if mpi := _running_mpi():
        mpi.COMM_WORLD.Abort(status)
    elif descriptor := _socket_to_hydra():
        with contextlib.suppress(OSError):
            os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _is_under_hydra() -> bool:
    return "MPI_LOCALRANKID" in os.environ


def _socket_to_hydra() -> int | None:
    """Return the descriptor, unless MPI has used it up."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not _is_under_hydra() or (mpi and mpi.Is_initialized()):
        return None
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        # In a child of the rank, the number may be that of something else.
        if os.get_inheritable(descriptor) and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return descriptor
    return None


def _is_hydras_child() -> bool:
    """Tell whether the rank ends with this process. A shell in between may run another next."""
    if not _socket_to_hydra():
        return False
    import psutil

    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(os.getppid()).name() == "hydra_pmi_proxy")
    return False


def _ask_hydra(command: str) -> dict[str, str]:
    """Send a line of the protocol PMI-1, and return the fields of the reply."""
    descriptor, reply = int(os.environ["PMI_FD"]), b""
    with contextlib.suppress(OSError):
        os.write(descriptor, f"{command}\n".encode())
        while not reply.endswith(b"\n") and select.select([descriptor], [], [], _REPLY_TIMEOUT)[0]:
            if not (part := os.read(descriptor, 1024)):
                break
            reply += part
    return dict(field.partition("=")[::2] for field in reply.decode().split())
