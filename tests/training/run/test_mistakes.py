"""A mistake in the call gets an error that names it, before any model is built."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas
import pytest

import manyfit
from kit import VALIDATION, X, Y, classifier, mlp
from manyfit.runs.text import headline
from manyfit.training.spec import limits


def build(units=1):
    raise AssertionError("Nothing should have been built.")


class Batches(keras.utils.Sequence):
    def __init__(self, count):
        super().__init__()
        self.count = count

    @property
    def num_batches(self):
        return self.count


TABLE = pandas.DataFrame({"age": X[:, 0], "town": ["Ulm", "Bonn"] * 35})
ROWS = (row for row in X)
DEEP = functools.reduce(lambda inner, _: {"in": [inner]}, range(17), 1)

MISTAKES = [
    ({"y": Y[:60]}, ValueError, "x has 70, y has 60 rows"),
    ({"y": Y[:60], "rows": lambda: [0]}, ValueError, "x has 70, y has 60 rows"),
    ({"x": {"a": X, "b": X[:5]}}, ValueError, "x has 70 and 5"),
    ({"sample_weight": np.ones(3)}, ValueError, "sample_weight has 3"),
    ({"validation_data": (X, Y[:9])}, ValueError, "validation x has 70, validation y has 9"),
    ({"validation_data": (*VALIDATION, None, None)}, ValueError, "not 4 items"),
    ({"x": None}, ValueError, "`x` is missing"),
    ({"x": X[:0], "y": Y[:0]}, ValueError, "training data has no rows"),
    ({"y": np.array(["cat"] * 70)}, ValueError, "`y` holds text"),
    ({"y": ["cat"] * 70}, ValueError, "such as 'cat'.* Encode it"),
    ({"x": TABLE}, ValueError, "column 'town' of `x` holds text, such as 'Ulm'.*get_dummies"),
    ({"x": TABLE.astype({"town": "category"})}, ValueError, "column 'town' of `x` holds text"),
    ({"y": TABLE["town"]}, ValueError, "column 'town' of `y` holds text.*cat.codes"),
    ({"validation_data": (TABLE, Y)}, ValueError, "column 'town' of `validation x`"),
    ({"x": TABLE.assign(town=pandas.Timestamp(0))}, ValueError, "'town' of `x` holds times"),
    ({"y": pandas.Series([None, *Y[1:]], dtype="Int64")}, ValueError, "`y` has missing values"),
    ({"x": pandas.Series(list(X))}, ValueError, r"np.stack\(column\)"),
    ({"x": list(X)}, ValueError, "list of 70 arrays.*np.stack"),
    ({"x": [[1], [1, 2]]}, ValueError, "rows of one shape"),
    ({"x": np.zeros(70, "f4,i4")}, ValueError, "has the fields f0, f1"),
    ({"x": "data.h5"}, TypeError, "cannot be a path.*manyfit.load"),
    ({"x": {1, 2}}, TypeError, "cannot be a set. Pass arrays"),
    ({"x": [Batches(2), Batches(2)], "y": None}, TypeError, "or hold a PyDataset"),
    ({"x": ROWS}, ValueError, "`x` is a generator.*Leave out `y`"),
    ({"x": ROWS, "y": None, "validation_data": ROWS}, ValueError, "the same generator"),
    ({"x": ROWS, "y": None, "validation_split": 0.1}, ValueError, "needs arrays.*a generator"),
    ({"x": Batches(2), "y": None, "rows": [0]}, ValueError, "needs arrays.*a PyDataset"),
    ({"x": Batches(0), "y": None, "processes": 0}, ValueError, "empty data set"),
    ({"validation_data": Batches(None), "processes": 0}, ValueError, "Pass `validation_steps`"),
    ({"rows": [0, 70]}, IndexError, "`x` has 70 rows"),
    ({"rows": [0.5]}, ValueError, "whole numbers"),
    ({"rows": np.ones(5, bool)}, ValueError, "mask of length 5"),
    ({"validation_split": 0.999}, ValueError, "leaves one side of 70 rows empty"),
    ({"validation_split": 20}, ValueError, "fraction below 1"),
    ({"class_weight": {0: 1}, "sample_weight": Y}, ValueError, "exclude each other"),
    ({"class_weight": [1, 2]}, TypeError, "must be a dict"),
    ({"params": []}, ValueError, "`params` is empty"),
    ({"params": {"units": [1, 2]}}, TypeError, "manyfit.grid"),
    (
        {"params": [{"unit": 1}]},
        TypeError,
        "Nobody takes the parameter 'unit'. Did you mean 'units'",
    ),
    ({"params": [{"batch_size": 0}]}, ValueError, "`batch_size` must be a whole number from 1"),
    ({"rows": lambda shop: [0]}, TypeError, "`rows` needs `shop`"),
    ({"units": 3}, TypeError, r"params=manyfit.grid\(units="),
    ({"n_jobs": 3}, TypeError, "Did you mean 'processes'"),
    ({"colour": 3}, TypeError, "No builder names it either"),
    ({"folds": 2.5}, ValueError, "`folds` must be a whole number"),
    ({"repeats": TABLE}, ValueError, r"^`repeats` must be a whole number from 1 up, not .{,40}$"),
    ({"epoch": 3}, TypeError, "Did you mean 'epochs'"),
    ({"batch_size": [16, 32]}, ValueError, r"grid\(batch_size=\[16, 32]"),
    ({"monitor": "val_loss"}, ValueError, "needs validation"),
    ({"mode": "highest"}, ValueError, "`mode` must be one of"),
    ({"engine": "fast"}, ValueError, "`engine` must be one of"),
    ({"epochs": 1.5}, ValueError, "`epochs` must be a whole number"),
    ({"repeats": 0}, ValueError, "`repeats` must be a whole number from 1"),
    ({"timeout": -1}, ValueError, "`timeout` must be"),
    ({"after": {"f1": 1}}, TypeError, "`after` must be a function"),
    ({"processes": 0, "devices": "cpu"}, ValueError, "Leave out `devices`"),
    ({"params": itertools.repeat({})}, ValueError, "`params` has over 100,000 trials"),
    ({"repeats": 10**9}, ValueError, "the call has over 100,000 trials"),
    ({"params": [{"units": [[0] * 1000] * 1000}]}, ValueError, "holds over 1,000,000 values"),
    ({"params": [{"units": DEEP}]}, ValueError, "nested over 32 levels"),
    ({"models": []}, ValueError, "nothing to train"),
    ({"models": "model.keras"}, TypeError, "but got a str"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_it_is_named_and_leaves_no_run_behind(mistake, kind, message):
    with pytest.raises(kind, match=message):
        manyfit.fit(**{"models": build, "x": X, "y": Y, **mistake})
    assert not Path("manyfit-runs").exists()


def test_a_builder_that_was_called_is_named():
    with pytest.raises(TypeError, match=r"as `build` and not `build\(\)`"):
        manyfit.fit(classifier(), X, Y, params=manyfit.grid(lr=[0.1]))


def test_a_traceback_has_the_users_frames_and_ours_only_for_a_fault_of_ours(monkeypatch):
    def functions_in(kind, **arguments):
        with pytest.raises(kind) as raised:
            manyfit.fit(build, X, Y, **arguments)
        return [entry.name for entry in raised.traceback]

    def points():
        yield from manyfit.grid(units=3)

    splitters = pytest.importorskip("sklearn.model_selection")
    assert functions_in(ValueError, devices=[99]) == ["functions_in", "fit"]
    for folds in (1, splitters.GroupKFold(2), [([0], [99])]):
        assert functions_in(ValueError, folds=folds) == ["functions_in", "fit"]
    assert "points" in functions_in(TypeError, params=points())
    monkeypatch.setattr(limits, "check_count", None)  # A fault of manyfit's own keeps its frames.
    assert "points_of" in functions_in(TypeError, params=[{}])


@pytest.mark.every_backend
def test_the_line_of_a_failed_trial_has_the_cause_that_keras_puts_further_down(fit):
    points = manyfit.grid(width=[6, 5])
    with pytest.warns(RuntimeWarning, match="1 of 2 trials failed"):
        results = fit(mlp, lambda width: X[:, :width], Y, params=points)
    assert "is incompatible with the layer" in headline(results[1].error)
    assert headline(results[1].error).isprintable()
    with pytest.raises(AttributeError, match=r"load_model\(\)"):
        results.best.predict(X)


def test_a_missing_backend_is_named_with_its_remedy(monkeypatch):
    Path("jax.py").write_text("raise ModuleNotFoundError(\"No module named 'jax'\", name='jax')")
    script = "import manyfit; manyfit.fit(lambda: None, [[0.0]], [0.0], verbose=0)"
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.splitlines()
    assert b"Keras cannot be imported: No module named 'jax'. Install it" in lines[-1]
    assert len(lines) < 40


def test_an_uncompiled_model_is_named():
    with pytest.raises(ValueError, match="Model 'bare' is not compiled"):
        manyfit.fit({"bare": keras.Sequential([keras.layers.Dense(1)])}, X, Y)


def test_models_that_share_a_trainable_layer_cannot_both_be_trained_in_place():
    shared = keras.layers.Dense(8)
    with pytest.raises(ValueError, match="'a' and 'b' share the trainable weight"):
        manyfit.fit({"a": classifier(shared), "b": classifier(shared)}, X, Y)


def test_a_grid_lists_every_combination_with_the_last_axis_fastest():
    assert manyfit.grid(a=range(2), b=["x", None]) == [
        {"a": 0, "b": "x"},
        {"a": 0, "b": None},
        {"a": 1, "b": "x"},
        {"a": 1, "b": None},
    ]


@pytest.mark.parametrize(
    ("axes", "kind", "message"),
    [
        ({}, ValueError, "grid is empty"),
        ({"a": [1], "lr": []}, ValueError, "`lr` has no values"),
        ({"lr": 0.1}, TypeError, r"write `lr=\[0.1\]`"),
        ({"activation": "relu"}, TypeError, r"write `activation=\['relu'\]`"),
    ],
)
def test_a_grid_without_values_is_refused(axes, kind, message):
    with pytest.raises(kind, match=message):
        manyfit.grid(**axes)
