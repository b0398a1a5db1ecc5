"""Takes hosts from MPI, where every rank runs the script until it first asks for the cluster.

There rank 0 becomes the caller, and the first rank of each other host its agent. The rest give up
their cores and GPUs, and sleep. All but the caller leave the script when the caller ends.

    exchange          sends packets between ranks
    rank_watchdog     ends the job if a rank of this host is gone while MPI starts
    watchdog_process  its program
    signals           Ctrl-C and SIGTERM in the other ranks
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, TypedDict

from manyfit.cluster import versions
from manyfit.cluster.allocation import ResourceRequest, Resources, allocate, resolve
from manyfit.cluster.host_list import HostList, unused_name
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.cluster.mpi import rank_watchdog, signals
from manyfit.cluster.mpi.exchange import Exchange, abort, wait_for
from manyfit.devices import HostShare
from manyfit.devices.gpus import visible_gpus
from manyfit.devices.nvml import installed_gpus
from manyfit.system.process import ranks
from manyfit.system.process.usage import usable_cores

_ADDRESS_VARIABLE = "MANYFIT_ADDRESS"
#: The variables in which launchers give the number of ranks.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
#: Seconds for the other ranks to follow the caller, before the whole job is aborted.
_EXIT_TIMEOUT = 30.0

_lock = threading.Lock()


class _HostDescription(TypedDict):
    """A plain dict, so that a caller with other versions can read it and say so."""

    name: str
    address: str
    cores: int
    uuids: list[str]
    unreachable: list[str]
    versions: dict[str, str]


def rendezvous() -> _Job:
    """Wait for all ranks, and return the job in rank 0. The others exit when rank 0 ends."""
    with _lock:
        job = _job()
    if job is None:
        raise SystemExit(0)
    return job


def connect(request: ResourceRequest) -> HostList:
    job = rendezvous()
    version_check = versions.VersionCheck(trains=request.trials is not None)
    for name, description in job.descriptions.items():
        version_check.check(name, description["versions"])
        if unreachable := description["unreachable"]:
            raise RuntimeError(
                f"On host {name}, the first rank cannot reach the GPUs of the others "
                f"({', '.join(unreachable)}). Pass `--gpus-per-node` to `srun` in place of "
                "`--gpus-per-task`, or start one task on each node."
            )
    owned = {
        name: Resources(host.share.cores, len(host.share.uuids)) for name, host in job.hosts.items()
    }
    claims = allocate(resolve(request, owned), owned)
    host_list = HostList()
    host_list.add({job.hosts[name]: claim.request for name, claim in claims.items()})
    return host_list


class _Job:
    """The hosts of the MPI job, which serve all pools until the caller's process ends."""

    def __init__(self, mpi: Any, world: Any, descriptions: list[_HostDescription | None]) -> None:
        self._world, self._owner = world, os.getpid()
        self._exchange = Exchange(mpi, world)
        self.hosts: dict[str, Host] = {}
        self.descriptions: dict[str, _HostDescription] = {}
        for rank, description in enumerate(descriptions):
            if description is None:
                continue
            name = unused_name(description["name"], self.hosts)
            where = (
                name,
                description["address"],
                HostShare(description["cores"], tuple(description["uuids"])),
            )
            self.descriptions[name] = description
            self.hosts[name] = (
                RemoteHost(*where, self._exchange.transport(rank)) if rank else Host(*where)
            )
        self._has_ended = False
        atexit.register(self._end)
        # MPI deletes this attribute first, if the script calls `Finalize` itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._end()), True)

    def _end(self) -> None:
        if self._has_ended or self._owner != os.getpid():
            return
        self._has_ended = True
        for host in self.hosts.values():
            host.close()
        self._exchange.close()
        if not wait_for(self._world.Ibarrier(), _EXIT_TIMEOUT):
            abort(self._world, "manyfit: A rank does not end with the caller, so all are ended.\n")


@functools.cache
def _job() -> _Job | None:
    """Return the job in rank 0. In other ranks, serve until the caller ends, and return None."""
    ranks.announce_waiting()
    with rank_watchdog.watching_the_host():
        mpi = _started_mpi()
    ranks.announce_waiting()  # Open MPI's launcher can be reached only now.
    world, duplicating = mpi.COMM_WORLD.Idup()
    wait_for(duplicating)  # A rank may be hours behind.
    ranks.note_all_joined()
    with _ending_all_on_error(world):
        neighbours = world.Split_type(mpi.COMM_TYPE_SHARED, key=world.rank)
        shares = neighbours.gather((ranks.cores_of_the_job(), [gpu.uuid for gpu in visible_gpus()]))
        is_alone = neighbours.size == world.size
        descriptions = world.gather(shares and _describe(shares, is_alone))
        if world.rank == 0:
            return _Job(mpi, world, descriptions)
        if shares:
            _serve(Exchange(mpi, world))
        else:
            signals.leave_to_the_caller(lambda: None)
        wait_for(world.Ibarrier())
    return None


def _serve(exchange: Exchange) -> None:
    from manyfit.cluster.agent import serve

    signals.leave_to_the_caller(functools.partial(exchange.cut_off, 0))
    serve(exchange.transport(0))
    exchange.close()


def _started_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f'cluster="mpi" needs an MPI library, and mpi4py finds none ({error}). Load the '
            "cluster's MPI module, or `pip install mpich`."
        ) from None
    if MPI.Is_finalized() or not MPI.Is_initialized() or MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise RuntimeError(
            'cluster="mpi" needs MPI to be running, at the thread level "serialized" or '
            '"multiple". Leave `mpi4py.rc` as it is, and do not call `MPI.Finalize` before.'
        )
    started = next((os.environ[name] for name in _SIZES if name in os.environ), "1")
    if MPI.COMM_WORLD.size == 1 and started != "1":
        raise RuntimeError(
            f"{started} ranks were started, but MPI shows this one alone, so each would do all the "
            "work. Use the `mpiexec` of the library that mpi4py loads "
            f"({MPI.get_vendor()[0]}), or pass `srun` the right `--mpi=` of `srun --mpi=list`."
        )
    return MPI


def _describe(shares: list[tuple[set[int], list[str]]], is_alone: bool) -> _HostDescription:
    """Take over the cores and GPUs of all this host's ranks, and describe the host."""
    ranks.bind_to(set().union(*(cores for cores, _ in shares)))
    uuids = list(dict.fromkeys(uuid for _, uuids in shares for uuid in uuids))
    gpus = installed_gpus() if uuids else []
    reachable = {part.uuid for gpu in gpus for part in (gpu, *gpu.instances)}
    return {
        "name": socket.gethostname(),
        "address": os.environ.get(_ADDRESS_VARIABLE) or ("127.0.0.1" if is_alone else _address()),
        "cores": usable_cores(),
        "uuids": uuids,
        "unreachable": [uuid for uuid in uuids if uuid not in reachable],
        "versions": versions.installed(),
    }


def _address() -> str:
    """Return the address of this host's name, or another where that is the loopback (Debian)."""
    import psutil

    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    own = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and address.family == socket.AF_INET
        if not address.address.startswith("127.")
    ]
    with contextlib.suppress(OSError):
        if len(own) > 1 and (named := socket.gethostbyname(socket.gethostname())) in own:
            return named
    return own[0] if own else "127.0.0.1"


@contextlib.contextmanager
def _ending_all_on_error(world: Any) -> Iterator[None]:
    """Abort the job on an error, which the script might catch while the other ranks wait."""
    try:
        yield
    except BaseException:
        abort(world)
