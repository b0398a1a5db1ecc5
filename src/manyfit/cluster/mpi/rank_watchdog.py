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

#: Rare enough that ranks can wait for hours at no cost.
_POLL_SECONDS = 0.5
_RANK_HAS_LEFT = (
    'manyfit: {} has left the script before its first cluster="mpi", so all ranks end. '
    "Every rank must get to that call; only rank 0 returns from it.\n"
)


@contextlib.contextmanager
def watching_the_host() -> Iterator[None]:
    """Watch the processes of this host's ranks while MPI starts, when nothing else shows them."""
    started = os.environ.get("MPI_LOCALNRANKS", "1")
    if started == "1" or "mpi4py.MPI" in sys.modules:
        yield
        return
    arguments = str(os.getpid()), started, _RANK_HAS_LEFT.format("A rank")
    with subprocess.Popen(
        [sys.executable, watchdog_process.__file__, *arguments], stdin=subprocess.PIPE
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def wait_for_all(mpi: Any, request: Any) -> None:
    """Wait for all ranks, and abort if one has published that it left for `MPI_Finalize`."""
    while not wait_for(request, _POLL_SECONDS):
        if ranks.is_under_hydra():
            with contextlib.suppress(mpi.Exception):
                abort(
                    mpi.COMM_WORLD,
                    _RANK_HAS_LEFT.format(f"Rank {mpi.Lookup_name(ranks.EARLY_EXIT)}"),
                )
