"""A DataFrame's columns count by their names, in whatever order they come."""

import keras
import numpy as np
import pandas as pd
import pytest

import manyfit
from kit import X

TABLE = pd.DataFrame(X[:32, :3], columns=["age", "height", 2])
TARGETS = pd.DataFrame(X[:32, 3:5], columns=["left", "right"])
SHUFFLED = TABLE[[2, "age", "height"]], TARGETS[["right", "left"]]


def linear():
    model = keras.Model({"table": (inputs := keras.Input((3,)))}, keras.layers.Dense(2)(inputs))
    model.compile("sgd", "mse")
    return model


def test_validation_data_is_matched_by_name(fit):
    x, held_out = {"table": TABLE}, ({"table": SHUFFLED[0]}, SHUFFLED[1])
    right = fit(linear, x, TARGETS, validation_data=(x, TARGETS))[0].score
    for train, validation in (x, held_out), (lambda: x, held_out), (x, lambda: held_out):
        assert fit(linear, train, TARGETS, validation_data=validation)[0].score == right


def test_evaluate_and_predict_match_by_name_and_other_names_by_position(fit, pool):
    results = manyfit.open_run(fit(linear, {"table": TABLE}, TARGETS).directory)
    right = results[0].load_model().predict({"table": X[:32, :3]}, verbose=0)
    for table in SHUFFLED[0], TABLE.set_axis(["height", "weight", "age"], axis=1):
        np.testing.assert_allclose(results.predict({"table": table}, pool=pool)[0], right, 1e-5)
    (scores,) = results.evaluate({"table": SHUFFLED[0]}, SHUFFLED[1], pool=pool)
    assert scores["loss"] == pytest.approx(np.mean((right - X[:32, 3:5]) ** 2), rel=1e-5)


def test_names_that_repeat_cannot_be_matched():
    train, held_out = (TABLE.set_axis(list(names), axis=1) for names in ("aab", "aba"))
    with pytest.raises(ValueError, match=r"columns of `x` are in another order.* named 'a'"):
        manyfit.fit(linear, train, TARGETS, validation_data=(held_out, TARGETS))
