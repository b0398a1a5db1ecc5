"""Runs that were saved in each version of the format.

`PYTHONPATH=tests python tests/training/resume/test_formats.py` saves those that this version lacks.
Run it with JAX, and in the environment of `nox -s old_stack`. Never replace an old one, nor change
the code that it was trained with: if it no longer resumes, neither do users' runs.
"""

import contextlib
import json
import math
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from packaging.version import Version

import kit
import manyfit
from manyfit.runs import journal, lineage, records
from manyfit.runs.directory import FORMAT

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:The run in .* goes on from what it holds, although .*version"
    ),
    pytest.mark.parametrize("version", range(1, FORMAT + 1)),
]

IS_KERAS_2 = Version(keras.__version__).major == 2
SAVED = Path(__file__).parents[1] / "formats"
X = (np.arange(48).reshape(16, 3) % 7 / 4).astype("float32")
Y = X[:, :1] - X[:, 2:]


def build(lr):
    """Nothing is drawn, since another version of a framework may draw other numbers."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.Adam(lr), "mse")
    return model


class Steps(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.count = 0

    def on_epoch_begin(self, epoch, logs=None):
        name = f"{manyfit.current().name}:{epoch}"
        if name == "lr=0.2:1" and Path("interrupt").exists():
            raise KeyboardInterrupt
        with open("epochs", "a") as epochs:
            print(name, file=epochs)

    def on_epoch_end(self, epoch, logs):
        self.count += 1
        logs["count"] = self.count


def eventful(lr, fate=None, **unused):
    if fate == "fails" and os.path.exists("interrupt"):
        raise KeyError("not yet")
    if fate == "skips":
        raise manyfit.SkipTrial("not needed")
    return build(lr)


class NoConfig(keras.layers.Layer):
    def call(self, inputs):
        return inputs

    def get_config(self):
        raise NotImplementedError


def without_config(lr, **unused):
    model = keras.Sequential([keras.Input((3,)), NoConfig(), build(lr)])
    model.compile(keras.optimizers.Adam(lr), "mse")
    return model


ODD = {"pair": (1, "1"), "table": {2: [None, math.inf]}, "mask": np.eye(2), "act": math.tanh}


def call(models, directory, way=manyfit.fit, **options):
    options |= {"callbacks": [Steps()], "shuffle": False, "verbose": 0}
    return way(models, X, Y, directory=directory, **options)


def plain(directory, epochs=2):
    return call(build, directory, params=manyfit.grid(lr=[0.1, 0.2]), epochs=epochs, processes=0)


def varied(directory, **workers):
    points = [{"lr": 0.1, **ODD}, {"lr": 1e-3}, {"lr": 1e30}]
    points += manyfit.grid(lr=[0.2], fate=["fails", "skips"])
    options = {"epochs": 3, "folds": 2, "pruner": "asha", "keep_best": 1, **workers}
    return call(eventful, directory, params=points, **options)


def weights_only(directory, epochs=2):
    points = [{"lr": 0.1, "embedding": np.arange(20_000, dtype="int32").reshape(-1, 4)}]
    return call(without_config, directory, params=points, epochs=epochs, processes=0)


def with_details(directory, epochs=2):
    """Its records have `details`, and the builder's source."""
    options = {"validation_split": 0.25, "validation_freq": 2, "initial_epoch": 1, "processes": 0}
    return call(without_config, directory, params={"lr": 0.1}, epochs=epochs + 2, **options)


def evolved(method, directory, generations=2):
    options = {"method": method, "generations": generations, "repeats": 2, "processes": 0}
    points = manyfit.sample(2, lr=manyfit.log_uniform(0.01, 0.1))
    return call(build, directory, manyfit.evolve, params=points, validation_split=0.25, **options)


def copy_of(version, name):
    if not IS_KERAS_2:
        kit.only_on("jax")
    shutil.copytree(SAVED / str(version) / name, "run")
    assert json.loads(Path("run/manyfit.json").read_text())["format"] == version
    return manyfit.open_run("run")


def assert_loads(trial):
    """Keras does not read the models of its later versions."""
    saved_by = records.read(trial.directory)[1]["origin"]["Keras's version"]
    if Version(keras.__version__) >= Version(saved_by):
        assert trial.load_model()(X).shape == Y.shape


def epochs_trained():
    return Path("epochs").read_text().splitlines()


def test_a_run_that_was_cut_opens_and_resumes(version):
    (finished,) = copy_of(version, "plain")
    assert (finished.name, finished.params, finished.status) == ("lr=0.1", {"lr": 0.1}, "completed")
    assert finished.score == finished.history["loss"][1]
    assert_loads(finished)

    resumed = plain("run", epochs=3)
    assert epochs_trained() == ["lr=0.1:2", "lr=0.2:1", "lr=0.2:2"]
    for got, wanted in zip(resumed, plain("straight", epochs=3), strict=True):
        kit.assert_same_history(got.history, wanted.history)
        kit.assert_same_weights(got.load_model(), wanted.load_model())


@pytest.mark.old_stack
def test_a_run_of_keras_2_opens_under_either_and_resumes_under_its_own(version):
    (finished,) = copy_of(version, "keras2")
    assert (finished.status, finished.model_path.name) == ("completed", "model.h5")
    if IS_KERAS_2:
        assert len(plain("run")) == 2
        assert epochs_trained() == ["lr=0.2:0", "lr=0.2:1"]
    kit.assert_same_weights(finished.load_model(compile=False), plain("anew")[0].load_model())


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_a_run_with_only_weights_and_a_large_parameter_opens_and_goes_on(version):
    (finished,) = copy_of(version, "weights")
    assert re.fullmatch(r"ndarray\[5000x4\]~\w{8}", finished.params["embedding"])
    with pytest.raises(RuntimeError, match="only the weights"):
        finished.load_model()
    model = without_config(0.1)
    model.load_weights(finished.model_path)

    (resumed,) = weights_only("run", epochs=3)
    assert epochs_trained() == [f"{finished.name}:2"]
    assert resumed.history["loss"][:2] == finished.history["loss"]
    kit.assert_same_weights(model, weights_only("anew")[0].load_model())


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_a_run_with_details_keeps_them(version):
    (finished,) = results = copy_of(version, "detailed")
    (anew,) = with_details("anew")
    assert finished.best_epoch == anew.best_epoch == 4
    assert finished.validation_rows.tolist() == [12, 13, 14, 15]
    with pytest.raises(RuntimeError, match=r"without_config\(lr=0.1\)"):
        finished.load_model()
    (source,) = results.directory.glob("manyfit-shared/*.txt")
    assert source.read_text().startswith("def without_config")

    (resumed,) = with_details("run", epochs=4)
    assert epochs_trained()[3:] == ["lr=0.1:4", "lr=0.1:5"]
    kit.assert_same_history(resumed.history, with_details("straight", epochs=4)[0].history)


def test_the_same_call_has_the_same_origin(version):
    """After an upgrade of Keras another digest is only a warning, so resuming would hide it."""
    (finished,) = copy_of(version, "plain")
    then, now = (records.read(t.directory)[1]["origin"] for t in (finished, plain("anew")[0]))
    has_same_bytecode = then["Python's version"] == now["Python's version"]
    for label, fact in then.items():
        is_free = label.endswith("version") or (fact.startswith("code") and not has_same_bytecode)
        assert label in now
        assert is_free or now[label] == fact, label


def test_trials_of_every_outcome_open_and_only_the_failed_are_trained(version, pool):
    results = copy_of(version, "varied")
    assert [trial.fold for trial in results] == [0, 1] * 5
    odd, slow, diverged, failed, skipped = results[::2]
    np.testing.assert_equal(odd.params, {"lr": 0.1, **ODD, "act": "tanh"})
    assert (odd.status, len(odd.history["val_loss"])) == ("completed", 3)
    assert results.best.point == odd.point
    assert_loads(results.best)
    assert (slow.status, slow.stop_reason[:6], slow.model_path) == ("stopped", "pruned", None)
    assert not math.isfinite(diverged.score)
    assert (failed.status, failed.error.splitlines()[-1]) == ("failed", "KeyError: 'not yet'")
    assert (skipped.status, skipped.stop_reason) == ("stopped", "skipped: not needed")

    resumed = varied("run", pool=pool)
    assert {line.partition(",fold")[0] for line in epochs_trained()} == {"lr=0.2,fate=fails"}
    assert [trial.directory for trial in resumed] == [trial.directory for trial in results]
    assert "failed" not in [trial.status for trial in resumed]


def test_the_journal_tells_what_happened(version):
    results = copy_of(version, "varied")
    (only,) = journal.read(results.directory).calls
    assert (only.state, only.trials, only.ended) == ("ended", 10, 10)
    outcomes = {span.trial: span.outcome for span in only.spans}
    assert all(outcomes[trial.name] == trial.status for trial in results if trial.history)
    assert outcomes[None] == "ready"


@pytest.mark.parametrize("method", ["pbt", "esgd"])
def test_a_population_opens_and_goes_on(version, method):
    results = copy_of(version, method)
    before = lineage.read(results.directory)
    assert [generation.epoch for generation in before] == [1, 2]
    assert all(member.parents for member in before[1].members)
    assert [member.fitness for member in before[1].members] == [trial.score for trial in results]
    assert all(trial.schedule[0][0] == 0 and "lr" in trial.schedule[0][1] for trial in results)

    resumed = evolved(method, "run", generations=3)
    assert [line.rpartition(":")[2] for line in epochs_trained()] == ["2"] * 4
    assert lineage.read(results.directory)[:2] == before
    histories = [trial.history["loss"] for trial in results]
    assert all(trial.history["loss"][:2] in histories for trial in resumed)


def save(name, run):
    """Without the host's name and the paths of this machine."""
    target = SAVED.absolute() / str(FORMAT) / name
    if target.exists():
        return
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        Path("interrupt").touch()
        with contextlib.suppress(KeyboardInterrupt):
            run("run")
        for record in Path("run").rglob(records.RECORD):
            record.write_text(re.sub(r'(?<=File \\")[^"]*/', "", record.read_text()))
        for shared in Path("run").glob("manyfit-shared/*.json"):
            shared.write_text(shared.read_text().replace(scratch, "/project"))
        shutil.copytree("run", target, ignore=shutil.ignore_patterns(".*", "*.log"))


if __name__ == "__main__":
    platform.node = lambda: "host"
    if IS_KERAS_2:
        save("keras2", plain)
    else:
        save("plain", plain)
        save("weights", weights_only)
        save("detailed", with_details)
        save("varied", lambda directory: varied(directory, processes=1))
        save("pbt", lambda directory: evolved("pbt", directory))
        save("esgd", lambda directory: evolved("esgd", directory))
