"""The hosts of one pool, as they come and go."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Container, Mapping, Sequence

from manyfit.cluster.allocation import ResourceRequest
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.devices import Placement
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import HostLost
from manyfit.workers.launch import Worker

_log = logging.getLogger("manyfit")


class HostList:
    """`patience` is the seconds for which it waits for another host, when it has lost the last."""

    def __init__(self, release: Callable[[], None] = lambda: None, patience: float = 0) -> None:
        self._patience = patience
        self.hosts: dict[str, Host] = {}
        """The lost ones too."""
        self.close = release
        """Gives the hosts back, once the workers are gone. It may be called again."""
        self._placements: list[Placement] = []
        self._on_join: Callable[[Sequence[Placement]], None] = lambda placements: None
        self._on_loss: Callable[[str, str], None] = lambda host, how: None
        self._lock = threading.Condition()

    @property
    def size(self) -> int:
        """The workers that the hosts which are left have room for."""
        return sum(self.hosts[str(p.host)].loss is None for p in self._placements)

    def admit(self, requests: Mapping[Host, ResourceRequest]) -> None:
        """Their slots come in turns, so that the first few are on different hosts."""
        hosts = sorted(requests, key=lambda host: (isinstance(host, RemoteHost), host.name))
        plans = [_plan(host, requests[host]) for host in hosts]
        new = [p for turn in itertools.zip_longest(*plans) for p in turn if p is not None]
        with self._lock:
            self.hosts |= {host.name: host for host in requests}
            self._placements += new
            self._on_join(new)
            self._lock.notify_all()
            for host in requests:
                host.on_loss = self._on_lost
                self._report(host)

    def watch(
        self, on_join: Callable[[Sequence[Placement]], None], on_loss: Callable[[str, str], None]
    ) -> None:
        """Tell of all so far, and from now on from any thread. A loss may be told twice."""
        with self._lock:
            self._on_join, self._on_loss = on_join, on_loss
            on_join(self._placements)
            for host in self.hosts.values():
                self._report(host)

    def launch(self, placement: Placement, inheritance: Inheritance) -> Worker:
        return self.hosts[str(placement.host)].launch(placement, inheritance)

    def stop_waiting(self) -> None:
        with self._lock:
            self._patience = 0
            self._lock.notify_all()

    def _on_lost(self, host: Host) -> None:
        with self._lock:
            if self._patience and not self.size:
                _log.warning("%s Waiting %g s for another to join.", host.loss, self._patience)
                self._lock.wait_for(lambda: self.size or not self._patience, self._patience)
            self._report(host)

    def _report(self, host: Host) -> None:
        if host.was_lost and host.loss is not None:
            self._on_loss(host.name, host.loss)


def _plan(host: Host, request: ResourceRequest) -> list[Placement]:
    try:
        return host.plan(request)
    except HostLost:  # As at any later moment, that is told, and the others go on.
        return []


def unused_name(name: str, taken: Container[str]) -> str:
    """Several nodes may run on one machine, and one that was lost may come back."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
