"""The commands by which MPICH, Open MPI and Slurm start ranks on the hosts of `testbed`.

Open MPI is Debian's, unless `TESTBED_OPEN_MPI` names the folder of another.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

#: For each host's name, what makes a command run there. The first host is this one.
Hosts = Mapping[str, Sequence[str]]
#: How many ranks run each command.
Programs = Sequence[tuple[int, Sequence[str]]]


def mpich(hosts: Hosts, ranks: int, programs: Programs) -> list[str]:
    return [
        str(Path(sys.executable).with_name("mpiexec")),
        *("-launcher", "rsh", "-launcher-exec", _remote_shell(hosts)),
        *("-hosts", _places(hosts, ranks), *_joined(programs)),
    ]


def open_mpi(hosts: Hosts, ranks: int, programs: Programs) -> list[str]:
    folder, shell = os.environ.get("TESTBED_OPEN_MPI"), _remote_shell(hosts)
    use_open_mpi(f"{folder}/lib/" if folder else "")
    os.environ.update(
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
        OMPI_MCA_plm_rsh_agent=shell,
        PRTE_MCA_plm_ssh_agent=shell,  # Its name from version 5 on.
    )
    return [
        f"{folder}/bin/mpiexec" if folder else "mpiexec.openmpi",
        *("--host", _places(hosts, ranks), *_joined(programs)),
    ]


def srun(hosts: Hosts, ranks: int, programs: Programs) -> list[str]:
    """With the options of the manual, but for a shorter wait."""
    lines = [shlex.join(command) for count, command in programs for _ in range(count)]
    cases = "".join(f"{rank}) exec {line};; " for rank, line in enumerate(lines))
    return [
        *("srun", "--mpi=pmix", "--kill-on-bad-exit", "--wait=8", "--overcommit"),
        *(f"--nodes={len(hosts)}", f"--ntasks={len(lines)}", f"--distribution=plane={ranks}"),
        *("sh", "-c", f"case $SLURM_PROCID in {cases}esac"),
    ]


def use_open_mpi(library_folder: str = "") -> None:
    """Have mpi4py load Open MPI, which then uses the hosts' network and yields while it waits."""
    os.environ.update(
        MPI4PY_LIBMPI=f"{library_folder}libmpi.so.40",
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl_tcp_if_include="eth0",
        OMPI_MCA_mpi_yield_when_idle="1",
    )


def _places(hosts: Hosts, ranks: int) -> str:
    return ",".join(f"{name}:{ranks}" for name in hosts)


def _joined(programs: Programs) -> list[str]:
    return [word for count, command in programs for word in (":", "-n", str(count), *command)][1:]


def _remote_shell(hosts: Hosts) -> str:
    """Write a script that stands in for ssh, and return its path."""
    cases = "".join(f"{name}) set -- {shlex.join(prefix)};; " for name, prefix in hosts.items())
    shell = Path(os.environ["HOME"], "remote-shell")
    shell.write_text(
        f'#!/bin/sh\nhost=$1; shift; line="$*"; set --\ncase $host in {cases}esac\n'
        'exec "$@" sh -c "$line"\n'
    )
    shell.chmod(0o700)
    return str(shell)
