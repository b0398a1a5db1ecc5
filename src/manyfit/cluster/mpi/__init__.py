"""Hosts from MPI, where every rank runs the script until it first asks for the cluster.

There rank 0 becomes the caller, and the first rank of each other host its agent. The rest lend
their cores and GPUs, and sleep. All but the caller leave the script when the caller ends.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

from manyfit.cluster import versions
from manyfit.cluster.allocation import ResourceRequest, Resources, deal, settle
from manyfit.cluster.host_list import HostList, unused_name
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.cluster.mpi import rank_watchdog
from manyfit.cluster.mpi.exchange import Exchange, abort, wait_for
from manyfit.devices import Share
from manyfit.devices.gpus import visible_gpus
from manyfit.devices.nvml import installed_gpus
from manyfit.system.process import ranks
from manyfit.system.process.usage import usable_cores

_ADDRESS_VARIABLE = "MANYFIT_ADDRESS"
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_PATIENCE_AT_THE_END = 30.0

_lock = threading.Lock()


def meet() -> _Job:
    """It returns in rank 0 alone."""
    with _lock:
        job = _job()
    if job is None:
        raise SystemExit(0)
    return job


def connect(request: ResourceRequest) -> HostList:
    job = meet()
    known = versions.Versions(trains=request.trials is not None)
    for name, description in job.descriptions.items():
        known.check(name, description["versions"])
        if unreachable := description["unreachable"]:
            raise RuntimeError(
                f"On host {name}, the first rank cannot reach the GPUs of the others "
                f"({', '.join(unreachable)}). Pass `--gpus-per-node` to `srun` in place of "
                "`--gpus-per-task`, or start one task on each node."
            )
    owned = {
        name: Resources(host.share.cores, len(host.share.uuids)) for name, host in job.hosts.items()
    }
    claims = deal(settle(request, owned), owned)
    roster = HostList()
    roster.admit({job.hosts[name]: claim.request for name, claim in claims.items()})
    return roster


class _Job:
    """The caller's hold on all hosts, which lasts as long as its process, for any pool."""

    def __init__(self, mpi: Any, world: Any, descriptions: list[dict[str, Any] | None]) -> None:
        self._world, self._owner = world, os.getpid()
        self._exchange = Exchange(mpi, world)
        self.hosts: dict[str, Host] = {}
        self.descriptions: dict[str, dict[str, Any]] = {}
        for rank, told in enumerate(descriptions):
            if told is None:
                continue
            name = unused_name(told["name"], self.hosts)
            where = name, told["address"], Share(told["cores"], tuple(told["uuids"]))
            self.descriptions[name] = told
            self.hosts[name] = (
                RemoteHost(*where, self._exchange.wire(rank)) if rank else Host(*where)
            )
        self._has_ended = False
        atexit.register(self._end)
        # MPI deletes this first, if the script calls `Finalize` itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._end()), True)

    def _end(self) -> None:
        if self._has_ended or self._owner != os.getpid():
            return
        self._has_ended = True
        for host in self.hosts.values():
            host.close()
        self._exchange.close()
        if not wait_for(self._world.Ibarrier(), _PATIENCE_AT_THE_END):
            abort(self._world, "manyfit: A rank does not end with the caller, so all are ended.\n")


@functools.cache
def _job() -> _Job | None:
    """None in the other ranks, once the caller has ended."""
    with rank_watchdog.watching_the_host():
        mpi = _started_mpi()
    world, duplicating = mpi.COMM_WORLD.Idup()
    rank_watchdog.wait_for_all(mpi, duplicating)  # A rank may be hours behind.
    ranks.all_have_met()
    with _ending_all_on_error(world):
        neighbours = world.Split_type(mpi.COMM_TYPE_SHARED, key=world.rank)
        lent = neighbours.gather((ranks.cores_of_the_job(), [gpu.uuid for gpu in visible_gpus()]))
        is_alone = neighbours.size == world.size
        descriptions = world.gather(lent and _describe(lent, is_alone))
        if world.rank == 0:
            return _Job(mpi, world, descriptions)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the caller's to answer.
        if lent:
            _serve(Exchange(mpi, world))
        wait_for(world.Ibarrier())
    return None


def _serve(exchange: Exchange) -> None:
    from manyfit.cluster.agent import serve

    serve(exchange.wire(0))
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


def _describe(lent: list[tuple[set[int], list[str]]], is_alone: bool) -> dict[str, Any]:
    """In a host's first rank, which takes over what all ranks there have. Any version reads it."""
    ranks.bind_to(set().union(*(cores for cores, _ in lent)))
    uuids = list(dict.fromkeys(uuid for _, uuids in lent for uuid in uuids))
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
    """What this host's name stands for, unless that is the loopback, as Debian has it."""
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
    """The script might catch it, and leave the other ranks waiting."""
    try:
        yield
    except BaseException:
        abort(world)
