"""The interface of `multiprocessing.Pool`, on workers that are pinned, fresh and watched.

    Pool --- Task ---> Backlog ---> Slot (a thread) <--- channel ---> worker
      |                   ^           |
      v                   |           | Task.end
    AsyncResult, Future, IMapIterator, Conversation

`Pool` packs calls into tasks in the caller's thread. Each slot takes one task at a time, so a
worker's death touches exactly one, and every task ends exactly once. `Crew` owns the threads.
"""

from manyfit.pool.interface import Pool
from manyfit.pool.session import Session, SessionEnded
from manyfit.workers.death import HostLost, WorkerDied

__all__ = ["HostLost", "Pool", "Session", "SessionEnded", "WorkerDied"]
