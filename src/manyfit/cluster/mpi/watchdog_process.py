"""A program that kills the rank which has started it, if one of that host's ranks has left.

It is no thread, since mpi4py keeps the GIL while MPI starts. It ends when its input does.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time

#: Longer than MPI usually takes to start, so that most watchdogs end before their first check.
_POLL_SECONDS = 0.5
#: Seconds for which a rank may be missing. While the launcher starts ranks, their number grows.
_LAUNCH_TIMEOUT = 3.0
#: How the names of the programs begin that start a host's ranks, for MPICH and for Open MPI.
_LAUNCHERS = ("hydra_pmi_proxy", "mpiexec", "mpirun", "orted", "orterun", "prte")


def watch(pid: int, variable: str, text: str) -> None:
    """Compare the launcher's ranks with their number, which each has in the `variable`."""
    if _wait_for_end_of_input():  # MPI has usually started by now, which saves the imports.
        return
    import psutil

    from manyfit.system.process import final_output

    def is_rank(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Open MPI's ssh is a child too. `setproctitle` wipes a rank's environment.
            environment = process.environ()
            is_running = process.status() != psutil.STATUS_ZOMBIE
            return bool(is_running and (variable in environment or not environment))
        return False

    with contextlib.suppress(psutil.Error, StopIteration):
        rank = psutil.Process(pid)
        launcher = next(each for each in rank.parents() if each.name().startswith(_LAUNCHERS))
        started = int(os.environ[variable])
        count, since = started, time.monotonic()
        while not _wait_for_end_of_input():
            if (now := sum(map(is_rank, launcher.children()))) != count:
                count, since = now, time.monotonic()
            elif count < started and time.monotonic() - since > _LAUNCH_TIMEOUT:
                final_output.flush_to_launcher(text)
                rank.kill()  # The launcher does notice a rank that is killed.
                return


def _wait_for_end_of_input() -> bool:
    return bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        watch(int(sys.argv[1]), sys.argv[2], sys.argv[3])
