"""The life of a trial, on workers that all have the same."""

import pytest

from manyfit.scheduler import Device, Scheduler
from manyfit.scheduler.decisions import (
    Abandon,
    Advance,
    Cause,
    Close,
    Kill,
    Open,
    Postpone,
    Start,
    Stop,
)
from manyfit.scheduler.events import (
    Added,
    Ended,
    Opened,
    Paused,
    SlotLost,
    SlotReady,
    StickyError,
    Tick,
    Wanted,
)


def on_two_slots(trials, **settings):
    return Scheduler(["kind"] * trials, [Device((0, 1), memory=2, share=1)], **settings)


def running(trials=1, **settings):
    """Trial 0 is advancing in slot 0."""
    scheduler = on_two_slots(trials, **settings)
    scheduler.handle(SlotReady(0))
    scheduler.handle(Opened(0, 1, epoch=0, program=None))
    return scheduler


def test_trials_start_in_order_as_slots_come_free():
    scheduler = on_two_slots(3)
    assert scheduler.handle(SlotReady(1)) == [Open(1, trial=0, attempt=1)]
    assert scheduler.handle(SlotReady(0)) == [Open(0, trial=1, attempt=1)]
    assert scheduler.handle(Opened(1, 1, 0, None)) == [Advance(0, (1,), to_epoch=None)]
    assert scheduler.handle(Ended(1, 1)) == [Open(0, trial=2, attempt=1)]


def test_live_trials_of_one_program_advance_together():
    scheduler = on_two_slots(3, capacity=3)
    scheduler.handle(Wanted({0: 2, 1: 2, 2: 2}))
    scheduler.handle(SlotReady(0))
    assert scheduler.handle(Opened(0, 1, 0, "a")) == scheduler.handle(Opened(1, 1, 0, "b")) == []
    assert scheduler.handle(Opened(2, 1, 0, "a")) == [Advance(0, (0, 2), to_epoch=2)]
    assert scheduler.handle(Paused(0, 1, 2)) == []
    assert scheduler.handle(Paused(2, 1, 2)) == [Advance(0, (1,), to_epoch=2)]


def test_the_reports_of_an_earlier_attempt_are_stale():
    scheduler = running()
    scheduler.handle(SlotLost(0))
    assert scheduler.handle(SlotReady(1)) == [Open(1, 0, attempt=2)]
    assert scheduler.handle(Ended(0, attempt=1)) == []
    assert not scheduler.is_done


def test_a_trial_whose_worker_dies_is_tried_twice_more():
    scheduler = running(trials=2)
    for attempt in (2, 3):
        assert scheduler.handle(SlotLost(0)) == [Postpone(0, 0, Cause.WORKER_LOST), Start(0)]
        assert scheduler.handle(SlotReady(0)) == [Open(0, 0, attempt)]
    assert scheduler.handle(SlotLost(0)) == [Abandon(0, 0, Cause.WORKER_LOST), Start(0)]
    assert scheduler.handle(SlotReady(0)) == [Open(0, trial=1, attempt=1)]


def test_a_death_in_a_group_is_nobodys_fault_until_its_members_have_trained_apart():
    scheduler = on_two_slots(2, capacity=2)
    advanced = []
    for attempt in range(1, 5):
        scheduler.handle(SlotReady(0))
        scheduler.handle(Opened(0, attempt, 0, "a"))
        advanced += [decision.trials for decision in scheduler.handle(Opened(1, attempt, 0, "a"))]
        decided = scheduler.handle(SlotLost(0))
    assert advanced == [(0, 1), (0,), (0,), (0,)]
    assert decided[:2] == [Abandon(0, 0, Cause.WORKER_LOST), Postpone(0, 1, Cause.WORKER_LOST)]


def test_a_held_trial_stays_until_another_needs_its_place():
    scheduler = on_two_slots(0)
    assert scheduler.handle(Added({0: "kind", 1: "kind"}, are_held=True)) == []
    assert scheduler.handle(SlotReady(0)) == []
    assert scheduler.handle(Wanted({0: 1})) == [Open(0, 0, attempt=1)]
    assert scheduler.handle(Opened(0, 1, 0, None)) == [Advance(0, (0,), to_epoch=1)]
    assert (scheduler.handle(Paused(0, 1, 1)), scheduler.is_due(0)) == ([], False)
    assert scheduler.handle(Wanted({1: 2, 0: 2})) == [Advance(0, (0,), to_epoch=2)]
    assert scheduler.handle(Paused(0, 1, 2)) == [Close(0, 0), Open(0, 1, attempt=1)]


def test_when_the_time_of_the_run_is_up_trials_stop_and_none_begins():
    scheduler = running(trials=2, ends_at=60)
    assert scheduler.handle(Tick(), now=60) == [
        Stop(0, 0, Cause.OUT_OF_TIME),
        Abandon(-1, 1, Cause.OUT_OF_TIME),
    ]
    assert (scheduler.handle(Ended(0, 1), now=61), scheduler.is_done) == ([], True)


def test_a_late_trial_is_asked_to_stop_and_then_killed():
    scheduler = running(timeout=3600, grace=5)
    assert (scheduler.next_deadline, scheduler.handle(Tick(), now=3599)) == (3600, [])
    assert scheduler.handle(Tick(), now=3600) == [Stop(0, 0)]
    assert scheduler.handle(Tick(), now=3604) == []
    assert scheduler.handle(Tick(), now=3605) == [Kill(0)]
    assert scheduler.handle(SlotLost(0), now=3606) == [Abandon(0, 0, Cause.TIMED_OUT)]
    assert scheduler.is_done


def test_a_trial_that_ends_just_after_the_kill_is_not_followed_into_the_dying_worker():
    scheduler = running(trials=2, timeout=1, grace=1)
    scheduler.handle(Tick(), now=1)
    assert scheduler.handle(Tick(), now=2) == [Kill(0)]
    assert scheduler.handle(Ended(0, 1), now=2) == []
    assert scheduler.handle(SlotLost(0), now=2) == [Start(0)]
    assert scheduler.handle(SlotReady(0), now=3) == [Open(0, trial=1, attempt=1)]


def test_an_impossible_report_is_an_error():
    with pytest.raises(RuntimeError, match="impossible"):
        running().handle(Opened(0, 1, 0, None))


def with_a_kind_each(kinds):
    """Slot 0 has trial 0, and slot 1 the first of another kind."""
    scheduler = Scheduler(kinds, [Device((0, 1), memory=2, share=1)])
    assert scheduler.handle(SlotReady(0)) == [Open(0, 0, 1)]
    assert scheduler.handle(SlotReady(1)) == [Open(1, kinds.index("b"), 1)]
    return scheduler


def test_a_worker_keeps_to_its_kinds_and_new_ones_until_only_others_wait():
    scheduler = with_a_kind_each("aab" + "b" * 8 + "cb")
    order = [2]
    for _ in range(11):
        (opened,) = scheduler.handle(Ended(order[-1], 1))
        order.append(opened.trial)
    assert order == [*range(2, 13), 1]


def test_an_interrupted_trial_does_not_wait_for_the_worker_that_has_its_kind():
    scheduler = Scheduler("abab", [Device((0, 1, 2), memory=3, share=1)])
    opened = [scheduler.handle(SlotReady(slot)) for slot in range(3)]
    assert opened == [[Open(slot, trial=slot, attempt=1)] for slot in range(3)]
    scheduler.handle(SlotLost(0))
    assert scheduler.handle(Ended(1, 1)) == [Open(1, 0, attempt=2)]


def test_a_new_worker_has_compiled_nothing():
    scheduler = with_a_kind_each("ab")
    scheduler.handle(Ended(0, 1))
    scheduler.handle(SlotLost(0))
    scheduler.handle(Added({2: "a", 3: "b"}))
    assert scheduler.handle(Ended(1, 1)) == [Open(1, 2, attempt=1)]


def test_a_sticky_error_fails_a_trial_that_had_its_worker_to_itself():
    scheduler = running(trials=2)
    assert scheduler.handle(StickyError(0, 1)) == [Abandon(0, 0, Cause.WORKER_LOST), Kill(0)]
    assert scheduler.handle(SlotLost(0)) == [Start(0)]
    assert scheduler.handle(SlotReady(0)) == [Open(0, trial=1, attempt=1)]


def test_a_sticky_error_that_an_earlier_trial_may_have_left_is_tried_in_the_new_worker():
    scheduler = running(trials=2)
    scheduler.handle(Ended(0, 1))
    assert scheduler.handle(StickyError(1, 1)) == [Postpone(0, 1, Cause.WORKER_LOST), Kill(0)]
    assert scheduler.handle(SlotReady(1)) == []
    scheduler.handle(SlotLost(0))
    assert scheduler.handle(SlotReady(0)) == [Open(0, trial=1, attempt=2)]
