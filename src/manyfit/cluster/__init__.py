"""Workers on the hosts of a Ray cluster or an MPI job.

    Slot <-> RemoteWorker <-> RemoteHost <== Ray or MPI ==> agent <-> WorkerRelay <-> LocalWorker

Each host but the caller's has one agent, which starts ordinary workers there. Ray and MPI differ
only in how they find hosts and carry bytes.

    host_list             the hosts of one pool, as they come and go; `ray` and `mpi` fill it
      allocation          how much of each host a request takes
      versions            what must be the same on all hosts
    hosts                 the caller's side of a host
      remote_worker       the caller's side of a worker there
    agent                 the host's side
      worker_relay        the agent's side of a worker
      worker_environment  a worker's folder, variables and modules on another host
    messages              all that the two sides say to each other
      host_channel        carries the messages over Ray or MPI
    replication           shared memory, once for each host
    user_modules          the user's modules, on their way out
    folders               files, on their way back
    tunnel                a worker's connections to the caller's loopback ports
      loopback            connections that need a secret, for the tunnel and for data pipelines
"""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manyfit.cluster.allocation import ResourceRequest
    from manyfit.cluster.host_list import HostList

_PACKAGES = {"ray": "ray", "mpi": "mpi4py"}


def connect(cluster: str, request: ResourceRequest) -> HostList:
    """Return the hosts that the request needs. Under MPI only the first rank returns."""
    host_list: HostList = _module_of(cluster).connect(request)
    return host_list


def rendezvous(cluster: str | None) -> None:
    """Keep MPI's other ranks here, before they look at data that only rank 0 needs to have."""
    if cluster == "mpi":
        _module_of(cluster).rendezvous()


def _module_of(cluster: str) -> ModuleType:
    if not isinstance(cluster, str) or cluster not in _PACKAGES:
        raise ValueError(f'`cluster` must be "ray", "mpi" or None, not {cluster!r}.')
    if importlib.util.find_spec(_PACKAGES[cluster]) is None:
        raise ImportError(
            f'cluster="{cluster}" needs {_PACKAGES[cluster]}, on every host: '
            f'`pip install "manyfit[{cluster}]"`.'
        )
    return importlib.import_module(f"{__name__}.{cluster}")
