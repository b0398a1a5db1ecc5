"""What the other layers may do with a pool, beyond the methods that users are promised."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any

from manyfit.cluster.allocation import ResourceRequest
from manyfit.devices import Placement
from manyfit.pool.interface import Pool, places_for
from manyfit.pool.results import Future, FutureTask
from manyfit.pool.session import Session
from manyfit.serialization import Payload
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers import Port


def pool_on(placements: Sequence[Placement]) -> Pool:
    """Start a pool with a worker at each of these placements on this host."""
    pool = Pool.__new__(Pool)
    pool._start(list(placements), [], None)
    return pool


def pool_for(request: ResourceRequest, cluster: str | None) -> Pool:
    """Start a pool for a request that the arguments of `Pool` cannot express."""
    pool = Pool.__new__(Pool)
    pool._start(places_for(request, cluster), [], None)
    return pool


class PoolSlots:
    """A pool's slots, by number. A slot keeps its number for good, and new hosts add more."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._threads = pool, pool._threads

    def __len__(self) -> int:
        return len(self._threads.placements)

    @property
    def placements(self) -> Sequence[Placement]:
        return tuple(self._threads.placements)

    @property
    def lost_hosts(self) -> Set[str]:
        return self._threads.lost_hosts

    def open_session(
        self,
        slot: int,
        serve: Callable[[Port], None],
        inbox: Callable[[object], None],
        placement: Placement | None = None,
    ) -> Session:
        """Run `serve` in a slot's worker, which is replaced first if it has another `placement`."""
        session = Session(slot, serve, inbox, placement)
        self._threads.submit([session])
        return session

    def submit(self, call: Payload, inheritance: Inheritance, name: str) -> Future[Any]:
        """Run a serialized `(function, args, kwargs)` in any slot, with these settings."""
        future: Future[Any] = Future(self._pool, self._threads)
        self._threads.submit([FutureTask(future, call, inheritance, name)])
        return future
