"""`manyfit run`, `show` and `report`, as a user runs them."""

import contextlib
import csv
import importlib.metadata
import io
import json
import os
import re
import signal
import subprocess
import sys
import time

import h5py
import pytest

import manyfit
from kit import X, Y, fast_engine
from manyfit.cli import main
from manyfit.runs import RunDirectory

pytestmark = pytest.mark.old_stack

MODEL = """
import os, pathlib, time

def build(k1, shape=(1,), text="", lr=0.01):
    import keras

    if k1 < 0:
        raise ValueError("k1 is negative")
    assert isinstance(shape, tuple)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(k1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(lr), "mse")
    return model

def callbacks(k1):
    import keras

    def hold(epoch, logs):
        while k1 == 4 and epoch == 1 and os.path.exists("hold"):
            time.sleep(0.02)

    return [keras.callbacks.LambdaCallback(on_epoch_begin=hold)]
"""
#: The command, which must leave every framework to its workers.
PROGRAM = """
import sys
from manyfit.cli import main
try:
    main()
finally:
    assert not {"keras", "jax", "tensorflow", "torch"} & sys.modules.keys()
"""
CALL = ["run", "model.py:build", "--data", "data.h5:LOW,HIGH"]
RUN, INLINE = [*CALL, "--processes", "1"], [*CALL, "--processes", "0", "-d", "sweep"]


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs it in this process, and returns its exit code, output and errors."""
    (tmp_path / "model.py").write_text(MODEL)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["LOW"], file["HIGH"] = X, Y.astype("float32")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["manyfit", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capfd.readouterr()

    yield call
    sys.modules.pop("model", None)


@contextlib.contextmanager
def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_held(command, process):
    while process.poll() is None:
        code, output, _ = command("show", "manyfit-runs", "--json")
        unfinished = json.loads(output)["unfinished"] if code == 0 else []
        if any(t["name"].startswith("k1=4") and t["epoch"] == 1 for t in unfinished):
            return
        time.sleep(0.1)
    pytest.fail(process.stderr.read())


def test_a_grid_is_trained_watched_exported_and_reported(command, tmp_path):
    (tmp_path / "hold").touch()
    grid = ["-p", "k1=-1,2,4", "-p", "shape=(3,3)", "-p", "text==1+1\x1b[2J", "--epochs", "2"]
    options = ["--callbacks", "model.py", "--validation-split", "0.2", "-d", "manyfit-runs/a"]
    with start(*RUN, *grid, *options) as process:
        try:
            wait_until_held(command, process)
            _, live, _ = command("show", "manyfit-runs/a")
        finally:
            (tmp_path / "hold").unlink()
        output, errors = process.communicate()
    assert "Running for" in live
    assert live.splitlines()[-1].split()[1:4] == ["running", "cpu", "1/2"]
    assert process.returncode == 1
    assert "1 of 3 trials failed" in errors
    assert errors.strip().endswith("ValueError: k1 is negative")
    results = manyfit.open_run("manyfit-runs/a")
    assert str(results) in output
    assert "\x1b" not in output + errors + live

    code, output, _ = command("show", "manyfit-runs/a", "--json")
    shown = json.loads(output, parse_constant=pytest.fail)
    assert (code, shown["state"], shown["best"]) == (0, "ended", results.best.name)
    assert shown["trials"][1]["params"] == {"k1": 2, "shape": [3, 3], "text": "=1+1\x1b[2J"}
    assert shown["trials"][1]["history"] == results[1].history

    best, _, failed = csv.DictReader(io.StringIO(command("show", "manyfit-runs/a", "--csv")[1]))
    assert (best["rank"], float(best["val_loss"])) == ("1", results.best.score)
    assert (best["text"], best["shape"], failed["k1"]) == ("'=1+1\\x1b[2J", "(3,3)", "-1")
    assert failed["error"] == "ValueError: k1 is negative"

    with manyfit.Pool(1, devices="cpu") as pool:
        scores = results.evaluate(X[56:], Y[56:].astype("float32"), pool=pool)
        predictions = results.predict(X[56:], pool=pool)
        has_tensorflow = pool.apply(lambda: "tensorflow" in sys.modules)
    assert has_tensorflow == (os.environ["KERAS_BACKEND"] == "tensorflow")
    assert (scores[0], predictions[0], predictions[1].shape) == (None, None, (14, 1))
    assert scores[1]["loss"] == pytest.approx(results[1].score, rel=1e-4)

    page = tmp_path / "manyfit-runs/a/report.html"
    assert [command("report", "manyfit-runs/a")[:2] for _ in range(2)] == [(0, f"{page}\n")] * 2
    assert "k1 is negative" in page.read_text(encoding="utf-8")
    page.write_text("The user's own")
    assert command("report", "manyfit-runs/a")[0] == 2
    assert page.read_text() == "The user's own"
    assert command("report", "manyfit-runs/a", "-o", "no/such/folder.html")[0] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.soak)],
)
def test_a_signal_has_its_code_and_show_says_how_far_the_run_came(command, tmp_path, number, code):
    (tmp_path / "hold").touch()
    options = ["-p", "k1=4", "--epochs", "1000000", "--callbacks", "model.py"]
    with start(*RUN, *options) as process:
        try:
            wait_until_held(command, process)
        finally:
            process.send_signal(number)
            (tmp_path / "hold").unlink()
        _, errors = process.communicate()
    assert process.returncode == code
    assert "Traceback" not in errors
    (directory,) = (tmp_path / "manyfit-runs").iterdir()
    assert re.search(f"To resume.*directory.*{re.escape(str(directory))}", errors)
    _, output, _ = command("show", str(directory))
    assert "when 0 of 1 trials had ended" in output
    assert output.splitlines()[-1].split()[:2] == ["k1=4", "cut"]


def test_a_run_in_which_all_fail_is_no_bad_usage(command):
    code, output, errors = command(*RUN, "--param", "k1=-1")
    assert code == 1
    assert "failed: ValueError: k1 is negative" in output
    assert 'model.py", line 8, in build' in errors


def test_repeating_the_command_resumes_and_a_change_is_bad_usage(command):
    options = ["--folds", "2", "--keep-best", "1", "--epochs", "2", "-p", "k1=2"]
    assert command(*INLINE, *options, "-p", "lr=1e-6")[0] == 0
    code, output, _ = command(*INLINE, *options, "-p", "lr=1e-6,0.1")
    assert code == 0
    assert "Kept from an earlier call: 2 trials" in output
    assert set(re.findall(r"(lr=[^,]+).*: epoch", output)) == {"lr=0.1"}
    results = manyfit.open_run("sweep")
    assert [trial.fold for trial in results] == [0, 1, 0, 1]
    assert [trial for trial in results if trial.model_path] == [results.best]
    assert re.search(r"^1 +k1=2,lr=0.1 .* 2 completed$", output, re.M)

    code, _, errors = command(*INLINE, *options, "-p", "lr=0.1", "--batch-size", "8")
    assert code == 2
    assert "--batch-size" in errors


def test_trials_that_are_pruned_in_a_fused_group_are_no_failure(command):
    grid = ["-p", "k1=2", "-p", "lr=0.1,1e-5,1e-6", "--validation-split", "0.2", "--epochs", "9"]
    assert command(*INLINE, *grid, "--pruner", "asha", "--engine", "fused")[0] == 0
    results = manyfit.open_run("sweep")
    assert [trial.stop_reason for trial in results][::2] == [None, "pruned"]
    assert results[0].engine == ("fused" if fast_engine() == "compiled" else "keras")


def test_a_run_is_started_afresh_and_shown_by_another_metric(command):
    assert command(*INLINE, "-p", "k1=3", "--batch-size", "8")[0] == 0
    assert command(*INLINE, "-p", "k1=2", "-p", "lr=0.1,1e-6", "--overwrite")[0] == 0
    worst = max(results := manyfit.open_run("sweep"), key=lambda trial: trial.score)
    shown = json.loads(command("show", "sweep", "--json", "--monitor", "loss", "--mode", "max")[1])
    assert (len(results), shown["best"]) == (2, worst.name)
    code, _, errors = command("show", "sweep", "--monitor", "luck")
    assert code == 2
    assert "--monitor is 'luck'" in errors


@pytest.mark.parametrize(("limit", "code"), [("time_budget", 0), ("timeout", 1)])
def test_the_budget_ends_a_run_well_and_a_timeout_does_not(command, limit, code):
    option = "--" + limit.replace("_", "-")
    assert command(*INLINE, "-p", "k1=2", "--epochs", "1000000", option, "0.3")[0] == code
    assert manyfit.open_run("sweep")[0].stop_reason == limit


def test_without_workers_the_first_error_ends_the_command(command):
    code, _, errors = command(*INLINE, "-p", "k1=-1,2")
    assert code == 1
    assert errors.strip().endswith("ValueError: k1 is negative")
    assert not manyfit.open_run("sweep")


def test_a_directory_in_use_exits_with_3(command):
    with RunDirectory.claim("sweep", "loss"):
        code, _, errors = command(*INLINE, "-p", "k1=2")
    assert code == 3
    assert "another --directory" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run model.py", "Pass --data"),
        ("run model.py --data data.h5 --epochs ten", "valid int"),
        ("run model.py --data data.h5 --batch-size 0", "--batch-size must be"),
        ("run nope.py --data data.h5", "no Python file or module nope.py"),
        ("run model.py:biuld --data data.h5", "model.py:build"),
        ("run broken.py --data data.h5", 'broken.py", line 1, in <module>'),
        ("run model.py --data nope.h5:LOW", "no file nope.h5"),
        ("run model.py --data data.h5", "as in FILE:HIGH,LOW"),
        ("run model.py --data data.h5:low,HIGH", "Did you mean 'LOW'"),
        ("run model.py --data data.h5:LOW,HIGH --processes 1", "as in --param k1=A,B"),
        ("show .", "no run directory"),
        ("show . --json --csv", "not both"),
        ("report nope", "no run directory"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_remedy(command, tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("import no_such_package")
    code, _, errors = command(*arguments.split())
    assert code == 2
    assert message in errors
    assert "importlib" not in errors
    assert not (tmp_path / "manyfit-runs").exists()


def test_a_framework_that_the_model_imports_starts_in_silence(command, tmp_path):
    said = (
        "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n"
        "I0000 00:00:1798278464.780142    4942 port.cc:153] oneDNN custom operations are on.\n"
        "my own words\n"
        "2023-04-01 12:00:00.123456: I tensorflow/core/platform/cpu_feature_guard.cc:182] This\n"
        "E0000 00:00:1798278464.780142    4942 cuda_platform.cc:51] failed call to cuInit\n"
    )
    (tmp_path / "model.py").write_text(f"import os\nos.write(2, {said.encode()!r})\n1 / 0")
    code, _, errors = command(*RUN)
    own, trouble, *rest = errors.splitlines()
    assert (code, own, trouble) == (2, "my own words", said.splitlines()[-1])
    assert "model.py could not be run" in rest[0]


def test_it_tells_its_version(command):
    code, output, _ = command("--version")
    assert (code, output) == (0, f"manyfit {importlib.metadata.version('manyfit')}\n")
