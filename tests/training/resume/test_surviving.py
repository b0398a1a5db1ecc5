"""A run is killed or told to end, its worker dies, or its disk is full or read-only."""

import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, mlp
from leaks import eventually
from manyfit.runs import checkpoint
from manyfit.training.trainer import checkpoints

TESTS = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, signals and mounts")


def kill_again_and_again(kills, backend, **options):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    cache = {
        "JAX_COMPILATION_CACHE_DIR": os.path.abspath("cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    done = subprocess.run(
        [sys.executable, TESTS / "killed_runs.py", str(kills), json.dumps(options)],
        env={**os.environ, **cache, "KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.soak)])
def test_no_finished_trial_is_lost_or_repeated_whenever_the_run_is_killed(kills):
    # PyTorch compiles nothing, so a call takes a fraction of a second.
    options = {"folds": 2, "pruner": "asha", "restore_best_weights": True, "keep_best": 2}
    seen = kill_again_and_again(kills, "torch", processes=0, **options)
    assert seen["went on"] >= kills // 10
    assert set(seen["ends"]) == {"completed", "stopped"}


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_nor_when_fused_groups_train_in_workers():
    kill_again_and_again(5, "jax", processes=2, engine="fused", repeats=2, validation_split=0.3)


class Dying(keras.callbacks.Callback):
    """Kills its worker in the second epoch, for as long as there are lives to take."""

    def on_epoch_begin(self, epoch, logs=None):
        with open("epochs", "a") as epochs:
            print(epoch, file=epochs)
        if epoch == 1 and (life := next(Path().glob("life-*"), None)):
            life.unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_trial_whose_worker_dies_goes_on_from_its_checkpoint(fit):
    Path("life-1").touch()
    (trial,) = fit(mlp, X, Y, epochs=3, callbacks=[Dying()], shuffle=False)
    assert Path("epochs").read_text().split() == ["0", "1", "1", "2"]
    kit.assert_same_history(trial.history, fit(mlp, X, Y, epochs=3, shuffle=False)[0].history)


@pytest.mark.soak
def test_it_goes_on_twice_and_then_once_more_in_a_later_call(fit):
    for number in range(3):
        Path(f"life-{number}").touch()
    with pytest.raises(manyfit.WorkerDied, match="SIGKILL"):
        fit(mlp, X, Y, epochs=3, callbacks=[Dying()], directory="run")
    (trial,) = fit(mlp, X, Y, epochs=3, callbacks=[Dying()], directory="run")
    assert Path("epochs").read_text().split() == ["0", "1", "1", "1", "1", "2"]
    assert trial.status == "completed"


MODEL = """
import os, time

def build(lr):
    import keras

    layers = [keras.Input((6,)), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(lr), "sparse_categorical_crossentropy")
    return model

def callbacks(lr):
    import keras

    def begin(epoch, logs):
        with open("epochs", "a") as epochs:
            print(f"{lr}:{epoch}", file=epochs)
        while (lr, epoch) == (0.2, 1) and os.path.exists("hold"):
            time.sleep(0.02)

    return [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
"""


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.soak)]
)
def test_the_command_keeps_others_out_and_on_a_signal_says_how_to_resume(fit, number):
    Path("model.py").write_text(MODEL)
    np.savez("data.npz", x=X, y=Y)
    Path("hold").touch()
    model = runpy.run_path("model.py", run_name="__main__")
    options = {"params": manyfit.grid(lr=[0.1, 0.2]), "epochs": 2, "callbacks": model["callbacks"]}
    line = "run model.py:build --data data.npz:x,y -p lr=0.1,0.2 --epochs 2 --callbacks model.py"
    command = [sys.executable, "-m", "manyfit", *line.split(), "--processes", "1", "-d", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert eventually(Path("run/trials/lr=0.2/checkpoint.zip").exists, within=120)
            with pytest.raises(RuntimeError, match="Another run is writing to"):
                manyfit.fit(model["build"], X, Y, directory="run", processes=0, **options)
            process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert f"To resume, run it again with `directory` set to {Path('run').absolute()}" in errors
    assert "Traceback" not in errors

    for name in "hold", "epochs":
        Path(name).unlink()
    resumed = fit(model["build"], X, Y, directory="run", **options)
    assert Path("epochs").read_text().split() == ["0.2:1"]
    assert [t.history for t in resumed] == [t.history for t in fit(model["build"], X, Y, **options)]


@pytest.mark.parametrize("name", ["model.keras", "trial.json"])
def test_a_disk_that_is_full_for_one_file_costs_neither_the_old_result_nor_an_epoch(name, fit):
    (first,) = fit(mlp, X, Y, directory="run")
    (first.directory / f".{name}.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=rf"Cannot write .*{name}, since the disk is full"):
        manyfit.fit(mlp, X, Y, epochs=2, directory="run", processes=0)
    assert manyfit.open_run("run")[0].history == first.history
    assert checkpoint.read_about(first.directory / "checkpoint.zip")["epoch"] == 2
    assert len(fit(mlp, X, Y, epochs=2, directory="run")[0].history["loss"]) == 2


DISK = """
import os, subprocess, warnings
import manyfit, pytest
from kit import X, Y, mlp

def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", "disk"], check=True)

def build(lr):
    with open("built", "a") as built:
        print(manyfit.current().name, file=built)
    return mlp(lr)

def call(directory="disk/run"):
    points = manyfit.grid(lr=[0.1, 0.2, 0.3])
    options = {"epochs": 2, "directory": directory, "processes": 1}
    return {t.name: t.history for t in manyfit.fit(build, X, Y, params=points, **options)}

mount("size=96k")
with pytest.raises(OSError, match=r"Cannot write .*disk/run.* since the disk is full"):
    call()
saved = {trial.name: trial.history for trial in manyfit.open_run("disk/run")}
assert 0 < len(saved) < 3, saved

mount("remount,ro")
with pytest.raises(OSError, match=r"Cannot write .*disk/run.* since the folder is read-only"):
    call()
manyfit.open_run("disk/run")[0].load_model()

mount("remount,rw,size=8m")
os.remove("built")
with warnings.catch_warnings():
    warnings.simplefilter("error", RuntimeWarning)
    resumed = call()
assert set(open("built").read().split()) == resumed.keys() - saved.keys()
assert resumed == call("straight")
"""


@pytest.mark.soak
def test_a_full_or_read_only_disk_is_named_and_costs_no_finished_trial():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    Path("disk").mkdir()
    source = f"import sys; sys.path.insert(0, {str(TESTS)!r})\n{DISK}"
    command = ["unshare", "-rm", sys.executable, "-c", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("cost", "every"), [(0.001, 1), (0.025, 2), (0.09, 2), (0.22, 5)])
def test_checkpoints_of_one_second_epochs_are_as_frequent_as_is_cheap(cost, every):
    now, taken = [0.0], []
    schedule = checkpoints.CheckpointSchedule(0.02, clock=lambda: now[0])
    for epoch in range(10):
        now[0] = float(epoch)
        if schedule.is_due:
            with schedule.taking():
                now[0] += cost
            taken.append(epoch)
    assert taken == list(range(0, 10, every))
