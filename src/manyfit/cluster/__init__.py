"""Workers on the hosts of a Ray cluster or an MPI job.

    Slot <-> RemoteWorker <-> RemoteHost <== Ray or MPI ==> Agent <-> Relay <-> LocalWorker

Each host but the caller's has one agent, which starts ordinary workers there. The engines differ
only in how they find hosts and carry bytes.

    roster        the hosts of one pool, as they come and go; `ray` and `mpi` fill it
      dealing       how much of each host a request takes
      versions      what must be the same on all of them
    hosts         the caller's side of a host; `remote` is its side of a worker
    agent         the host's side; `relay` is its side of a worker
    letters       all that the two say to each other, over a `line`
    cargo         shared memory, once for each host
    sources       the user's modules, on their way out
    surroundings  a worker's folder, variables and modules on another host
    folders       files, on their way back
    tunnel        a worker's connections to the caller's loopback ports
"""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manyfit.cluster.allocation import ResourceRequest
    from manyfit.cluster.host_list import HostList

_NEEDS = {"ray": "ray", "mpi": "mpi4py"}


def connect(engine: str, request: ResourceRequest) -> HostList:
    """Take what the request needs. Under MPI only the first rank returns."""
    roster: HostList = _module_of(engine).connect(request)
    return roster


def meet(engine: str | None) -> None:
    """Keep MPI's other ranks here, before they look at data that only the first needs to have."""
    if engine == "mpi":
        _module_of(engine).meet()


def _module_of(engine: str) -> ModuleType:
    if not isinstance(engine, str) or engine not in _NEEDS:
        raise ValueError(f'`cluster` must be "ray", "mpi" or None, not {engine!r}.')
    if importlib.util.find_spec(_NEEDS[engine]) is None:
        raise ImportError(
            f'cluster="{engine}" needs {_NEEDS[engine]}, on every host: '
            f'`pip install "manyfit[{engine}]"`.'
        )
    return importlib.import_module(f"{__name__}.{engine}")
