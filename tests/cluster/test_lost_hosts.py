"""Training that loses hosts, with a pipe for its transport."""

import os
import sys
import threading
import time

import pytest
from cluster_kit import Pipes

import kit
import manyfit
from leaks import eventually
from manyfit.pool import HostLost, interface
from manyfit.training.trainer.file_sync import TrialFiles
from manyfit.workers.port import Port

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="passes a socket to its agents"),
    pytest.mark.filterwarnings("ignore:(?s).*Host far1 is gone"),
]


@pytest.fixture
def pipes(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed agent cannot remove its scratch folder.
    monkeypatch.chdir(tmp_path)

    def use(**options):
        cluster = Pipes(with_own=False, **options)
        monkeypatch.setattr(interface, "connect", cluster.connect)
        return cluster

    return use


def test_a_run_that_loses_its_last_host_ends_with_that(pipes):
    cluster = pipes()
    with manyfit.Pool(cluster="pipes", initializer=time.sleep, initargs=(600,)) as pool:
        (timer := threading.Timer(0.5, cluster.agents[0].kill)).start()
        for _ in "during", "after":
            with pytest.raises(HostLost):
                manyfit.fit(kit.mlp, kit.X, kit.Y, repeats=2, pool=pool, verbose=0)
    timer.join()


@pytest.mark.cluster
def test_files_that_arrive_without_their_checkpoint_are_dropped(pipes, tmp_path):
    import keras

    def die_after_the_next_files():
        send = Port.send

        def fatally(port, message):
            send(port, message)
            if isinstance(message, TrialFiles):
                (tmp_path / "died").touch()
                os._exit(1)

        Port.send = fatally

    def note(epoch, logs):
        with open(manyfit.current().directory / "epochs", "a") as file:
            file.write(str(epoch))
        if epoch == 2 and not (tmp_path / "died").exists():
            die_after_the_next_files()

    pipes()
    call = {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=note)], "epochs": 3}
    with manyfit.Pool(cluster="pipes") as pool:
        (trial,) = manyfit.fit(kit.mlp, kit.X, kit.Y, pool=pool, verbose=0, **call)
    assert (tmp_path / "died").exists()
    assert (trial.directory / "epochs").read_text() == "012"


@pytest.mark.cluster
def test_a_population_that_loses_its_host_goes_on_unchanged_on_the_next(pipes):
    cluster = pipes(wait_for_host=60)

    def live(pool, between):
        call = {"params": manyfit.grid(lr=[0.01, 0.02]), "pool": pool, "verbose": 0}
        with manyfit.Population(kit.mlp, kit.X, kit.Y, **call) as population:
            population.train(1)
            between()
            population.train(2)
            return population.finish()

    def replace_the_host():
        pid = cluster.agents[0].pid
        os.kill(pid, 9)
        assert eventually(lambda: cluster.host_list.hosts["far1"].loss)
        cluster.add_host()

    with manyfit.Pool(cluster="pipes") as pool:
        disturbed, wanted = live(pool, replace_the_host), live(pool, lambda: None)
    for trial, other in zip(disturbed, wanted, strict=True):
        assert (trial.status, trial.device) == ("completed", "far2/cpu")
        kit.assert_same_history(trial.history, other.history)
        kit.assert_same_weights(trial.load_model(), other.load_model())
