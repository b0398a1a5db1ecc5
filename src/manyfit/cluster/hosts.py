"""The caller's side of a host."""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from manyfit.cluster import folders, messages
from manyfit.cluster.allocation import ResourceRequest
from manyfit.cluster.host_channel import HostChannel, Transport
from manyfit.cluster.remote_worker import RemoteWorker
from manyfit.cluster.replication import Replicator
from manyfit.cluster.tunnel import CallerTunnel
from manyfit.cluster.user_modules import ModuleSender
from manyfit.devices import HostShare, Placement, nvml
from manyfit.devices.placement import remote_probes
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import HostLost
from manyfit.workers.launch import LocalWorker, Worker

#: Seconds. A GPU whose host is slower to answer counts as healthy, so that the run goes on.
_PROBE_TIMEOUT = 2.0
#: Seconds for an agent to kill its workers and remove its files. A silent one is left behind.
_CLOSE_TIMEOUT = 10.0

_log = logging.getLogger("manyfit")


class Host:
    """The caller's own host, whose workers are the caller's children and need no copies."""

    def __init__(self, name: str, address: str, share: HostShare) -> None:
        self.name, self.address, self.share = name, address, share
        #: A sentence that says how the host was lost or left.
        self.loss: str | None = None
        #: True if the host was lost before the caller left it.
        self.was_lost = False
        self.on_loss: Callable[[Host], None] = lambda host: None

    def plan(self, request: ResourceRequest) -> list[Placement]:
        where: dict[str, Any] = {"host": self.name, "address": self.address}
        try:
            return [replace(placement, **where) for placement in self._plan(request)]
        except HostLost:
            raise
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"On host {self.name}: {error}") from None

    def launch(self, placement: Placement, inheritance: Inheritance) -> Worker:
        return LocalWorker(placement, inheritance)

    def close(self) -> None:
        pass

    def _plan(self, request: ResourceRequest) -> list[Placement]:
        return request.plan(self.share)


class RemoteHost(Host):
    """Another host. One thread handles its agent's messages, and never waits for a worker."""

    def __init__(self, name: str, address: str, share: HostShare, transport: Transport) -> None:
        super().__init__(name, address, share)
        self._channel = HostChannel(transport)
        self._replicator = Replicator(self._channel)
        self._modules = ModuleSender(self._channel)
        self._tunnel = CallerTunnel(self._channel.post)
        self._numbers = itertools.count()
        self._workers: dict[int, RemoteWorker] = {}
        self._replies: dict[int, concurrent.futures.Future[messages.HostReply]] = {}
        #: By UUID, the reply to the latest probe of a GPU's health.
        self._probes: dict[str, concurrent.futures.Future[messages.HostReply]] = {}
        #: Where each file that has come back was put.
        self._returned_files: dict[Path, Path] = {}
        self._lock = threading.Lock()
        self._is_closing = False
        remote_probes.update(dict.fromkeys(share.uuids, self._failure_of))
        self._reader = threading.Thread(target=self._read_all, name="manyfit-host", daemon=True)
        self._reader.start()

    def launch(self, placement: Placement, inheritance: Inheritance) -> Worker:
        number = next(self._numbers)
        with self._lock:
            if self.loss is not None:
                raise HostLost(self.loss)
            worker = RemoteWorker(number, self.name, self._channel, self._replicator, self._modules)
            self._workers[number] = worker
        self._modules.post(inheritance, partial(messages.LaunchWorker, number, placement))
        return worker

    def close(self) -> None:
        """Close the channel, upon which the agent kills its workers and removes its files."""
        self._is_closing = True
        self._channel.close(0)
        if self._reader is not threading.current_thread():
            self._reader.join(_CLOSE_TIMEOUT)
        self._lose("the caller has left it")

    def _plan(self, request: ResourceRequest) -> list[Placement]:
        placements = self._value_of(self._call(partial(request.plan, self.share)).result())
        return [replace(placement, is_remote=True) for placement in placements]

    def _failure_of(self, uuid: str, waits: bool) -> str | None:
        """Return why a GPU has failed. Without `waits`, use the reply to the previous probe."""
        with suppress(HostLost, concurrent.futures.TimeoutError):
            previous = self._probes.get(uuid)
            if not waits and previous and not previous.done():
                return None
            self._probes[uuid] = latest = self._call(partial(nvml.failure, uuid))
            if probe := latest if waits else previous:
                failure: str | None = self._value_of(probe.result(waits * _PROBE_TIMEOUT))
                return failure
        return None

    def _call(self, function: Callable[[], Any]) -> concurrent.futures.Future[messages.HostReply]:
        number = next(self._numbers)
        with self._lock:
            if self.loss is not None:
                raise HostLost(self.loss)
            future = self._replies[number] = concurrent.futures.Future()
        self._channel.post(messages.HostRequest(number, function))
        return future

    def _value_of(self, reply: messages.HostReply) -> Any:
        for text in reply.warnings:
            warnings.warn(f"On host {self.name}: {text}", stacklevel=1)
        if reply.error is not None:
            raise reply.error
        return reply.value

    def _read_all(self) -> None:
        reason = "its agent has ended"
        try:
            for message in self._channel:
                self._handle(message)
                del message  # Else a large result would stay until the next message.
        except Exception as error:
            reason = str(error) if isinstance(error, EOFError) and error.args else repr(error)
        finally:
            self._channel.close(0)
            self._lose(reason)

    def _handle(self, message: Any) -> None:
        match message:
            case messages.HostReply(number):
                with self._lock:
                    if future := self._replies.pop(number, None):
                        future.set_result(message)
            case folders.FolderChanges(directory, files):
                for name, change in files.items():
                    self._write_returned_file(Path(directory, name), change)
            case messages.OpenTunnel():
                self._tunnel.open(message)
            case messages.TunnelData():
                self._tunnel.deliver(message)
            case _ if worker := self._workers.get(message.worker):
                worker.handle(message)
                if isinstance(message, messages.WorkerExited):
                    self._workers.pop(message.worker, None)

    def _write_returned_file(self, path: Path, change: folders.FileChange | None) -> None:
        """Write a remote task's file, but over none of the caller's, which the task never saw."""
        if path not in self._returned_files:
            beside = path.with_name(f"{path.stem}.{self.name}{path.suffix}")
            self._returned_files[path] = beside if path.exists() else path
            if path.exists():
                _log.warning("%s exists, so what %s wrote there is in %s.", path, self.name, beside)
        try:
            folders.apply_change(self._returned_files[path], change)
        except OSError as error:
            _log.warning("A file from %s could not be written: %s", self.name, error)

    def _lose(self, reason: str) -> None:
        with self._lock:
            if self.loss is not None:
                return
            workers, self._workers = self._workers, {}
            for worker in list(workers.values()):
                worker.is_gone = True
            self.loss = f"Host {self.name} is gone: {reason}."
            while self._replies:
                self._replies.popitem()[1].set_exception(HostLost(self.loss))
        for uuid in self.share.uuids:
            if remote_probes.get(uuid) == self._failure_of:
                del remote_probes[uuid]
        self._tunnel.close()
        self._replicator.close()
        try:
            if not self._is_closing:
                self.was_lost = True
                self.on_loss(self)  # First, so that no slot takes another task.
        finally:
            for worker in list(workers.values()):
                worker.lose(self.loss)
