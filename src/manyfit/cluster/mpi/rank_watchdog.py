"""Ends the job if a rank of this host is gone without a word, while the others start MPI.

`mpiexec` overlooks that, and the others would wait without end.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from manyfit.cluster.mpi import watchdog_process
from manyfit.system.process import ranks

#: The variables in which MPICH and Open MPI give the number of ranks on this host.
_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")


@contextlib.contextmanager
def watching_the_host() -> Iterator[None]:
    """Watch the processes of this host's ranks while MPI starts, when nothing else shows them."""
    variable = next((name for name in _LOCAL_SIZES if os.environ.get(name, "1") != "1"), None)
    if variable is None or "mpi4py.MPI" in sys.modules:
        yield
        return
    arguments = str(os.getpid()), variable, ranks.RANK_HAS_LEFT.format("A rank")
    with subprocess.Popen(
        [sys.executable, watchdog_process.__file__, *arguments], stdin=subprocess.PIPE
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
