"""Ends the job if a rank has left the script, for which the others would wait without end.

MPICH's launcher overlooks that. Other launchers are left to see to it themselves.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from manyfit.cluster.mpi import watchdog_process
from manyfit.cluster.mpi.exchange import abort, wait_for
from manyfit.system.process import ranks

_SECONDS_BETWEEN_LOOKS = 0.5
_COMPLAINT = (
    'manyfit: {} has left the script before its first cluster="mpi", so all ranks end. '
    "Every rank must get to that call; only rank 0 returns from it.\n"
)


@contextlib.contextmanager
def watching_the_host() -> Iterator[None]:
    """While MPI starts and waits for all ranks. Only their processes tell of them then."""
    started = os.environ.get("MPI_LOCALNRANKS", "1")
    if started == "1" or "mpi4py.MPI" in sys.modules:
        yield
        return
    arguments = str(os.getpid()), started, _COMPLAINT.format("A rank")
    with subprocess.Popen(
        [sys.executable, watchdog_process.__file__, *arguments], stdin=subprocess.PIPE
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def wait_for_all(mpi: Any, request: Any) -> None:
    """Once MPI runs. A rank that leaves then stays in `MPI_Finalize`, but has said so."""
    while not wait_for(request, _SECONDS_BETWEEN_LOOKS):
        if ranks.is_of_hydra():
            with contextlib.suppress(mpi.Exception):
                abort(mpi.COMM_WORLD, _COMPLAINT.format(f"Rank {mpi.Lookup_name(ranks.FAREWELL)}"))
