"""A real Slurm on the hosts of `testbed`, with its key and all its files in a temporary folder.

It needs root, and Debian's programs on the path. It uses no cgroups, which are the machine's.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import launchers

_START_TIMEOUT = 60.0
_SETTINGS = """\
ClusterName=testbed
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={temporary}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={temporary}
MailProg=/bin/true
SlurmdTimeout=20
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName={nodes} CPUs={cores} Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


def start(hosts: launchers.Hosts, gpus: int) -> None:
    """Start the controller here and a node's daemon on each host. Its jobs use Open MPI.

    The daemons and their jobs end with the testbed, whose processes have a namespace of their own.
    """
    (folder := Path.home() / "slurm").mkdir()
    log = folder / "log"

    def launch(*command: str) -> None:
        with open(log, "a") as file:
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"Slurm did not start:\n{log.read_text()}")
            time.sleep(0.1)

    _configure(folder, hosts, gpus)
    launchers.use_open_mpi()
    # Each host has a temporary folder of its own at that path, and so its own munged.
    own = Path(os.environ["TMPDIR"], "munge")
    files = [f"--key-file={folder}/key", f"--socket={own}"]
    files += [f"--pid-file={own}.pid", f"--seed-file={own}.seed"]
    for prefix in hosts.values():
        # Without `--force` it refuses a folder that only this user can enter.
        launch(*prefix, "munged", "--foreground", "--force", *files)
        wait_until(functools.partial(_succeeds, *prefix, "test", "-S", str(own)))
    launch("slurmctld", "-D")
    wait_until(lambda: bool(_states()))
    for prefix in hosts.values():
        launch(*prefix, "slurmd", "-D", "-d", str(shutil.which("slurmstepd")))
    wait_until(lambda: _states() == {"idle"})


def _configure(folder: Path, hosts: launchers.Hosts, gpus: int) -> None:
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    names = {"controller": next(iter(hosts)), "nodes": ",".join(hosts)}
    (folder / "slurm.conf").write_text(
        _SETTINGS.format(
            folder=folder, temporary=os.environ["TMPDIR"], cores=os.cpu_count(), gpus=gpus, **names
        )
    )
    # The plugin for version 2 would ask the machine's systemd for a cgroup.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    devices = [folder / f"nvidia{number}" for number in range(gpus)]
    for device in devices:
        device.symlink_to(os.devnull)
    (folder / "gres.conf").write_text("".join(f"Name=gpu File={each}\n" for each in devices))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")


def _states() -> set[str]:
    command = ["sinfo", "--noheader", "--format=%T"]
    return set(subprocess.run(command, capture_output=True, text=True).stdout.split())


def _succeeds(*command: str) -> bool:
    return subprocess.run(command).returncode == 0
