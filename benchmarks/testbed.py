"""Hosts simulated on one Linux machine: `python -m benchmarks.testbed ENGINE COMMAND...`.

The command runs on node1, inside `benchmarks.offline`. Each other host has its own network
interface, name, processes, /dev/shm and temporary folder, and sees nothing of node1's. A bridge
joins them, and leads nowhere else.

With the engines `mpi` (MPICH), `openmpi` and `srun` the command is that of the ranks. With `ray`
and `slurm` it runs once, beside their daemons.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks import launchers, offline, slurm

OUTLIVED = "testbed: A process of the command has outlived it."
_BIN = Path(sys.executable).parent
_BRIDGE = "testbed"
_RAY_PORT = 6379
_EXIT_TIMEOUT = 10.0
_LAUNCHERS = {"mpi": launchers.mpich, "openmpi": launchers.open_mpi, "srun": launchers.srun}


class Host:
    """A context manager, for use on node1. Its number is 2 or more."""

    def __init__(self, number: int) -> None:
        if _BRIDGE not in psutil.net_if_stats():
            raise SystemExit("Make hosts only under `python -m benchmarks.testbed`.")
        self._number, self.name, self.address = number, f"node{number}", _address(number)

    def __enter__(self) -> Host:
        script = (
            f'hostname {self.name} && mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none /dev/shm'
            " && echo && exec cat"
        )
        apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._keeper = subprocess.Popen([*apart, "sh", "-c", script], **pipes)
        if not self._keeper.stdout.readline():
            raise SystemExit(f"No host could be made: {self._keeper.communicate()[1].decode()}")
        (self._init,) = psutil.Process(self._keeper.pid).children()
        os.environ[f"TESTBED_{self.name}"] = str(self._init.pid)
        self._programs: list[subprocess.Popen[bytes]] = []
        #: What makes a command run there.
        self.prefix = ["nsenter", "-t", str(self._init.pid), "-n", "-m", "-u", "-p"]
        _plug_in(self._number, self._init.pid, self.prefix)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for process in (*self._programs, self._keeper):
            process.communicate()

    def kill(self) -> None:
        """All of its processes, at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()

    def join_ray(self, cores: int = 1, gpus: int = 0) -> None:
        joining = [f"--address={os.environ['RAY_ADDRESS']}"]
        self._programs.append(_start_ray(self.prefix, joining, self.address, cores, gpus))


def kill(host: str) -> None:
    """For the command: one of the hosts that it was started with."""
    psutil.Process(int(os.environ[f"TESTBED_{host}"])).kill()


def bytes_sent_to(host: str) -> int:
    return int(psutil.net_io_counters(pernic=True)[host].bytes_sent)


def command_for(engine: str, *command: str, options: Sequence[str] = ()) -> list[str]:
    """To run in the repository's root."""
    return [sys.executable, "-m", "benchmarks.testbed", *options, engine, *command]


def _address(number: int) -> str:
    return f"10.77.0.{number}"


def _plug_in(number: int, pid: int, prefix: Sequence[str]) -> None:
    _run(f"ip link add node{number} type veth peer name eth0 netns {pid}")
    _run(f"ip link set node{number} master {_BRIDGE} up")
    for command in (
        "link set lo up",
        f"addr add {_address(number)}/24 dev eth0",
        "link set eth0 up",
    ):
        _run(f"ip {command}", prefix)


def _run(command: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, *command.split()], check=True)


def _start_ray(
    prefix: Sequence[str], role: Sequence[str], address: str, cores: int, gpus: int
) -> subprocess.Popen[bytes]:
    sizes = [f"--num-cpus={cores}", f"--num-gpus={gpus}", f"--object-store-memory={2**29}"]
    command = [*prefix, str(_BIN / "ray"), "start", "--block", f"--node-ip-address={address}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(
        [*command, *role, *sizes], env={**os.environ, "PYTHONUNBUFFERED": "1"}, cwd="/", **output
    )
    said = b""
    while b"--block" not in said:
        if not (line := process.stdout.readline()):
            raise SystemExit(f"Ray did not start:\n{said.decode()}")
        said += line
    return process


@contextlib.contextmanager
def _ray(hosts: Sequence[Host], cores: int, gpus: int) -> Iterator[None]:
    role = ["--head", f"--port={_RAY_PORT}", "--include-dashboard=false"]
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    head = _start_ray([], role, _address(1), cores, gpus)
    try:
        os.environ["RAY_ADDRESS"] = f"{_address(1)}:{_RAY_PORT}"
        for host in hosts:
            host.join_ray(cores, gpus)
        yield
    finally:
        head.kill()


def _name_the_hosts(count: int) -> None:
    """Launchers look hosts up by their names. Only this mount namespace sees the list."""
    names = Path(os.environ["HOME"], "hosts")
    lines = (f"{_address(number)} node{number}\n" for number in range(1, count + 1))
    names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    _run(f"mount --bind {names} /etc/hosts")


def _programs(given: argparse.Namespace) -> launchers.Programs:
    count = given.ranks * given.hosts
    if not given.only_first:
        return [(count, given.command)]
    serve = [sys.executable, "-c", "import manyfit; manyfit.Pool(cluster='mpi')"]
    return [(1, given.command), (count - 1, serve)]


def _require_gone(command: list[str]) -> None:
    """Fail if a launcher has left ranks behind, which the end of the hosts would hide."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while any(each.info["cmdline"] == command for each in psutil.process_iter(["cmdline"])):
        if time.monotonic() > deadline:
            raise SystemExit(OUTLIVED)
        time.sleep(0.05)


def _inside(given: argparse.Namespace) -> int:
    offline.require()
    _run("hostname node1")
    _name_the_hosts(given.hosts)
    _run(f"ip link add {_BRIDGE} type bridge")
    _run(f"ip link set {_BRIDGE} arp off up")
    _plug_in(1, os.getpid(), [])
    with contextlib.ExitStack() as stack:
        # Short, since Ray's sockets lie in it.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mf", dir="/tmp"))
        _run(f"mount -t tmpfs none {folder}")
        stack.callback(_run, f"umount --lazy {folder}")
        os.environ["TMPDIR"] = folder
        # Else UCX, which sees one kernel, would use shared memory.
        os.environ.update(UCX_TLS="tcp,self", UCX_NET_DEVICES="eth0")
        hosts = [stack.enter_context(Host(number)) for number in range(2, given.hosts + 1)]
        prefixes = {"node1": [], **{host.name: host.prefix for host in hosts}}
        if given.engine == "ray":
            stack.enter_context(_ray(hosts, given.cores, given.gpus))
        elif given.engine in ("slurm", "srun"):
            slurm.start(prefixes, given.gpus)
        launch = _LAUNCHERS.get(given.engine)
        command = launch(prefixes, given.ranks, _programs(given)) if launch else given.command
        status = subprocess.run(command).returncode
        _require_gone(given.command)
        return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--cores", type=int, default=1, help="of each host, under Ray")
    parser.add_argument("--gpus", type=int, default=0, help="of each host, under Ray and Slurm")
    parser.add_argument("--ranks", type=int, default=1, help="on each host, under MPI")
    parser.add_argument("--only-first", action="store_true", help="other ranks run no script")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("engine", choices=("ray", "slurm", *_LAUNCHERS))
    parser.add_argument("command", nargs=argparse.REMAINDER)
    if (arguments := parser.parse_args()).inside:
        sys.exit(_inside(arguments))
    # With processes of its own, so that none outlasts the command, or this process.
    apart = ["setpriv", "--pdeathsig=KILL"]
    apart += ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
    apart += ["sh", "-c", '"$@"; exit', "sh"]  # It reaps orphans, without which no host can end.
    again = [sys.executable, "-m", "benchmarks.testbed", "--inside", *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.offline", *apart, *again])
