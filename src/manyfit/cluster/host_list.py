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
    """The hosts of one pool. Having lost the last, it waits `wait_for_host` seconds for another."""

    def __init__(
        self, release: Callable[[], None] = lambda: None, wait_for_host: float = 0
    ) -> None:
        self._wait_for_host = wait_for_host
        #: All hosts by name, including the lost ones.
        self.hosts: dict[str, Host] = {}
        #: Releases the hosts, once the workers are gone. It may be called more than once.
        self.close = release
        self._placements: list[Placement] = []
        self._on_join: Callable[[Sequence[Placement]], None] = lambda placements: None
        self._on_loss: Callable[[str, str], None] = lambda host, reason: None
        self._lock = threading.Condition()

    @property
    def size(self) -> int:
        """The number of workers that the remaining hosts have room for."""
        return sum(self.hosts[str(p.host)].loss is None for p in self._placements)

    def add(self, requests: Mapping[Host, ResourceRequest]) -> None:
        """Add hosts. Their slots alternate, so that the first few are on different hosts."""
        hosts = sorted(requests, key=lambda host: (isinstance(host, RemoteHost), host.name))
        plans = [_plan(host, requests[host]) for host in hosts]
        new = [p for row in itertools.zip_longest(*plans) for p in row if p is not None]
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
        """Report all joins and losses, past and future. Any thread may call, and one loss twice."""
        with self._lock:
            self._on_join, self._on_loss = on_join, on_loss
            on_join(self._placements)
            for host in self.hosts.values():
                self._report(host)

    def launch(self, placement: Placement, inheritance: Inheritance) -> Worker:
        return self.hosts[str(placement.host)].launch(placement, inheritance)

    def stop_waiting(self) -> None:
        with self._lock:
            self._wait_for_host = 0
            self._lock.notify_all()

    def _on_lost(self, host: Host) -> None:
        with self._lock:
            if self._wait_for_host and not self.size:
                _log.warning("%s Waiting %g s for another to join.", host.loss, self._wait_for_host)
                self._lock.wait_for(
                    lambda: self.size or not self._wait_for_host, self._wait_for_host
                )
            self._report(host)

    def _report(self, host: Host) -> None:
        if host.was_lost and host.loss is not None:
            self._on_loss(host.name, host.loss)


def _plan(host: Host, request: ResourceRequest) -> list[Placement]:
    try:
        return host.plan(request)
    except HostLost:  # The loss is reported like any later one, and the other hosts go on.
        return []


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, numbered if it is taken: nodes may share a machine, or come back."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
