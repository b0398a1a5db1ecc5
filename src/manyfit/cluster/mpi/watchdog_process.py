"""A program that kills the rank which has started it, if one of that host's ranks has left.

It is no thread, since mpi4py keeps the GIL while MPI starts. It ends when its input does.
"""

from __future__ import annotations

import contextlib
import select
import sys
import time

_SECONDS_BETWEEN_LOOKS = 0.5
#: The launcher may still be starting ranks, but then their number grows.
_PATIENCE_WITH_THE_LAUNCHER = 3.0


def watch(pid: int, started: int, complaint: str) -> None:
    if _is_dismissed():  # Mostly by now, so the imports are saved.
        return
    import psutil

    from manyfit.system.process import last_words

    def is_running(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(process.status() != psutil.STATUS_ZOMBIE)
        return False

    with contextlib.suppress(psutil.Error, StopIteration):
        rank = psutil.Process(pid)
        launcher = next(each for each in rank.parents() if each.name() == "hydra_pmi_proxy")
        count, since = started, time.monotonic()
        while not _is_dismissed():
            if (now := sum(map(is_running, launcher.children()))) != count:
                count, since = now, time.monotonic()
            elif count < started and time.monotonic() - since > _PATIENCE_WITH_THE_LAUNCHER:
                last_words.deliver(complaint)
                rank.kill()  # That, the launcher does see.
                return


def _is_dismissed() -> bool:
    return bool(select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0])


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
