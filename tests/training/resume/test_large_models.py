"""Models and checkpoints that are too large to hold in memory on their way to the caller."""

import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import keras
import pytest
from cluster_kit import Pipes

import kit
import manyfit
from kit import X, Y
from manyfit.runs import spool
from manyfit.training.spec import pieces

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals, and /proc")


def large(width=1024):
    """With Adam's slots it has 12 MB, which are two pieces."""
    return kit.classifier(keras.layers.Dense(width), keras.layers.Dense(width))


class DyingWhileSending(keras.callbacks.Callback):
    """Kills its worker once, between two pieces of what it sends after the second epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        with open("epochs", "a") as epochs:
            print(epoch, file=epochs)
        if epoch == 1 and Path("life").exists():
            Path("life").unlink()
            stock, sent = pieces._Piece.__init__, []

            def __init__(piece, *fields):
                if sent:
                    os.kill(os.getpid(), signal.SIGKILL)
                sent.append(stock(piece, *fields))

            pieces._Piece.__init__ = __init__


def files_in(folder):
    return {path.name for path in Path(folder).rglob("*") if path.parent.parent.name == "trials"}


@pytest.mark.old_stack
def test_a_model_of_several_pieces_arrives_whole_and_is_trained_further(fit):
    options = {"shuffle": False, "directory": "run"}
    fit(large, X[:32], Y[:32], **options)
    (trial,) = fit(large, X[:32], Y[:32], epochs=2, **options)
    assert trial.model_path.stat().st_size > spool.PIECE_BYTES
    kit.assert_matches(trial, kit.stock(trial, large, X[:32], Y[:32], epochs=2))
    assert not spool._on_disk


@pytest.mark.soak
def test_a_worker_that_dies_half_way_through_a_model_costs_one_epoch_and_leaves_nothing():
    Path("life").touch()
    options = {"epochs": 2, "shuffle": False, "processes": 1, "verbose": 0, "directory": "run"}
    (trial,) = manyfit.fit(large, X, Y, callbacks=[DyingWhileSending()], **options)
    is_exact = keras.__version__ >= "3"  # Else a short trial starts over.
    assert "".join(Path("epochs").read_text().split()) == ("011" if is_exact else "0101")
    kit.assert_matches(trial, kit.stock(trial, large, epochs=2))
    assert files_in("run") <= {"trial.json", trial.model_path.name, "checkpoint.zip", "output.log"}
    assert not spool._on_disk


@pytest.mark.soak
def test_the_caller_holds_only_a_few_pieces_and_a_later_call_goes_on():
    options = {"shuffle": False, "processes": 1, "verbose": 0, "directory": "run"}
    tracemalloc.start()
    (first,) = manyfit.fit(large, X, Y, params=[{"width": 3500}], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < first.model_path.stat().st_size / 2
    (trial,) = manyfit.fit(large, X, Y, params=[{"width": 3500}], epochs=2, **options)
    kit.assert_matches(trial, kit.stock(trial, lambda: large(3500), epochs=2))
    assert not spool._on_disk


@pytest.mark.soak
def test_a_large_model_is_trained_in_place():
    model = large()
    (trial,) = manyfit.fit(model, X, Y, processes=1, verbose=0, directory="run")
    kit.assert_same_weights(model, trial.load_model())
    assert int(model.optimizer.iterations.numpy()) == 3
    assert not spool._on_disk


@pytest.mark.soak
def test_the_benchmark_runs_as_a_toy():
    command = [sys.executable, "-m", "benchmarks.large_model", "--toy", "--backends", kit.backend()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "x  [target" in done.stdout


@pytest.mark.soak
def test_a_large_model_comes_from_another_host_and_goes_there_again(monkeypatch):
    monkeypatch.setattr("manyfit.pool.interface.connect", Pipes(with_own=False).connect)
    with manyfit.Pool(cluster="ray") as pool:
        options = {"shuffle": False, "pool": pool, "verbose": 0, "directory": "run"}
        manyfit.fit(large, X, Y, **options)
        (trial,) = manyfit.fit(large, X, Y, epochs=2, **options)
    kit.assert_matches(trial, kit.stock(trial, large, epochs=2))
    assert not spool._on_disk
