"""`folds` as a splitter or as listed splits, with `groups`; and which rows a trial had."""

import numpy as np
import pandas as pd
import pytest
from levels import line

import kit
import manyfit
from kit import X, Y, mlp

model_selection = pytest.importorskip("sklearn.model_selection")

GROUPS = np.arange(12) % 4
ROWS = np.arange(12.0)[:, None]
LEVELS = [{"level": 1}]


def held_out(results):
    return [trial.validation_rows.tolist() for trial in results]


def test_a_fold_of_a_splitter_is_what_keras_trains_on_its_rows(fit):
    splitter = model_selection.TimeSeriesSplit(2, test_size=16, max_train_size=32)
    labels = pd.Series(Y, index=np.arange(len(Y))[::-1])
    trial = fit(mlp, X, labels, folds=splitter, shuffle=False)[1]
    own, others = list(splitter.split(X))[1]
    wanted = kit.stock(trial, mlp, X[own], Y[own], validation_data=(X[others], Y[others]))
    kit.assert_matches(trial, wanted)


def test_points_rank_by_their_mean_over_the_groups(fit):
    x, y = np.ones((12, 1)), np.where(GROUPS == 0, 9.0, 1.0)  # Level 9 is perfect on one fold.
    splitter = model_selection.LeaveOneGroupOut()
    points = manyfit.grid(level=[9, 3])
    results = fit(line, x, y, params=points, folds=splitter, groups=pd.Series(GROUPS).astype(str))
    assert [(point.params["level"], point.count) for point in results.summary()] == [(3, 4), (9, 4)]
    wanted = [others.tolist() for _, others in splitter.split(x, y, GROUPS)] * 2
    assert held_out(results) == held_out(manyfit.open_run(results.directory)) == wanted


@pytest.mark.parametrize("rows", [None, slice(8), lambda: slice(8)])
@pytest.mark.parametrize("folds", [2, model_selection.GroupKFold(2)])
def test_no_group_is_on_both_sides(fit, folds, rows):
    first, second = held_out(
        fit(line, ROWS, ROWS, params=LEVELS, folds=folds, groups=GROUPS, rows=rows)
    )
    assert sorted(first + second) == list(range(8 if rows else 12))
    assert not set(GROUPS[first]) & set(GROUPS[second])


def test_functions_may_name_the_fold_and_ask_for_its_rows(fit):
    splits = [([0, 1, 2], [5]), (np.arange(12) > 7, np.arange(12) < 2)]

    def centred():
        return ROWS - ROWS[manyfit.current().rows].mean()

    def after(model, fold):
        now = manyfit.current()
        return {"seen": [fold, now.fold, now.rows.tolist(), now.validation_rows.tolist()]}

    results = fit(lambda fold: line(fold + 1), centred, 0 * ROWS, folds=iter(splits), after=after)
    assert [trial.metrics["seen"] for trial in results] == [
        [0, 0, [0, 1, 2], [5]],
        [1, 1, [8, 9, 10, 11], [0, 1]],
    ]
    wanted = (5 - 1) ** 2, 2**2 * (9.5**2 + 8.5**2) / 2
    assert [trial.score for trial in results] == pytest.approx(wanted, rel=1e-3)


def test_functions_of_the_fold_may_bring_its_data(fit):
    results = fit(
        line,
        lambda fold: ROWS,
        ROWS,
        params=LEVELS,
        folds=2,
        validation_data=lambda fold: (ROWS, ROWS + fold),
    )
    assert results.summary()[0].mean == pytest.approx(0.5)
    assert results[0].validation_rows is None


def test_validation_split_has_its_rows_too(fit):
    results = fit(line, ROWS, ROWS, params=LEVELS, rows=[0, 1, 2, -1], validation_split=0.5)
    assert held_out(results) == [[2, 11]]


def test_a_splitter_that_shuffles_follows_the_seed_and_other_splits_are_a_change(fit):
    def call(**options):
        return fit(line, ROWS, np.eye(2)[GROUPS % 2], params=LEVELS, directory="run", **options)

    shuffling = model_selection.StratifiedKFold(2, shuffle=True)
    assert held_out(call(folds=shuffling)) == held_out(call(folds=shuffling, epochs=2))
    with pytest.raises(ValueError, match="`folds` or `groups` has changed"):
        call(folds=model_selection.KFold(2), epochs=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": GROUPS}, "`groups` is for a number of `folds`"),
        ({"folds": 2, "groups": GROUPS[:5]}, "`groups` has 5 values, and `x` has 12 rows"),
        ({"folds": 5, "groups": GROUPS}, "needs at least as many groups"),
        ({"folds": [([0, 1], [1, 2])]}, "both trains and validates on row 1"),
        ({"folds": [([0], [1]), ([0], [100])]}, "Split 1 .* has row 100.* pandas index"),
        ({"folds": [([0], [])]}, "one row or more"),
        ({"folds": iter([])}, "has no split"),
        ({"folds": [0, 1]}, "no pair"),
    ],
)
def test_folds_that_cannot_be_meant_are_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        manyfit.fit(line, ROWS, ROWS, params=LEVELS, **options)
