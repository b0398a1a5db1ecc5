"""ASHA's decisions, without Keras."""

import math
import random
from pathlib import Path

import pytest

from manyfit import ASHA, Trial
from manyfit.training.pruning.registry import pruner_for
from manyfit.training.run.fit import arguments_of
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.plan import Planner


class Sweep:
    """Trials by the name of their point, and a pruner."""

    def __init__(self, pruner="asha", mode="min", **arguments):
        self.pruner, self._mode = pruner_for(pruner), mode
        given = arguments_of(lambda name: None, **{"epochs": 27, **arguments})
        self._planner = Planner(
            [("model", given.models)],
            given.repeats,
            given.folds and given.folds.count,
            arguments={},
            options=given.options,
            names_model=False,
            serialize=lambda value: value,
        )
        self._plans = {}

    def trial(self, name, member=0, **point):
        if name not in self._plans:
            self._plans[name] = self._planner.plan([{"name": name, **point}])
        return self._plans[name][member]

    def see(self, name, score, epoch=1, member=0, **logs):
        logged = EpochLogged(0, 1, epoch, {"loss": 1.0, **logs}, score, self._mode)
        self.pruner.on_epoch(self.trial(name, member), logged)
        return self.trial(name, member), logged

    def passes(self, *args, **logs):
        return self.pruner.goes_on(*self.see(*args, **logs))

    def keep(self, name, history, stop_reason=None, member=0):
        status = "stopped" if stop_reason else "completed"
        rest = {"params": {}, "seed": 0, "repeat": 0, "directory": Path()}
        trial = Trial(name=name, status=status, history=history, stop_reason=stop_reason, **rest)
        self.pruner.on_kept(self.trial(name, member), trial, "val_loss")


@pytest.mark.parametrize(
    ("pruner", "point", "rungs"),
    [
        ("asha", {}, {1, 3, 9}),
        ("asha", {"epochs": 4}, {1, 3}),
        ("asha", {"epochs": 1}, set()),
        ("asha", {"initial_epoch": 20}, {21, 23}),
        ("asha", {"validation_freq": 2}, {2, 4, 10}),
        ("asha", {"validation_freq": [5, 7]}, {5}),
        (ASHA(min_epochs=5, reduction_factor=2), {}, {5, 10, 20}),
    ],
)
def test_the_rungs_are_at_epochs_that_validate(pruner, point, rungs):
    sweep = Sweep(pruner)
    assert sweep.pruner.rungs(sweep.trial("a", **point)) == rungs


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_decisions_are_those_of_optunas_pruner(mode):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(direction=f"{mode}imize", pruner=pruner)
    sweep, rng, decisions = Sweep(mode=mode), random.Random(0), []
    for name in range(60):
        theirs = study.ask()
        for epoch in 1, 3, 9:
            score = round(rng.random(), 1)  # With ties.
            theirs.report(score, epoch)
            decisions.append(sweep.passes(name, score, epoch))
            assert decisions[-1] != theirs.should_prune()
            if not decisions[-1]:
                break
    assert 20 < sum(decisions) < 60


def test_of_dozens_that_arrive_at_once_the_best_third_goes_on():
    sweep = Sweep(mode="max")
    requests = [sweep.see(n, float(n)) for n in range(48)]
    assert [sweep.pruner.goes_on(*plea) for plea in requests] == [False] * 32 + [True] * 16


def test_a_diverged_trial_is_stopped_and_counts_as_the_worst():
    sweep = Sweep(mode="max")
    assert not sweep.passes("first", math.nan)
    assert not sweep.passes("infinite", math.inf)
    assert not sweep.passes("guessing", 0.9, loss=math.nan)
    assert not sweep.passes("again", math.nan)
    assert sweep.passes("best", 0.5)
    assert sweep.passes("second of six", 0.4)


def test_a_retry_gets_the_same_decision_and_counts_once():
    sweep = Sweep()
    assert sweep.passes("a", 5.0)
    assert sweep.passes("b", 1.0)
    assert all(sweep.passes("a", 5.0) for _ in range(6))
    assert not sweep.passes("c", 2.0)
    assert 2 in sweep.pruner.rungs(sweep.trial("c"))  # Its checkpoint is past the rung.
    assert not sweep.passes("c", 0.0, epoch=2)


def test_the_folds_of_a_point_share_a_decision_that_compares_the_same_folds():
    sweep = Sweep(folds=2)
    assert sweep.passes("a", 1.0)
    assert sweep.passes("a", 10.0, member=1)
    assert sweep.passes("b", 9.0, member=1)  # The hard fold came first.
    assert sweep.passes("b", 2.0)
    assert not sweep.passes("c", 3.0)
    assert not sweep.passes("c", 0.0, member=1)


def test_a_resumed_run_compares_with_the_trials_that_it_kept():
    sweep = Sweep(validation_freq=2, folds=2)
    sweep.keep("winner", {"loss": [1.0] * 5, "val_loss": [3.0, 1.0]})
    sweep.keep("loser", {"loss": [1.0] * 2, "val_loss": [8.0]}, "pruned")
    assert not sweep.passes("loser", 0.0, epoch=2, member=1)
    assert sweep.passes("winner", 99.0, epoch=2, member=1)
    assert not sweep.passes("worse", 4.0, epoch=2)
    assert sweep.passes("better", 2.0, epoch=2)
    assert not sweep.passes("better", 1.5, epoch=4)


@pytest.mark.parametrize(
    ("monitor", "mode", "third"),
    [("m", "max", False), ("accuracy", "auto", False), ("m", "auto", True)],
)
def test_a_trial_that_was_cut_counts_at_its_rungs_and_is_judged_at_its_last(monitor, mode, third):
    sweep = Sweep(mode="max")

    def resumes(name, *scores):
        logs = [{monitor: score} for score in scores]
        return sweep.pruner.resumes(sweep.trial(name), logs, monitor, mode)

    assert resumes("leader", 0.8, 0.9)
    assert resumes("past the rung", 0.1, 0.2)
    assert resumes("at the rung", 0.7) == third
    assert not sweep.passes("new", 0.75)


def test_a_monitor_that_no_epoch_logs_stops_nothing_and_says_so_once():
    sweep = Sweep()
    with pytest.warns(RuntimeWarning, match=r"ASHA\(monitor=...\)` with one of: loss") as caught:
        decisions = [sweep.passes(name, None) for name in "abc"]
    assert (decisions, len(caught)) == ([True] * 3, 1)


def test_asha_can_compare_a_metric_of_its_own():
    sweep = Sweep(ASHA(monitor="val_accuracy"))
    decisions = [sweep.passes(n, None, val_accuracy=a) for n, a in enumerate([0.5, 0.4, 0.6])]
    assert decisions == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"min_epochs": 0}, "`min_epochs`"),
        ({"reduction_factor": 1}, "`reduction_factor`"),
        ({"monitor": "val_kappa"}, 'Pass mode="max"'),
        ({"mode": "max"}, "Pass it to `fit`"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        ASHA(**settings)
