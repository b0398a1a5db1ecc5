"""Takes hosts from Ray: on each node, one actor holds the pool's share and runs the agent.

actor    the actor, and the transport to it
session  connects this process to Ray
patches  the constants of Ray that are turned off for that
"""

from __future__ import annotations

import atexit
import logging
import math
import operator
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyfit.cluster import versions
from manyfit.cluster.allocation import (
    Claim,
    ResourceRequest,
    Resources,
    allocate,
    describe,
    resolve,
)
from manyfit.cluster.host_list import HostList, unused_name
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.cluster.ray.actor import AgentActor, CallerTransport
from manyfit.cluster.ray.session import session
from manyfit.devices import HostShare

# All times are in seconds.
#: How often Ray is asked for new nodes. A worker takes longer than this to start.
_POLL_INTERVAL = 1.0
#: How long other work may hold what a worker needs, as a pool does that is just closing.
_BUSY_TIMEOUT = 10.0
#: How long an actor may take to start, since its imports may come from a slow file system.
_ACTOR_TIMEOUT = 120.0
#: The same on a node that has failed before. It may be dead, which Ray takes a while to see.
_RETRY_TIMEOUT = 15.0
#: Once one host is there, the pool starts without those that take so much longer. They join it.
_STRAGGLER_TIMEOUT = 10.0
#: How long closing a pool waits for Ray to count its resources as free, which the next one needs.
_RELEASE_TIMEOUT = 2.0
#: Nodes report what is free ten times a second.
_REPORT_LAG = 0.3
#: How long a pool that has lost its last host waits for another.
_NO_HOST_TIMEOUT = 30.0
#: A node is left out after so many actors were lost there, perhaps to a trial's use of memory.
_MAX_FAILURES = 3

_log = logging.getLogger("manyfit")


def connect(
    request: ResourceRequest,
    *,
    max_failures: int = _MAX_FAILURES,
    release_timeout: float = _RELEASE_TIMEOUT,
) -> HostList:
    if request.names_gpus:
        raise ValueError(
            'With cluster="ray", Ray chooses the GPUs, so `devices` can only be None or "cpu". '
            "To take fewer of them, pass `processes`."
        )
    manager = _NodeManager(session(), request, max_failures, release_timeout)
    try:
        manager.start()
    except BaseException:
        manager.close()
        raise
    return manager.host_list


class _Reservation(NamedTuple):
    """An actor that holds, or is about to hold, the pool's share of a node."""

    node: dict[str, Any]
    #: What was free on the node before the actor started.
    free_before: Resources
    claim: Claim
    actor: Any
    deadline: float


class _NodeManager:
    """Reserves what is free at first, and later a share of each node that joins or comes free."""

    def __init__(
        self, ray: Any, request: ResourceRequest, max_failures: int, release_timeout: float
    ) -> None:
        self._ray, self._request = ray, request
        self._max_failures, self._release_timeout = max_failures, release_timeout
        self._version_check = versions.VersionCheck(trains=request.trials is not None)
        self.host_list = HostList(self.close, _NO_HOST_TIMEOUT)
        #: The actors that are starting, by the reference to their first reply.
        self._starting: dict[Any, _Reservation] = {}
        self._held: dict[str, tuple[Host, _Reservation]] = {}
        self._failures: Counter[str] = Counter()
        #: The nodes where Ray counts GPUs that NVIDIA's driver does not show.
        self._driverless: set[str] = set()
        self._last_failure = "Its actor did not start in time."
        self._closing = threading.Event()
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._watch, name="manyfit-ray", daemon=True)
        atexit.register(self.close)  # This runs ahead of Ray's own exit handler.

    def start(self) -> None:
        nodes, asked = self._nodes(), self._request
        deadline = time.monotonic() + _BUSY_TIMEOUT
        while not self.host_list.size:
            owned = {id: _counted(node["Resources"]) for id, node in nodes.items()}
            self._request = resolve(asked, _by_name(nodes, self._usable(owned)))
            if self._start_actors() or self._starting:
                self.host_list.add(self._wait_for_hosts())
            elif self._excluded():
                raise RuntimeError(f"Ray cannot keep an actor on any host. {self._last_failure}")
            elif time.monotonic() > deadline:
                raise RuntimeError(
                    "Other work holds what a worker needs of Ray. This is free:\n"
                    f"{describe(_by_name(nodes, self._usable(self._free())))}\n"
                    "Close other pools, or try again later."
                )
            else:
                time.sleep(0.1)
        self._thread.start()

    def close(self) -> None:
        if self._closing.is_set() or self._owner != os.getpid():
            return
        self._closing.set()
        self.host_list.stop_waiting()
        atexit.unregister(self.close)
        if self._thread.is_alive():
            self._thread.join()
        held = list(self._held.values())
        for host, _ in held:
            host.close()
        for host, reservation in held:
            if host.was_lost:
                self._kill_actor(reservation)
        self._release(*self._starting.values(), *(r for host, r in held if not host.was_lost))

    def _release(self, *reservations: _Reservation) -> None:
        """Kill the actors, and wait until Ray counts their resources as free for the next pool."""
        if not self._ray.is_initialized():
            return
        before, start = self._free(), time.monotonic()
        for reservation in reservations:
            self._kill_actor(reservation)
        expected = {each.node["NodeID"]: each.free_before for each in reservations}
        while self._ray.is_initialized():
            now, waited = self._free(), time.monotonic() - start
            expected = {
                id: free
                for id, free in expected.items()
                if id in now and not any(map(operator.gt, now[id], before.get(id, now[id])))
            }
            # Ray may have released an actor that died by itself already, or never have counted it.
            all_free = all(now[id] == free for id, free in expected.items())
            if not expected or waited > (_REPORT_LAG if all_free else self._release_timeout):
                break
            before = now
            time.sleep(0.02)

    def _watch(self) -> None:
        # Any call would start a new Ray, once the user has shut this one down.
        while not self._closing.wait(_POLL_INTERVAL) and self._ray.is_initialized():
            try:
                self._start_actors()
                for host, request in self._started_hosts():
                    self.host_list.add({host: request})
            except Exception as error:
                _log.warning("A host cannot join the pool. %s", error)
                for id, (host, reservation) in list(self._held.items()):
                    if host.name not in self.host_list.hosts:
                        self._failures[id] = self._max_failures
                        self._release(reservation)
                        del self._held[id]

    def _start_actors(self) -> bool:
        """Start an actor on each node that the request has a use for. Return False for none."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for id, (host, reservation) in list(self._held.items()):
            if host.loss is not None:
                self._failures[id] += 1
                self._last_failure = host.loss
                self._kill_actor(reservation)
                del self._held[id]
        request, waiting = self._request, self._starting.values()
        if request.limit is not None:
            coming = sum(each.claim.request.limit or 0 for each in waiting)
            left = request.limit - self.host_list.size - coming
            if left <= 0:
                return False
            request = request.for_workers(left)
        taken = {*self._held, *self._excluded(), *(each.node["NodeID"] for each in waiting)}
        nodes, own = self._nodes(), self._ray.get_runtime_context().get_node_id()
        free = self._free()
        ids = sorted(nodes.keys() & free.keys() - taken, key=lambda id: (id != own, id))
        available = self._usable({id: free[id] for id in ids})
        healthy = {id: each for id, each in available.items() if id not in self._failures}
        claims = allocate(request, healthy) or allocate(request, available)
        for id, claim in claims.items():
            options = {
                "num_cpus": claim.resources.cores,
                "num_gpus": claim.resources.gpus,
                "max_concurrency": 2,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(id, soft=False),
            }
            actor = self._ray.remote(AgentActor).options(**options).remote()
            deadline = time.monotonic() + (_ACTOR_TIMEOUT if id in healthy else _RETRY_TIMEOUT)
            reservation = _Reservation(nodes[id], free[id], claim, actor, deadline)
            self._starting[actor.describe.remote(serves=id != own)] = reservation
        return bool(claims)

    def _excluded(self) -> set[str]:
        return {id for id, count in self._failures.items() if count >= self._max_failures}

    def _wait_for_hosts(self) -> dict[Host, ResourceRequest]:
        requests: dict[Host, ResourceRequest] = {}
        deadline = math.inf
        while self._starting and time.monotonic() < deadline:
            requests.update(self._started_hosts())
            if requests:
                deadline = min(deadline, time.monotonic() + _STRAGGLER_TIMEOUT)
        return requests

    def _started_hosts(self) -> Iterator[tuple[Host, ResourceRequest]]:
        """Yield the hosts whose actors have started by now, and give up on those that are late."""
        waiting = list(self._starting)
        ready = self._ray.wait(waiting, num_returns=len(waiting), timeout=0.1)[0] if waiting else []
        for reply in waiting:
            reservation = self._starting[reply]
            if reply not in ready and time.monotonic() < reservation.deadline:
                continue
            del self._starting[reply]
            id = reservation.node["NodeID"]
            try:
                host = self._host_of(reservation, reply) if reply in ready else None
            except BaseException:
                self._failures[id] = self._max_failures
                self._release(reservation)
                raise
            if host is not None:
                self._held[id] = host, reservation
                yield host, reservation.claim.request
                continue
            if not (reservation.claim.resources.gpus and id in self._driverless):
                self._failures[id] += 1  # Its node is gone, or other work took it first.
            self._release(reservation)

    def _host_of(self, reservation: _Reservation, reply: Any) -> Host | None:
        node, wanted = reservation.node, reservation.claim.resources
        taken = {*self.host_list.hosts, *(host.name for host, _ in self._held.values())}
        name = unused_name(node["NodeManagerHostname"], taken)
        try:
            installed, uuids = self._ray.get(reply)
        except self._ray.exceptions.RayError as error:
            if not any(word in str(error) for word in ("ImportError", "ModuleNotFoundError")):
                self._last_failure = f"On host {name}: {error}"
                return None
            raise RuntimeError(
                f"Host {name} cannot import manyfit. Install the caller's version on every host, "
                f"in the Python that runs Ray there.\n{error}"
            ) from None
        if wanted.gpus and not uuids:
            self._driverless.add(node["NodeID"])
            _log.warning(
                "Ray counts GPUs on host %s, but NVIDIA's driver shows none there, so they are "
                "left out. With no GPU left, workers use the CPU.",
                name,
            )
            return None
        share = HostShare(max(1, wanted.cores), tuple(uuids) if wanted.gpus else ())
        if node["NodeID"] == self._ray.get_runtime_context().get_node_id():
            return Host(name, node["NodeManagerAddress"], share)
        self._version_check.check(name, installed)
        transport = CallerTransport(self._ray, reservation.actor)
        return RemoteHost(name, node["NodeManagerAddress"], share, transport)

    def _kill_actor(self, reservation: _Reservation) -> None:
        if self._ray.is_initialized():
            self._ray.kill(reservation.actor)

    def _nodes(self) -> dict[str, dict[str, Any]]:
        return {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}

    def _free(self) -> dict[str, Resources]:
        amounts = self._ray._private.state.available_resources_per_node()
        return {id: _counted(each) for id, each in amounts.items()}

    def _usable(self, amounts: dict[str, Resources]) -> dict[str, Resources]:
        return {
            id: each._replace(gpus=0) if id in self._driverless else each
            for id, each in amounts.items()
        }


def _counted(amounts: dict[str, float]) -> Resources:
    return Resources(int(amounts.get("CPU", 0)), int(amounts.get("GPU", 0)))


def _by_name(nodes: dict[str, Any], amounts: dict[str, Resources]) -> dict[str, Resources]:
    named: dict[str, Resources] = {}
    for id, node in nodes.items():
        named[unused_name(node["NodeManagerHostname"], named)] = amounts.get(id, Resources(0, 0))
    return named
