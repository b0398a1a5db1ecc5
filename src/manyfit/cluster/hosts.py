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
from manyfit.cluster.user_modules import ModuleSender
from manyfit.cluster.tunnel import CallerTunnel
from manyfit.devices import Placement, Share, nvml
from manyfit.devices.placement import remote_probes
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import HostLost
from manyfit.workers.launch import LocalWorker, Worker

_PATIENCE_WITH_A_PROBE = 2.0
_PATIENCE_AT_THE_END = 10.0

_log = logging.getLogger("manyfit")


class Host:
    """The caller's own. Its workers are the caller's children, and nothing is copied for them."""

    def __init__(self, name: str, address: str, share: Share) -> None:
        self.name, self.address, self.share = name, address, share
        #: How it was lost, as a sentence.
        self.loss: str | None = None
        #: Whether that was before the caller left it.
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
    """One thread reads its agent's letters, and waits for no worker."""

    def __init__(self, name: str, address: str, share: Share, wire: Transport) -> None:
        super().__init__(name, address, share)
        self._channel = HostChannel(wire)
        self._replicator = Replicator(self._channel)
        self._modules = ModuleSender(self._channel)
        self._tunnel = CallerTunnel(self._channel.post)
        self._numbers = itertools.count()
        self._workers: dict[int, RemoteWorker] = {}
        self._questions: dict[int, concurrent.futures.Future[messages.Answer]] = {}
        #: By UUID, the latest question after a GPU's health.
        self._probes: dict[str, concurrent.futures.Future[messages.Answer]] = {}
        #: Where each file that has come back was put.
        self._returned: dict[Path, Path] = {}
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
        self._modules.post(inheritance, partial(messages.Launch, number, placement))
        return worker

    def close(self) -> None:
        """The agent kills the workers that are left, and removes its files."""
        self._is_closing = True
        self._channel.close(0)
        if self._reader is not threading.current_thread():
            self._reader.join(_PATIENCE_AT_THE_END)
        self._lose("the caller has left it")

    def _plan(self, request: ResourceRequest) -> list[Placement]:
        placements = self._value_of(self._ask(partial(request.plan, self.share)).result())
        return [replace(placement, is_remote=True) for placement in placements]

    def _failure_of(self, uuid: str, waits: bool) -> str | None:
        with suppress(HostLost, concurrent.futures.TimeoutError):
            previous = self._probes.get(uuid)
            if not waits and previous and not previous.done():
                return None
            self._probes[uuid] = latest = self._ask(partial(nvml.failure, uuid))
            if probe := latest if waits else previous:
                failure: str | None = self._value_of(probe.result(waits * _PATIENCE_WITH_A_PROBE))
                return failure
        return None

    def _ask(self, question: Callable[[], Any]) -> concurrent.futures.Future[messages.Answer]:
        number = next(self._numbers)
        with self._lock:
            if self.loss is not None:
                raise HostLost(self.loss)
            future = self._questions[number] = concurrent.futures.Future()
        self._channel.post(messages.Question(number, question))
        return future

    def _value_of(self, answer: messages.Answer) -> Any:
        for text in answer.warnings:
            warnings.warn(f"On host {self.name}: {text}", stacklevel=1)
        if answer.error is not None:
            raise answer.error
        return answer.value

    def _read_all(self) -> None:
        how = "its agent has ended"
        try:
            for letter in self._channel:
                self._take(letter)
                del letter  # It may be a large result.
        except Exception as error:
            how = str(error) if isinstance(error, EOFError) and error.args else repr(error)
        finally:
            self._channel.close(0)
            self._lose(how)

    def _take(self, letter: Any) -> None:
        match letter:
            case messages.Answer(number):
                with self._lock:
                    if question := self._questions.pop(number, None):
                        question.set_result(letter)
            case folders.FolderChanges(directory, files):
                for name, change in files.items():
                    self._put_back(Path(directory, name), change)
            case messages.OpenTunnel():
                self._tunnel.open(letter)
            case messages.TunnelData():
                self._tunnel.deliver(letter)
            case _ if worker := self._workers.get(letter.worker):
                worker.take(letter)
                if isinstance(letter, messages.Buried):
                    self._workers.pop(letter.worker, None)

    def _put_back(self, path: Path, change: folders.FileChange | None) -> None:
        """The task did not see the caller's files, so it cannot have meant to replace one."""
        if path not in self._returned:
            beside = path.with_name(f"{path.stem}.{self.name}{path.suffix}")
            self._returned[path] = beside if path.exists() else path
            if path.exists():
                _log.warning("%s exists, so what %s wrote there is in %s.", path, self.name, beside)
        try:
            folders.apply_change(self._returned[path], change)
        except OSError as error:
            _log.warning("A file from %s could not be written: %s", self.name, error)

    def _lose(self, how: str) -> None:
        with self._lock:
            if self.loss is not None:
                return
            workers, self._workers = self._workers, {}
            for worker in list(workers.values()):
                worker.is_gone = True
            self.loss = f"Host {self.name} is gone: {how}."
            while self._questions:
                self._questions.popitem()[1].set_exception(HostLost(self.loss))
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
