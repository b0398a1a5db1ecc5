"""A cluster whose transport is a pipe, and a way to reach a pool's remote worker."""

import multiprocessing.connection
import queue
import socket
import subprocess
import sys
import time

from manyfit.cluster.host_list import HostList
from manyfit.cluster.hosts import Host, RemoteHost
from manyfit.devices import HostShare
from manyfit.pool import PoolSlots, SessionEnded

_AGENT = """
import multiprocessing.connection, sys, types
from manyfit.cluster.agent import serve
{prelude}
pipe = multiprocessing.connection.Connection(int(sys.argv[1]))
serve(types.SimpleNamespace(send=pipe.send_bytes, receive=pipe.recv_bytes))
"""
_SHARE = HostShare(1, ())


class Pipes:
    """A cluster with one worker on each host. Its `connect` replaces `manyfit.pool.interface`'s."""

    name = "pipes"

    def __init__(self, *, with_own=True, wait_for_host=0, prelude=""):
        self._with_own, self._wait_for_host, self._prelude = with_own, wait_for_host, prelude
        self.agents, self._pipes, self._sent = [], [], 0

    def connect(self, cluster, request):
        self.host_list, self._request = (
            HostList(self.close, self._wait_for_host),
            request.for_workers(1),
        )
        if self._with_own:
            self.host_list.add({Host("own", "127.0.0.1", _SHARE): self._request})
        self.add_host()
        return self.host_list

    def add_host(self):
        near, far = socket.socketpair()
        with far:
            command = [
                sys.executable,
                "-c",
                _AGENT.format(prelude=self._prelude),
                f"{far.fileno()}",
            ]
            self.agents.append(subprocess.Popen(command, pass_fds=[far.fileno()]))
        pipe = multiprocessing.connection.Connection(near.detach())
        self._pipes.append(pipe)
        pipes = self

        class Transport:
            def send(self, packet):
                pipes._sent += len(packet)
                try:
                    pipe.send_bytes(packet)
                except OSError as error:
                    raise EOFError from error

            def receive(self):
                return pipe.recv_bytes()

        host = RemoteHost(f"far{len(self.agents)}", "127.0.0.1", _SHARE, Transport())
        self.host_list.add({host: self._request})

    def bytes_sent(self):
        return self._sent

    def close(self):
        self.host_list.stop_waiting()
        for host in self.host_list.hosts.values():
            host.close()
        for agent, pipe in zip(self.agents, self._pipes, strict=True):
            agent.wait()
            pipe.close()


def afar(pool, function, *arguments):
    """Call a function in the pool's worker on another host."""
    slot = next(n for n, placement in enumerate(PoolSlots(pool).placements) if placement.is_remote)
    inbox = queue.SimpleQueue()
    PoolSlots(pool).open_session(slot, lambda port: port.send(function(*arguments)), inbox.put)
    if isinstance(first := inbox.get(), SessionEnded):
        raise first.error
    assert inbox.get() == SessionEnded(None)
    return first


def stalling(folder):
    """Return `callbacks` that log epochs, and stall in the third unless the file `go on` exists."""

    def begin(epoch, logs):
        with open(folder / "epochs", "a") as file:
            print(f"{socket.gethostname()}:{epoch}", file=file)
        if epoch == 2 and not (folder / "go on").exists():
            time.sleep(600)

    def callbacks():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]

    return callbacks
