"""`manyfit.optimize`, with the real Optuna and real workers."""

import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
from levels import ONES, ZEROS, epochs_of, line

import manyfit

optuna = pytest.importorskip("optuna")  # The old stack has none.


def any_level(trial):
    return {"level": trial.suggest_float("level", -9, 99)}


@pytest.fixture
def optimize(pool):
    def optimize(study, **options):
        options.setdefault("params", any_level)
        return manyfit.optimize(study, line, ONES, ZEROS, pool=pool, verbose=0, **options)

    return optimize


def study_of(levels, **options):
    study = optuna.create_study(**options)
    for level in levels:
        study.enqueue_trial({"level": level})
    return study


def states(study):
    return [trial.state.name for trial in study.trials]


def test_a_study_hears_how_each_trial_ended(optimize):
    study = study_of([1.0, 5.0, -1.0, 13.0], pruner=optuna.pruners.ThresholdPruner(upper=4))
    with pytest.warns(RuntimeWarning, match="1 of 4 trials failed"):
        results = optimize(study, n_trials=4, epochs=3, after=lambda _: {"pid": os.getpid()})
    assert states(study) == ["COMPLETE", "PRUNED", "PRUNED", "FAIL"]
    assert epochs_of(results) == [3, 1, 0, 0]
    best = study.best_trial
    assert best.value == results.best.score
    assert best.user_attrs["manyfit_names"] == [results.best.name]
    assert best.intermediate_values == dict(enumerate(results.best.history["loss"], 1))
    assert "unlucky" in study.trials[3].user_attrs["manyfit_error"]


def test_several_objectives_are_the_means_of_the_folds(optimize):
    sampler = optuna.samplers.GridSampler({"level": [1.0]})  # It stops a study when it runs out.
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)

    def after(model):
        return {"fold": int(manyfit.current().name[-1])}

    results = optimize(study, n_trials=1, folds=2, monitor=["val_loss", "fold"], after=after)
    assert study.trials[0].values == [pytest.approx(np.mean([t.score for t in results])), 0.5]


def test_asha_prunes_for_a_study_of_several_objectives():
    study = study_of([1.0, 2.0], directions=["minimize"] * 2)
    options = {"monitor": ["loss", "loss"], "pruner": "asha", "processes": 0, "verbose": 0}
    manyfit.optimize(study, line, ONES, ZEROS, params=any_level, n_trials=2, epochs=2, **options)
    assert states(study) == ["COMPLETE", "PRUNED"]


@pytest.mark.filterwarnings("ignore:None of the 3 trials")
def test_a_study_is_asked_no_more_when_the_time_is_up(optimize):
    study = study_of([1.0, 2.0, 3.0], pruner=optuna.pruners.NopPruner())
    optimize(study, n_trials=10**6, epochs=10**6, time_budget=0.5)
    assert [t.user_attrs["manyfit_error"] for t in study.trials] == ["time_budget"] * 3


def test_an_objective_that_is_nan_fails_its_trial_alone(optimize):
    def after(model, level):
        return {"size": math.nan if level == 1 else 5}

    study = study_of([1.0, 2.0], directions=["minimize"] * 2)
    optimize(study, n_trials=2, monitor=["loss", "size"], after=after)
    assert states(study) == ["FAIL", "COMPLETE"]
    assert "NaN" in study.trials[0].user_attrs["manyfit_error"]


def test_a_study_keeps_both_workers_busy(optimize):
    def meet(model):
        Path(f"{os.getpid()}.here").touch()
        while len(list(Path().glob("*.here"))) < 2:
            time.sleep(0.01)

    study = study_of([1.0, 2.0])
    optimize(study, n_trials=2, after=meet)
    assert states(study) == ["COMPLETE"] * 2


def test_an_interrupt_leaves_no_trial_of_a_study_running():
    def params(trial):
        if trial.number == 2:
            raise KeyboardInterrupt
        if trial.number == 0:
            raise optuna.TrialPruned
        return {"level": 1.0}

    study = optuna.create_study()
    with pytest.raises(KeyboardInterrupt):
        manyfit.optimize(
            study, line, ONES, ZEROS, params=params, n_trials=9, processes=0, verbose=0
        )
    assert states(study) == ["PRUNED", "FAIL", "FAIL"]


@pytest.mark.parametrize(
    ("directions", "options", "words"),
    [
        (["maximize"], {}, "default `monitor` is a loss"),
        (["minimize"] * 2, {"monitor": "loss"}, "2 objectives"),
        (["minimize"], {"mode": "max"}, "against the study's direction"),
        (["minimize"], {"params": [{"level": 1}]}, "function of Optuna's trial"),
        (["minimize"], {"params": lambda trial: None}, "must return a dict"),
        (["minimize"], {"params": lambda trial: {"level": [0] * 10**7}}, "holds over 1,000,000"),
        (["minimize"], {"n_trials": 0}, "`n_trials`"),
    ],
)
def test_a_mistake_in_a_study_is_named(optimize, directions, options, words):
    study = optuna.create_study(directions=directions)
    with pytest.raises((TypeError, ValueError), match=words):
        optimize(study, **{"n_trials": 1, **options})
    assert not study.get_trials(states=[optuna.trial.TrialState.RUNNING])


def test_optunas_pruner_is_not_for_fit():
    with pytest.raises(ValueError, match=r"manyfit\.optimize"):
        manyfit.fit(line, ONES, ZEROS, pruner=optuna.pruners.MedianPruner())
