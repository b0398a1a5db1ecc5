"""Tests that test_ray_and_mpi.py runs on the first host of `benchmarks.testbed`."""

import functools
import os
import socket
import tempfile
import threading
import time
import types
from pathlib import Path

import cluster_promises
import numpy as np
import psutil
import pytest
from cluster_kit import afar

import kit
import manyfit
from benchmarks import testbed
from leaks import eventually
from manyfit.cluster import ray as ray_hosts
from manyfit.pool import PoolSlots

CLUSTER = os.environ["CLUSTER"]
only_on_ray = pytest.mark.skipif(CLUSTER != "ray", reason="an MPI job has its hosts for good")


@pytest.fixture(scope="module")
def cluster():
    return types.SimpleNamespace(name=CLUSTER, bytes_sent=lambda: testbed.bytes_sent_to("node2"))


class TestPromises(cluster_promises.OnAnyCluster):
    def test_hosts_have_their_names_and_addresses_and_share_no_folder(self, pool, tmp_path):
        places = [(placement.host, placement.address) for placement in PoolSlots(pool).placements]
        assert places == [("node1", "10.77.0.1"), ("node2", "10.77.0.2")]
        assert afar(pool, lambda: (socket.gethostname(), tmp_path.exists())) == ("node2", False)

    def test_files_in_the_working_directory_come_back_and_replace_none(self, pool, tmp_path):
        Path("mine.txt").write_text("the caller's")
        afar(pool, lambda: [Path(name).write_text("afar") for name in ("new.txt", "mine.txt")])
        assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
            "mine.txt": "the caller's",
            "mine.node2.txt": "afar",
            "new.txt": "afar",
        }

    def test_an_array_over_2_gib_arrives_whole(self, pool, tmp_path):
        x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (2**31 + 2**20,))
        x[:: 2**27] = np.arange(1, 18)
        x[-1] = 99
        assert afar(pool, lambda: (x[:: 2**27].tolist(), x[-1])) == (list(range(1, 18)), 99)


def tune_ray(monkeypatch, **arguments):
    monkeypatch.setattr(ray_hosts, "connect", functools.partial(ray_hosts.connect, **arguments))


@pytest.fixture
def free_cores(monkeypatch):
    """Count the cores that Ray has free. A pool waits for that as long as a busy machine needs."""
    import ray

    tune_ray(monkeypatch, release_timeout=15)
    return lambda: ray.available_resources().get("CPU", 0)


def test_a_request_that_no_host_can_meet_is_refused():
    with pytest.raises(
        ValueError, match=r"(?s)needs 2 GPUs of one host.*node2: \d+ cores?, 0 GPUs"
    ):
        manyfit.Pool(gpus_per_task=2, cluster=CLUSTER)


def test_versions_that_differ_are_refused(monkeypatch, free_cores):
    from manyfit.cluster import versions

    here = {**versions.installed(), "numpy": "1.0"}
    monkeypatch.setattr(versions, "installed", lambda: here)
    with pytest.raises(
        RuntimeError, match=r"(?s)Host node\d has other.*numpy is .* 1.0 on the call"
    ):
        manyfit.Pool(cluster=CLUSTER)
    assert CLUSTER != "ray" or free_cores() == 2


@only_on_ray
def test_a_pool_takes_what_it_needs_through_ray_and_gives_it_back(free_cores):
    with manyfit.Pool(1, cluster="ray"):
        assert eventually(lambda: free_cores() == 1)
        with manyfit.Pool(cluster="ray") as second:
            assert second.apply(socket.gethostname) == "node2"
            assert eventually(lambda: free_cores() == 0)
    assert free_cores() == 2


@only_on_ray
def test_an_actor_that_cannot_start_is_an_error(monkeypatch, free_cores):
    class Broken:
        def __init__(self):
            raise OSError("out of order")

        def describe(self, serves):
            pass

    monkeypatch.setattr("manyfit.cluster.ray.AgentActor", Broken)
    tune_ray(monkeypatch, max_failures=1)
    with pytest.raises(RuntimeError, match=r"(?s)cannot keep an actor on any host.*out of order"):
        manyfit.Pool(cluster="ray")
    assert free_cores() == 2


@only_on_ray
def test_an_actor_that_is_killed_is_replaced_where_it_was():
    with manyfit.Pool(1, cluster="ray"), manyfit.Pool(cluster="ray") as pool:
        # On node1, the worker's grandparent would be this process.
        assert [placement.host for placement in PoolSlots(pool).placements] == ["node2"]
        with (
            pytest.warns(RuntimeWarning, match="Host node2 is gone"),
            pytest.raises(manyfit.WorkerDied, match="went with its host"),
        ):
            pool.apply(lambda: (psutil.Process().parent().parent().kill(), time.sleep(600)))
        assert pool.apply(socket.gethostname) == "node2"


def _callbacks():
    import keras

    def note(epoch, logs):
        print("said on", socket.gethostname())
        with open(manyfit.current().directory / "hosts.txt", "a") as file:
            print(epoch, socket.gethostname(), file=file)

    return [keras.callbacks.LambdaCallback(on_epoch_end=note), keras.callbacks.CSVLogger("log.csv")]


def _assert_equal(results, wanted):
    for trial, other in zip(results, wanted, strict=True):
        assert (trial.status, trial.params) == (other.status, other.params), trial.error
        kit.assert_same_history(trial.history, other.history)
        kit.assert_same_weights(trial.load_model(), other.load_model())


def _hosts_of(results):
    return {trial.device.partition("/")[0] for trial in results}


def _on_both_hosts():
    """A builder that waits for the other host's first trial, so that neither takes them all."""
    meeting = Path(tempfile.mkdtemp(dir=Path.home()))  # The one folder that both see.

    def build(lr):
        (meeting / socket.gethostname()).touch()
        assert eventually(lambda: len(os.listdir(meeting)) == 2, 120)
        return kit.mlp(lr)

    return build


@pytest.fixture(scope="module")
def local():
    with manyfit.Pool(1) as pool:
        yield pool


@pytest.fixture(autouse=True)
def _in_a_folder_of_node1(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TestTraining:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls):
        with manyfit.Pool(2, cluster=CLUSTER) as pool:
            yield pool

    def test_models_logs_and_files_come_back(self, pool, local):
        call = {"params": manyfit.grid(lr=[0.01, 0.02, 0.03]), "epochs": 2}
        results = manyfit.fit(
            _on_both_hosts(),
            kit.X,
            kit.Y,
            callbacks=_callbacks(),
            after=lambda model: {"size": Path(f"{socket.gethostname()}.txt").write_text("here")},
            pool=pool,
            **call,
        )
        assert Path("node2.txt").read_text() == "here"
        assert {trial.device for trial in results} == {"node1/cpu", "node2/cpu"}
        for trial in results:
            host = trial.device.partition("/")[0]
            assert (trial.directory / "hosts.txt").read_text() == f"0 {host}\n1 {host}\n"
            assert len((trial.directory / "log.csv").read_text().splitlines()) == 3
            assert (trial.directory / "output.log").read_text().count(f"said on {host}") == 2
        _assert_equal(results, manyfit.fit(kit.mlp, kit.X, kit.Y, pool=local, **call))

    def test_a_trial_takes_its_files_to_another_host(self, pool, local):
        meet, first = _on_both_hosts(), manyfit.fit(kit.mlp, kit.X, kit.Y, folds=2, pool=local)

        def build(start):
            (model := meet(0.0)).set_weights(start.load_model().get_weights())
            return model

        second = manyfit.fit(build, kit.X, kit.Y, params=manyfit.grid(start=first), pool=pool)
        assert _hosts_of(second) == {"node1", "node2"}
        for trial, start in zip(second, first, strict=True):
            kit.assert_same_weights(trial.load_model(), start.load_model())
        afar_too, here = (first.predict_out_of_fold(kit.X, pool=each) for each in (pool, local))
        np.testing.assert_allclose(afar_too, here, rtol=1e-5)

    def test_asha_stops_trials_and_changes_none(self, pool, local):
        rates = [0.05, 0.04, *(1e-5 * n for n in range(1, 5))]
        call = {"params": manyfit.grid(lr=rates), "epochs": 4, "validation_data": (kit.X, kit.Y)}
        results = manyfit.fit(_on_both_hosts(), kit.X, kit.Y, pruner="asha", pool=pool, **call)
        assert _hosts_of(results) == {"node1", "node2"}
        assert {trial.stop_reason for trial in results} == {None, "pruned"}
        wanted = manyfit.fit(kit.mlp, kit.X, kit.Y, pool=local, **call)
        for trial, whole in zip(results, wanted, strict=True):
            epochs = len(trial.history["loss"])
            assert (epochs < 4) == (trial.stop_reason == "pruned")
            kit.assert_same_history(
                trial.history, {name: values[:epochs] for name, values in whole.history.items()}
            )

    @pytest.mark.parametrize("method", ["pbt", "esgd"])
    def test_a_population_evolves_as_on_one_host(self, pool, local, method):
        call = {"params": manyfit.grid(lr=[1e-4, 1e-3, 0.01, 0.05]), "generations": 2}
        call |= {"method": method, "validation_data": kit.VALIDATION}
        results = manyfit.evolve(_on_both_hosts(), kit.X, kit.Y, pool=pool, **call)
        assert _hosts_of(results) == {"node1", "node2"}
        _assert_equal(results, manyfit.evolve(kit.mlp, kit.X, kit.Y, pool=local, **call))

    def test_a_generator_in_the_caller_feeds_both_hosts(self, pool, local):
        def run(build, pool):
            batches = ((kit.X[n : n + 10], kit.Y[n : n + 10]) for n in range(0, 60, 10))
            call = {"params": manyfit.grid(lr=[0.01, 0.02]), "epochs": 2, "steps_per_epoch": 3}
            return manyfit.fit(build, batches, pool=pool, **call)

        results = run(_on_both_hosts(), pool)
        assert _hosts_of(results) == {"node1", "node2"}
        _assert_equal(results, run(kit.mlp, local))

    def test_the_data_crosses_once_for_all_trials(self, pool):
        x, y = np.tile(kit.X, (20_000, 1)), np.tile(kit.Y, 20_000)
        before = testbed.bytes_sent_to("node2")
        points = manyfit.grid(lr=[0.01, 0.02, 0.03, 0.04])
        results = manyfit.fit(_on_both_hosts(), x, y, params=points, steps_per_epoch=2, pool=pool)
        assert _hosts_of(results) == {"node1", "node2"}
        assert 1 <= (testbed.bytes_sent_to("node2") - before) / (x.nbytes + y.nbytes) < 1.1


def _waiting_for_node3():
    """Stall node3's trial in its fourth epoch, and the others until that host is dead."""
    import keras

    def wait(epoch, logs):
        host = socket.gethostname()
        if epoch == (3 if host == "node3" else 0):
            (Path.home() / host).touch()
            while not (Path.home() / "killed").exists():
                time.sleep(0.05)

    saving = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    return [_callbacks()[0], saving, keras.callbacks.LambdaCallback(on_epoch_begin=wait)]


@only_on_ray
def test_a_host_joins_and_is_killed_and_the_results_are_those_of_a_local_run(local, tmp_path):
    def come_and_go():
        try:
            eventually((Path.home() / "node2").exists, 120)
            with testbed.Host(3) as host:
                host.join_ray()
                eventually((Path.home() / "node3").exists, 120)
                eventually(lambda: list(tmp_path.rglob("hosts.txt")))
        finally:
            (Path.home() / "killed").touch()

    call = {"params": manyfit.grid(lr=[0.01, 0.02, 0.03]), "epochs": 5, "verbose": 0}
    (thread := threading.Thread(target=come_and_go)).start()
    with pytest.warns(RuntimeWarning, match="Host node3 is gone"):
        results = manyfit.fit(
            kit.mlp,
            kit.X,
            kit.Y,
            callbacks=_waiting_for_node3(),
            cluster="ray",
            directory=tmp_path / "a",
            **call,
        )
    thread.join()
    moved = results[2].directory
    epochs, hosts = zip(
        *map(str.split, (moved / "hosts.txt").read_text().splitlines()), strict=True
    )
    assert epochs == tuple("01234")
    assert hosts[0] == "node3" != hosts[-1]
    assert sorted(file.name[0] for file in moved.glob("?.weights.h5")) == list("12345")
    wanted = manyfit.fit(kit.mlp, kit.X, kit.Y, pool=local, directory=tmp_path / "b", **call)
    _assert_equal(results, wanted)
