"""The promises of a cluster with a pipe for its transport, which needs neither Ray nor MPI."""

import os
import sys
import time
import warnings
from pathlib import Path

import cluster_promises
import numpy as np
import pytest
from cluster_kit import Pipes, afar

import manyfit
from leaks import eventually, is_running, nothing_left_behind
from manyfit.pool import HostLost, interface

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="passes a socket to its agents")


@pytest.fixture(scope="class")
def cluster():
    with pytest.MonkeyPatch.context() as patch, nothing_left_behind():
        cluster = Pipes()
        patch.setattr(interface, "connect", cluster.connect)
        yield cluster


class TestOverAPipe(cluster_promises.OnAnyCluster):
    pass


@pytest.fixture
def pipes(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed agent cannot remove its scratch folder.

    def use(**options):
        cluster = Pipes(**options)
        monkeypatch.setattr(interface, "connect", cluster.connect)
        return cluster

    with nothing_left_behind():
        yield use


def _note_and_wait(folder, name):
    with open(folder / name, "a") as file:
        print(os.getpid(), file=file)
    while not (folder / "go").exists():
        time.sleep(0.01)
    return name


def test_a_lost_host_fails_its_own_task_and_the_next_host_takes_the_rest(pipes, tmp_path):
    cluster = pipes(with_own=False, wait_for_host=60)
    with warnings.catch_warnings(record=True) as given, manyfit.Pool(cluster="pipes") as pool:
        warnings.simplefilter("always")
        first, second = (pool.submit(_note_and_wait, tmp_path, name) for name in "ab")
        pid = int(eventually(lambda: (tmp_path / "a").exists() and (tmp_path / "a").read_text()))
        cluster.agents[0].kill()
        assert eventually(lambda: not is_running(pid))
        (tmp_path / "go").touch()
        cluster.add_host()
        with pytest.raises(manyfit.WorkerDied, match=r"(?s)went with its host.*far1 is gone"):
            first.result()
        assert second.result() == "b"
    assert [len((tmp_path / name).read_text().split()) for name in "ab"] == [1, 1]
    assert any("far1 is gone" in str(warning.message) for warning in given)


@pytest.mark.filterwarnings("ignore:Host far1 is gone")
def test_without_a_host_every_task_ends(pipes):
    cluster = pipes(with_own=False)
    with manyfit.Pool(cluster="pipes") as pool:
        futures = [pool.submit(time.sleep, 600) for _ in range(3)]
        cluster.agents[0].kill()
        assert all(isinstance(future.exception(), HostLost) for future in futures)
        with pytest.raises(HostLost):
            pool.apply(abs, (1,))


def test_a_task_for_a_worker_that_died_while_idle_goes_to_the_next(pipes):
    pipes(with_own=False)
    with manyfit.Pool(cluster="pipes") as pool:
        os.kill(pid := pool.apply(os.getpid), 9)
        assert eventually(lambda: not is_running(pid))
        assert pool.apply(os.getpid) != pid
        scratch = Path(pool.apply(os.getenv, ("MANYFIT_SCRATCH",)))
        assert scratch.exists()
    assert not scratch.exists()


def test_so_does_one_whose_worker_dies_just_as_it_is_handed_over(pipes, tmp_path):
    prelude = f"""
import os, time
from manyfit.workers.launch import LocalWorker
def send(worker, message, send=LocalWorker.send, order={str(tmp_path / "die")!r}):
    if os.path.exists(order):
        os.remove(order)
        worker.kill()
        time.sleep(0.2)
    send(worker, message)
LocalWorker.send = send
"""
    pipes(with_own=False, prelude=prelude)
    with manyfit.Pool(cluster="pipes") as pool:
        pid = pool.apply(os.getpid)
        (tmp_path / "die").touch()
        assert pool.apply(os.getpid) != pid


def test_a_host_without_room_says_so_and_takes_smaller_data(pipes):
    pipes(
        prelude="from manyfit.data import allocation as a\n"
        "a.available_memory = lambda **_: (0, 'here'); a.disk.free_space = lambda _: 0"
    )
    with manyfit.Pool(cluster="pipes") as pool:
        with pytest.raises(MemoryError, match=r"Host far1 has no room.* needs 20.0 MiB"):
            afar(pool, np.sum, np.ones(20 * 2**20, np.uint8))
        assert afar(pool, np.sum, np.ones(2**21, np.uint8)) == 2**21
