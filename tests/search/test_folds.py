import numpy as np
import pytest

from manyfit.training.spec import inputs
from manyfit.training.spec.folds import Folds

LABELS = np.repeat([0, 1, 2], [50, 30, 5])
X = np.zeros((85, 2))


def folds(y, rows=None, seed=0):
    data = {"x": X, "y": y, "sample_weight": None, "validation_data": None, "rows": rows}
    options = {"class_weight": None, "validation_split": 0.0, "seed": seed}
    return [inputs.split(data, options, (Folds(5, 0), n)) for n in range(5)]


@pytest.mark.parametrize("y", [LABELS, np.eye(3)[LABELS], {"a": LABELS}, X + 0.5, None])
def test_every_row_validates_once_and_nothing_is_copied(y):
    parts = folds(y)
    assert sorted(row for _, held_out in parts for row in held_out.rows) == list(range(85))
    for train, held_out in parts:
        assert sorted([*train.rows, *held_out.rows]) == list(range(85))
        assert len(held_out.rows) == 17 < np.ptp(held_out.rows)
        assert train.x is held_out.x is X


@pytest.mark.parametrize("y", [LABELS, np.eye(3)[LABELS]])
def test_each_fold_has_its_share_of_each_class(y):
    assert [np.bincount(LABELS[part.rows]).tolist() for _, part in folds(y)] == [[10, 6, 1]] * 5


def test_only_the_given_rows_are_used_and_one_given_twice_is_never_on_both_sides():
    for train, held_out in folds(LABELS, np.array([*range(10), *range(-85, -75), 60])):
        assert not set(train.rows) & set(held_out.rows)
        assert sorted([*train.rows, *held_out.rows]) == sorted([*range(10), *range(10), 60])


def test_the_seed_decides_the_folds_and_trials_share_them():
    first, same, other = (folds(LABELS, seed=seed)[0][1].rows for seed in (0, 0, 1))
    assert first is same
    assert first.tolist() != other.tolist()
