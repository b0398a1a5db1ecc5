"""The interface of `multiprocessing.Pool`, on workers that are pinned, fresh and watched.

    Pool --- Task ---> Backlog ---> Slot (a thread) <--- channel ---> worker
      |                   ^           |
      v                   |           | Task.end
    AsyncResult, Future, IMapIterator, Session

`Pool` serializes calls into tasks in the caller's thread. Each slot takes one task at a time, so a
worker's death touches exactly one, and every task ends exactly once.

interface  `Pool`
access     what the other layers may do with a pool: choose its slots, and open sessions
results    `AsyncResult` and `Future`
streams    `IMapIterator`
session    a task that keeps its worker, and exchanges messages with it
calls      serializes calls into payloads
task       a request for one worker; `chunk` is a task of several calls
threads    owns a pool's slots, and its state
backlog    the tasks that wait
slot       the thread that runs one worker
waiting    waits that Ctrl-C always ends
"""

from manyfit.pool.access import PoolSlots, pool_for, pool_on
from manyfit.pool.interface import Pool
from manyfit.pool.session import Session, SessionEnded
from manyfit.workers.death import HostLost, WorkerDied

__all__ = [
    "HostLost",
    "Pool",
    "PoolSlots",
    "Session",
    "SessionEnded",
    "WorkerDied",
    "pool_for",
    "pool_on",
]
