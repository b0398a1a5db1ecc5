"""What follows a sweep: training the winner again, fine-tuning, starting afresh, handing over."""

import gc
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import manyfit
from kit import LOSS, X, Y, assert_matches, classifier, here, mlp, stock
from manyfit.runs.carrying import Carried
from manyfit.runs.source import call_of, source_of

PASSWORD = "a global that must stay here"


def scripted(scores):
    import keras

    def on_epoch_end(epoch, logs):
        if epoch in scores:
            logs["mine"] = scores[epoch]

    return keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)


def fine_tune(start, lr=0.01):
    import keras

    model = start.load_model(compile=False)
    model.compile(keras.optimizers.SGD(lr), LOSS)
    return model


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def test_the_best_epoch_counts_as_epochs_does_though_some_lack_the_metric():
    scores = {3: 1.0, 5: 7.0, 6: float("nan"), 7: 7.0}
    options = {"initial_epoch": 2, "epochs": 8, "callbacks": [scripted(scores)], "mode": "max"}
    results = here(mlp, X, Y, monitor="mine", validation_split=0.2, validation_freq=4, **options)
    opened = manyfit.open_run(results.directory)
    assert results[0].best_epoch == opened[0].best_epoch == 6
    (row,) = opened.to_dataframe().to_dict("records")
    assert (row["epochs_run"], row["best_epoch"]) == (6, 6)
    assert manyfit.open_run(results.directory, "val_loss", "max")[0].best_epoch in (4, 8)
    assert manyfit.open_run(results.directory, "loss")[0].best_epoch == 8


def test_a_trials_params_are_one_point_even_where_they_are_lists():
    def build(widths):
        import keras

        return classifier(*map(keras.layers.Dense, widths))

    first = here(build, X, Y, params=[{"widths": [4, 2]}], epochs=2)
    best = manyfit.open_run(first.directory).best
    (again,) = here(build, X, Y, params=best.params, epochs=best.best_epoch)
    assert (again.params, again.history) == ({"widths": [4, 2]}, best.history)
    assert len(here(mlp, X, Y, params={"lr": 0.1, "dropout": 0.0})) == 1


def test_a_trial_as_a_parameter_has_its_name_and_is_known_by_its_weights(fit):
    def second(start):
        points = manyfit.grid(start=start, lr=[0.1])
        return fit(fine_tune, X, Y, params=points, shuffle=False, directory="second")

    def first(**options):
        return fit(mlp, X, Y, params={"lr": 0.03}, directory="first", overwrite=True, **options)

    heads = first()
    (tuned,) = results = second(heads.top(1))
    assert tuned.name == "start=lr=0.03,lr=0.1"
    assert list(results.to_dataframe()["start"]) == ["lr=0.03"]
    assert manyfit.open_run("second")[0].params["start"] == "lr=0.03"
    assert_matches(tuned, stock(tuned, lambda: fine_tune(heads.best, 0.1)))

    written = tuned.model_path.stat().st_mtime_ns
    first()  # The same weights, saved anew and then moved.
    os.rename("first", "moved")
    assert second(manyfit.open_run("moved"))[0].model_path.stat().st_mtime_ns == written
    with pytest.warns(RuntimeWarning, match="holds another trial named"):
        assert second(first(epochs=2))[0].history != tuned.history


def test_a_carried_trial_needs_no_directory_and_leaves_no_file():
    (trial,) = here(mlp, X, Y, validation_split=0.2, directory="run")
    weights, sent = trial.load_model().get_weights(), pickle.dumps(Carried(trial))
    os.rename("run", "out of reach")
    arrived = pickle.loads(sent)
    np.testing.assert_array_equal(arrived.load_model().get_weights()[0], weights[0])
    assert list(arrived.validation_rows) == list(range(56, 70))
    path = arrived.model_path
    del arrived
    gc.collect()
    assert not path.parents[2].exists()


def test_overwrite_removes_the_files_of_manyfit_and_no_others():
    import keras

    backup = [keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False)]
    old = here(
        mlp, X, Y, params=manyfit.grid(lr=[0.1, 0.2]), folds=2, callbacks=backup, directory="r"
    )
    mine = ["notes.txt", "manyfit-shared/mine.txt", "trials/lr=0.1,fold=0/plot.png"]
    mine += ["trials/my copy/trial.json"]
    for name in mine:
        Path("r", name).parent.mkdir(exist_ok=True)
        Path("r", name).write_text("mine")
    before = files_in("r")

    with pytest.raises(ValueError, match="must be a whole number"):
        here(mlp, X, Y, epochs=-1, directory="r", overwrite=True)
    with pytest.raises(ValueError, match="would remove the model of trial lr="):
        here(fine_tune, X, Y, params={"start": old.best}, directory="r", overwrite=True)
    assert files_in("r") == before

    here(classifier, X[:50], Y[:50], directory="r", overwrite=True)
    here(classifier, X[:50], Y[:50], directory="fresh")
    assert files_in("r") == sorted([*files_in("fresh"), *mine])
    assert [trial.name for trial in manyfit.open_run("r")] == ["classifier"]
    for use in (old.best.load_model, lambda: old.predict(X)):
        with pytest.raises(RuntimeError, match="a later call has overwritten"):
            use()


def test_the_builders_source_is_kept_without_what_stands_around_it(tmp_path):
    def build(lr):
        assert PASSWORD
        return mlp(lr)

    builders = {"a": build, "b": lambda lr: mlp(lr / 2), PASSWORD[:1] + "c": mlp}
    here(builders, X, Y, params={"lr": 0.1}, epochs=0, directory="run")
    texts = {path.read_text() for path in Path("run").rglob("*.txt")}
    assert "lambda lr: mlp(lr / 2)\n" in texts
    assert "def build(lr):\n    assert PASSWORD\n    return mlp(lr)\n" in texts
    assert not any(PASSWORD.encode() in Path("run", name).read_bytes() for name in files_in("run"))
    assert source_of(eval("lambda: 0")) is None
    assert call_of(build, {"lr": np.float64(0.5), "act": np.tanh}) == "build(lr=0.5, act=act)"


def test_a_builder_that_adapts_on_a_data_set_is_told_to_do_so_outside(fit):
    import keras
    import tensorflow as tf

    def build():
        (layer := keras.layers.Normalization()).adapt(rows)
        return classifier(layer)

    rows = tf.data.Dataset.from_tensors(X)
    with pytest.raises(TypeError, match=r"(?s)`rows`.*To `adapt` a layer.*outside the builder"):
        fit(build, X, Y)


def test_the_class_names_of_images_are_kept(tmp_path):
    import keras

    def build():
        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
        model.compile("sgd", LOSS)
        return model

    for name in ("cat", "dog"):
        Path("pets", name).mkdir(parents=True)
        pytest.importorskip("PIL.Image").new("RGB", (2, 2)).save(f"pets/{name}/0.png")
    (trial,) = here(build, manyfit.images("pets", size=2), directory="run")
    name = json.loads((trial.directory / "trial.json").read_text())["attached"]["classes"]
    assert json.loads(Path("run/manyfit-shared", name).read_text()) == {
        "class_names": ["cat", "dog"]
    }


@pytest.mark.every_backend_in_soak
@pytest.mark.parametrize("kind", ["layer", "lambda", "no config"])
def test_a_model_that_needs_its_code_shows_the_line_that_loads_it(kind):
    import keras

    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    class Net(keras.Model):
        def __init__(self, anything):
            super().__init__()
            self.head = keras.layers.Dense(3, "softmax")

        def call(self, x):
            return self.head(x)

    def make(kind):
        if kind == "no config":
            (model := Net(object())).compile("sgd", LOSS)
            return model
        layer = Twice() if kind == "layer" else keras.layers.Lambda(lambda x: 2 * x)
        return classifier(layer, optimizer="sgd")

    (trial,) = here(make, X, Y, params={"kind": kind}, directory="run")
    with pytest.raises((RuntimeError, ValueError), match="without the code that made it") as caught:
        manyfit.open_run("run")[0].load_model()
    _, line, source = str(caught.value).splitlines()
    assert caught.value.__cause__ is None
    assert "def make(kind)" in Path(source.partition(" is in ")[2]).read_text()
    exec(line.strip(), names := {"make": make})
    wanted = trial.load_model().predict_on_batch(X)
    np.testing.assert_array_equal(names["model"].predict_on_batch(X), wanted)
