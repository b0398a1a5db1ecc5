"""A program that kills the rank which has started it, if one of that host's ranks has left.

It is no thread, since mpi4py keeps the GIL while MPI starts. It ends when its input does.
"""

from __future__ import annotations

import contextlib
import select
import sys
import time

#: Longer than MPI usually takes to start, so that most watchdogs end before their first check.
_POLL_SECONDS = 0.5
#: Seconds for which a rank may be missing. While the launcher starts ranks, their number grows.
_LAUNCH_TIMEOUT = 3.0


def watch(pid: int, started: int, text: str) -> None:
    if _wait_for_end_of_input():  # MPI has usually started by now, which saves the imports.
        return
    import psutil

    from manyfit.system.process import final_output

    def is_running(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(process.status() != psutil.STATUS_ZOMBIE)
        return False

    with contextlib.suppress(psutil.Error, StopIteration):
        rank = psutil.Process(pid)
        launcher = next(each for each in rank.parents() if each.name() == "hydra_pmi_proxy")
        count, since = started, time.monotonic()
        while not _wait_for_end_of_input():
            if (now := sum(map(is_running, launcher.children()))) != count:
                count, since = now, time.monotonic()
            elif count < started and time.monotonic() - since > _LAUNCH_TIMEOUT:
                final_output.flush_to_launcher(text)
                rank.kill()  # The launcher does notice a rank that is killed.
                return


def _wait_for_end_of_input() -> bool:
    return bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
