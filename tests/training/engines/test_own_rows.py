"""Folds and `rows` train in groups, each member on its own rows."""

import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, here, mlp

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]

ROWS = np.arange(len(X))
#: In batches of 16: three whole ones, three and a part, and two and a part.
FOLDS = [(ROWS[:48], ROWS[48:]), (ROWS[20:], ROWS[:20]), (ROWS[10:57], ROWS[57:])]
OPTIONS = {"epochs": 2, "batch_size": 16}


@pytest.mark.oracle
def test_folds_of_other_lengths_are_stacked():
    trials = here(mlp, X, Y, folds=FOLDS, shuffle=False, engine="fused", **OPTIONS)
    for trial, (own, others) in zip(trials, FOLDS, strict=True):
        assert trial.engine_reason.startswith("stacked into one program, in a group of 3")
        validation = X[others], Y[others]
        wanted = kit.stock(trial, mlp, X[own], Y[own], validation_data=validation, **OPTIONS)
        kit.assert_matches(trial, wanted)


@pytest.mark.oracle
def test_repeats_on_several_rows_take_turns_as_they_would_alone():
    options = {"rows": lambda first: ROWS[first::2], "repeats": 2, **OPTIONS}
    options |= {"params": manyfit.grid(first=[0, 1])}
    grouped = here(mlp, X, Y, tuning={"least_epoch_bytes_to_share": 0}, engine="fused", **options)
    alone = here(mlp, X, Y, engine="keras", **options)
    for trial, wanted in zip(grouped, alone, strict=True):
        assert "group of 4" in trial.engine_reason
        kit.assert_same_history(trial.history, wanted.history)
    assert len({trial.score for trial in grouped}) == 4


def test_folds_that_differ_by_a_row_compile_once():
    kit.only_on("jax", "tensorflow")
    from manyfit.training.engines.programs import programs

    def build():
        return kit.classifier(optimizer="adamax")  # No other test has compiled this one.

    before = programs.compilations
    trials = here(build, X, Y, folds=3, batch_size=10, tuning={"steps_to_replay_for_xla": 2})
    assert {len(trial.validation_rows) for trial in trials} == {23, 24}
    assert programs.compilations - before <= 2
