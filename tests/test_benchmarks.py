"""A toy run of each benchmark, so that none rots. None of this checks a time."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import MODULES
from benchmarks.stock import Trained, seconds_left
from benchmarks.ways import PEERS

ROOT = Path(__file__).parent.parent
#: The arguments of a toy run, and what only its last lines print.
TOYS = {
    "runs": ("--runs 1 --trials 20 --toy", "Opening 20 trials"),
    "asha": ("--seeds 1 --points 3 --rows 160 --epochs 3 --accuracy 1", "tuned optuna"),
    "evolution": ("--seeds 1 --members 4 --generations 2 --rows 160", "The methods"),
    "clusters": ("--tiny", "simulated workers"),
    "memory": ("--toy", "torch"),
    "large_model": ("--toy", "torch"),
    "long_stream": ("--toy", "torch"),
    "hdf5": ("--gb 0.05 --workers 2 --peer-workers 2 --runs 1 --backends jax", "ray"),
    "images": ("--images 40 --epochs 1 --runs 1 --backends jax", "tuned joblib"),
    "pool": ("--runs 1", "100 tasks"),
    "packing": ("--sweeps small --gpus 1", "small"),
    "ensembles": ("--data iris --points 2 --epochs 1", "The ensemble wins on"),
    "tuners": ("--toy --trials 2 --backends jax", "tuned parallel"),
    "sweeps": ("--toy --backends jax", "Geometric mean of 16"),
}
toy = [pytest.mark.benchmark, pytest.mark.timeout(900)]


def output_of(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def test_every_benchmark_has_a_toy_run():
    assert {*TOYS, "gpu_sweep"} == {*MODULES}  # That one's is among the tests of GPUs.


@pytest.mark.parametrize("module", [pytest.param(name, marks=toy) for name in TOYS])
def test_a_toy_run_comes_to_its_end(module):
    arguments, ending = TOYS[module]
    assert ending in output_of(module, *arguments.split())


@pytest.mark.parametrize("backend", [pytest.param(b, marks=toy) for b in ("tensorflow", "torch")])
def test_every_peer_runs_a_sweep(backend):
    options = ["--toy", "--workloads", "quick", "--backends", backend, "--peers", *PEERS]
    assert output_of("sweeps", *options).count("best accuracy") == 1 + len(PEERS)


@pytest.mark.benchmark
def test_the_search_for_a_peers_options_tries_four_lengths():
    assert output_of("tuning", "quick", "--toy").count("'auto'") == 4


def point(worker, began, ended, epochs=1.0, cut_off=0.0):
    return Trained(0.5, worker, began, ended, epochs, cut_off)


@pytest.mark.parametrize(
    ("trained", "points", "left"),
    [
        pytest.param([point(1, 0, 5), point(2, 0, 9)], 2, 0, id="nothing was cut"),
        pytest.param(
            [point(1, 0, 5), point(1, 5, 8), point(2, 0, 6)], 7, 5, id="the later one sets the pace"
        ),
        pytest.param(
            [point(1, 0, 9, 10, 6), point(2, 0, 9, 10, 6)], 4, 16, id="only epochs were timed"
        ),
    ],
)
def test_the_rest_of_a_peers_time_is_reckoned(trained, points, left):
    assert seconds_left(trained, points) == left
