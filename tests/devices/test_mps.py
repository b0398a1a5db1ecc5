"""Workers join the user's MPS daemon, here a script, and leave it before they are killed."""

import os
import shutil
import subprocess
import threading
import time

import pytest

import manyfit
from leaks import eventually, is_running, no_leaks, stretched  # noqa: F401
from manyfit.workers.mps_clients import MpsClient

CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"
read command server client
case $command in
    get_server_list) test -e hangs && exec sleep 60; cat servers ;;
    get_client_list) cat clients ;;
    terminate_client) test -e /proc/$client && echo $server $client >> terminated ;;
esac
"""


@pytest.fixture
def daemon(machine, tmp_path, monkeypatch, no_leaks):  # noqa: F811
    machine("t").run_mps()
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(CONTROL)
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    program = shutil.copy(shutil.which("sleep"), tmp_path / "nvidia-cuda-mps-server")
    with subprocess.Popen([program, "300"]) as server:
        yield machine.fuse(0).parent, server.pid
        server.kill()


def kill_a_busy_worker(folder, server):
    with manyfit.Pool() as pool:
        worker, pipes = pool.apply(lambda: (os.getpid(), os.environ["CUDA_MPS_PIPE_DIRECTORY"]))
        assert pipes == str(folder)
        (folder / "servers").write_text(f"{server}\n")
        (folder / "clients").write_text(f"{os.getpid()}\n{worker}\n")
        pool.apply_async(lambda: ((folder / "busy").touch(), time.sleep(300)))
        assert eventually((folder / "busy").exists)
    assert not is_running(worker)
    return worker


def test_a_worker_and_no_other_client_is_taken_off_the_server_while_it_lives(daemon):
    folder, server = daemon
    worker = kill_a_busy_worker(folder, server)
    assert (folder / "terminated").read_text() == f"{server} {worker}\n"


def test_the_numbers_of_a_daemon_outside_the_container_are_not_trusted(daemon):
    folder, _ = daemon
    kill_a_busy_worker(folder, server=os.getpid())
    assert not (folder / "terminated").exists()


def test_a_daemon_that_hangs_does_not_keep_a_worker_alive(daemon):
    folder, _ = daemon
    (folder / "hangs").touch()
    client = MpsClient({**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(folder)}, timeout=0.2)
    killed, began = threading.Event(), time.monotonic()
    client.disconnect_then(killed.set)
    assert killed.wait(stretched(5))
    assert time.monotonic() - began >= 0.2  # So the daemon was asked, and did hang.
