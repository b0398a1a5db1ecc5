"""Hosts from Ray: on each node, one actor holds the pool's share of it and runs the agent."""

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
from manyfit.cluster.allocation import Claim, ResourceRequest, Resources, deal, listing, settle
from manyfit.cluster.host_list import HostList, unused_name
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.cluster.ray.actor import Agent, CallersWire
from manyfit.cluster.ray.session import session
from manyfit.devices import Share

_SECONDS_BETWEEN_LOOKS = 1.0
_PATIENCE_WITH_NEIGHBOURS = 10.0
_PATIENCE_WITH_AN_ACTOR = 120.0
#: Ray takes a while to see that a node is dead. One that has failed before may well be.
_PATIENCE_WITH_A_SUSPECT = 15.0
#: Once one host is there, the pool starts without those that take so much longer. They join it.
_PATIENCE_WITH_STRAGGLERS = 10.0
_PATIENCE_WITH_THE_BOOKS = 2.0
#: Nodes report what is free ten times a second.
_LAG_OF_THE_BOOKS = 0.3
#: A node is left out after so many actors were lost there, perhaps to a trial's use of memory.
_MOST_FAILURES = 3
#: How long a pool that has lost its last host waits for another.
_PATIENCE_WITHOUT_HOSTS = 30.0

_log = logging.getLogger("manyfit")


def connect(request: ResourceRequest) -> HostList:
    if request.names_gpus:
        raise ValueError(
            'With cluster="ray", Ray chooses the GPUs, so `devices` can only be None or "cpu". '
            "To take fewer of them, pass `processes`."
        )
    recruiter = _Recruiter(session(), request)
    try:
        recruiter.begin()
    except BaseException:
        recruiter.close()
        raise
    return recruiter.roster


class _Candidate(NamedTuple):
    node: dict[str, Any]
    #: What was free there before it came.
    offer: Resources
    claim: Claim
    actor: Any
    deadline: float


class _Recruiter:
    """Takes what is free at first, and then of each node that joins or comes free."""

    def __init__(self, ray: Any, request: ResourceRequest) -> None:
        self._ray, self._request = ray, request
        self._versions = versions.Versions(trains=request.trials is not None)
        self.roster = HostList(self.close, _PATIENCE_WITHOUT_HOSTS)
        #: By the reference to their first answer.
        self._candidates: dict[Any, _Candidate] = {}
        self._held: dict[str, tuple[Host, _Candidate]] = {}
        self._failures: Counter[str] = Counter()
        #: The nodes where Ray counts GPUs that NVIDIA's driver does not show.
        self._driverless: set[str] = set()
        self._last_failure = "Its actor did not start in time."
        self._closing = threading.Event()
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._watch, name="manyfit-ray", daemon=True)
        atexit.register(self.close)  # Ahead of Ray's own.

    def begin(self) -> None:
        nodes, asked = self._nodes(), self._request
        deadline = time.monotonic() + _PATIENCE_WITH_NEIGHBOURS
        while not self.roster.size:
            owned = {id: _counted(node["Resources"]) for id, node in nodes.items()}
            self._request = settle(asked, _by_name(nodes, self._usable(owned)))
            if self._invite() or self._candidates:
                self.roster.admit(self._meet_most())
            elif self._unfit():
                raise RuntimeError(f"Ray cannot keep an actor on any host. {self._last_failure}")
            elif time.monotonic() > deadline:
                raise RuntimeError(
                    "Other work holds what a worker needs of Ray. This is free:\n"
                    f"{listing(_by_name(nodes, self._usable(self._free())))}\n"
                    "Close other pools, or try again later."
                )
            else:
                time.sleep(0.1)
        self._thread.start()

    def close(self) -> None:
        if self._closing.is_set() or self._owner != os.getpid():
            return
        self._closing.set()
        self.roster.stop_waiting()
        atexit.unregister(self.close)
        if self._thread.is_alive():
            self._thread.join()
        held = list(self._held.values())
        for host, _ in held:
            host.close()
        for host, candidate in held:
            if host.was_lost:
                self._dismiss(candidate)
        self._give_back(*self._candidates.values(), *(c for host, c in held if not host.was_lost))

    def _give_back(self, *candidates: _Candidate) -> None:
        """Until Ray's books show it. Else a request that comes next would find it all taken."""
        if not self._ray.is_initialized():
            return
        before, start = self._free(), time.monotonic()
        for candidate in candidates:
            self._dismiss(candidate)
        offers = {candidate.node["NodeID"]: candidate.offer for candidate in candidates}
        while self._ray.is_initialized():
            now, waited = self._free(), time.monotonic() - start
            offers = {
                id: offer
                for id, offer in offers.items()
                if id in now and not any(map(operator.gt, now[id], before.get(id, now[id])))
            }
            # An actor that has died by itself may be off the books already, or not yet on them.
            all_free = all(now[id] == offer for id, offer in offers.items())
            if not offers or waited > (_LAG_OF_THE_BOOKS if all_free else _PATIENCE_WITH_THE_BOOKS):
                break
            before = now
            time.sleep(0.02)

    def _watch(self) -> None:
        # Any call would start a new Ray, once the user has shut this one down.
        while not self._closing.wait(_SECONDS_BETWEEN_LOOKS) and self._ray.is_initialized():
            try:
                self._invite()
                for host, request in self._meet():
                    self.roster.admit({host: request})
            except Exception as error:
                _log.warning("A host cannot join the pool. %s", error)
                for id, (host, candidate) in list(self._held.items()):
                    if host.name not in self.roster.hosts:
                        self._failures[id] = _MOST_FAILURES
                        self._give_back(candidate)
                        del self._held[id]

    def _invite(self) -> bool:
        """Start an actor on each node that the request has a use for."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for id, (host, candidate) in list(self._held.items()):
            if host.loss is not None:
                self._failures[id] += 1
                self._last_failure = host.loss
                self._dismiss(candidate)
                del self._held[id]
        request, waiting = self._request, self._candidates.values()
        if request.limit is not None:
            left = (
                request.limit - self.roster.size - sum(c.claim.request.limit or 0 for c in waiting)
            )
            if left <= 0:
                return False
            request = request.of(left)
        taken = {*self._held, *self._unfit(), *(candidate.node["NodeID"] for candidate in waiting)}
        nodes, own = self._nodes(), self._ray.get_runtime_context().get_node_id()
        free = self._free()
        ids = sorted(nodes.keys() & free.keys() - taken, key=lambda id: (id != own, id))
        offers = self._usable({id: free[id] for id in ids})
        blameless = {id: offer for id, offer in offers.items() if id not in self._failures}
        claims = deal(request, blameless) or deal(request, offers)
        for id, claim in claims.items():
            options = {
                "num_cpus": claim.resources.cores,
                "num_gpus": claim.resources.gpus,
                "max_concurrency": 2,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(id, soft=False),
            }
            actor = self._ray.remote(Agent).options(**options).remote()
            patience = _PATIENCE_WITH_AN_ACTOR if id in blameless else _PATIENCE_WITH_A_SUSPECT
            candidate = _Candidate(nodes[id], free[id], claim, actor, time.monotonic() + patience)
            self._candidates[actor.introduce.remote(serves=id != own)] = candidate
        return bool(claims)

    def _unfit(self) -> set[str]:
        return {id for id, count in self._failures.items() if count >= _MOST_FAILURES}

    def _meet_most(self) -> dict[Host, ResourceRequest]:
        requests: dict[Host, ResourceRequest] = {}
        deadline = math.inf
        while self._candidates and time.monotonic() < deadline:
            requests.update(self._meet())
            if requests:
                deadline = min(deadline, time.monotonic() + _PATIENCE_WITH_STRAGGLERS)
        return requests

    def _meet(self) -> Iterator[tuple[Host, ResourceRequest]]:
        """The hosts whose actors have started by now."""
        waiting = list(self._candidates)
        ready = self._ray.wait(waiting, num_returns=len(waiting), timeout=0.1)[0] if waiting else []
        for answer in waiting:
            candidate = self._candidates[answer]
            if answer not in ready and time.monotonic() < candidate.deadline:
                continue
            del self._candidates[answer]
            id = candidate.node["NodeID"]
            try:
                host = self._host_of(candidate, answer) if answer in ready else None
            except BaseException:
                self._failures[id] = _MOST_FAILURES
                self._give_back(candidate)
                raise
            if host is not None:
                self._held[id] = host, candidate
                yield host, candidate.claim.request
                continue
            if not (candidate.claim.resources.gpus and id in self._driverless):
                self._failures[id] += 1  # Its node is gone, or a neighbour was quicker.
            self._give_back(candidate)

    def _host_of(self, candidate: _Candidate, answer: Any) -> Host | None:
        node, wanted = candidate.node, candidate.claim.resources
        taken = {*self.roster.hosts, *(host.name for host, _ in self._held.values())}
        name = unused_name(node["NodeManagerHostname"], taken)
        try:
            installed, uuids = self._ray.get(answer)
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
        share = Share(max(1, wanted.cores), tuple(uuids) if wanted.gpus else ())
        if node["NodeID"] == self._ray.get_runtime_context().get_node_id():
            return Host(name, node["NodeManagerAddress"], share)
        self._versions.check(name, installed)
        wire = CallersWire(self._ray, candidate.actor)
        return RemoteHost(name, node["NodeManagerAddress"], share, wire)

    def _dismiss(self, candidate: _Candidate) -> None:
        if self._ray.is_initialized():
            self._ray.kill(candidate.actor)

    def _nodes(self) -> dict[str, dict[str, Any]]:
        return {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}

    def _free(self) -> dict[str, Resources]:
        amounts = self._ray._private.state.available_resources_per_node()
        return {id: _counted(of) for id, of in amounts.items()}

    def _usable(self, amounts: dict[str, Resources]) -> dict[str, Resources]:
        return {
            id: of._replace(gpus=0) if id in self._driverless else of for id, of in amounts.items()
        }


def _counted(amounts: dict[str, float]) -> Resources:
    return Resources(int(amounts.get("CPU", 0)), int(amounts.get("GPU", 0)))


def _by_name(nodes: dict[str, Any], amounts: dict[str, Resources]) -> dict[str, Resources]:
    named: dict[str, Resources] = {}
    for id, node in nodes.items():
        named[unused_name(node["NodeManagerHostname"], named)] = amounts.get(id, Resources(0, 0))
    return named
