"""Trials that would like to train in a group."""

import pytest

from manyfit.scheduler import Device, Scheduler
from manyfit.scheduler.decisions import Advance, Close, Open
from manyfit.scheduler.events import Ended, Opened, Recalled, SlotLost, SlotReady


def started(kinds, **settings):
    """Trial 0 is being opened in the first of two slots."""
    scheduler = Scheduler(kinds, [Device((0, 1), memory=2, share=1)], **settings)
    scheduler.handle(SlotReady(0))
    return scheduler


def opened(trial, group_size=4, attempt=1):
    return Opened(trial, attempt, 0, "program", group_size)


def test_a_trial_is_joined_by_others_of_its_kind_and_they_advance_together():
    scheduler = started("ab" * 20)
    assert scheduler.handle(opened(0)) == [Open(0, trial, 1) for trial in (2, 4, 6)]
    assert scheduler.handle(opened(2)) == scheduler.handle(opened(4)) == []
    assert scheduler.handle(opened(6)) == [Advance(0, (0, 2, 4, 6), None)]
    assert [scheduler.handle(Ended(n, 1)) for n in (2, 0, 6, 4)] == [[], [], [], [Open(0, 1, 1)]]


@pytest.mark.parametrize(("trials", "companions"), [(2, 0), (3, 1), (8, 3), (9, 4)])
def test_a_worker_leaves_the_others_their_part(trials, companions):
    decided = started("a" * trials).handle(opened(0, group_size=64))
    assert sum(isinstance(decision, Open) for decision in decided) == companions


@pytest.mark.parametrize("settings", [{"timeout": 60}, {"ends_at": 60}])
def test_a_trial_against_the_clock_trains_alone(settings):
    assert started("a" * 9, **settings).handle(opened(0)) == [Advance(0, (0,), None)]


def test_the_members_of_a_group_whose_worker_died_train_alone():
    scheduler = started("a" * 9)
    for trial in (0, 1):
        scheduler.handle(opened(trial, group_size=2))
    scheduler.handle(SlotLost(0))
    for trial, event in enumerate([SlotReady(0), Ended(0, 2)]):
        assert scheduler.handle(event) == [Open(0, trial, 2)]
        assert scheduler.handle(opened(trial, attempt=2)) == [Advance(0, (trial,), None)]


def test_a_trial_that_waits_for_its_equal_stays_while_no_other_needs_the_worker():
    scheduler = started("a")
    assert scheduler.handle(Opened(0, 1, 0, None, waits=True)) == []
    assert scheduler.handle(Recalled(0, 3)) == [Advance(0, (0,), None)]


def test_a_trial_that_has_waited_without_a_worker_goes_first():
    scheduler = started("aaa")
    assert scheduler.handle(Opened(0, 1, 0, None, waits=True)) == [Close(0, 0), Open(0, 1, 1)]
    assert scheduler.handle(Recalled(0, 0)) == []
    assert scheduler.handle(Ended(1, 1)) == [Open(0, 0, 2)]


@pytest.mark.parametrize(
    ("trials", "gpus", "groups"),
    [(64, 1, [64]), (64, 4, [16] * 4), (62, 4, [16, 16, 16, 14]), (300, 4, [38] * 7 + [34])],
)
def test_packed_gpus_are_dealt_equal_groups(trials, gpus, groups):
    devices = [Device(tuple(range(8 * n, 8 * n + 8)), 100, None) for n in range(gpus)]
    scheduler, formed = Scheduler("a" * trials, devices), []
    due = [d for slot in range(8 * gpus) for d in scheduler.handle(SlotReady(slot))]
    for decision in due:  # The list grows meanwhile.
        if isinstance(decision, Open):
            size = min(64, 1 + scheduler.similar_waiting(decision.trial))
            due += scheduler.handle(opened(decision.trial, size))
        else:
            formed.append(decision)
            due += [d for trial in decision.trials for d in scheduler.handle(Ended(trial, 1))]
    assert [len(group.trials) for group in formed] == groups
    assert len({group.slot // 8 for group in formed[:gpus]}) == gpus
