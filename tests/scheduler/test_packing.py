"""Which trials share a GPU, and what happens when its memory runs out."""

from manyfit.scheduler import Device, Scheduler
from manyfit.scheduler.decisions import Abandon, Cause, Kill, Open, Postpone, Start
from manyfit.scheduler.events import (
    Added,
    DeviceLost,
    Ended,
    Measured,
    OutOfMemory,
    SlotLost,
    SlotReady,
    Tick,
)

GB = 10**9


def gpu(gb=15, slots=range(8), per_gpu=None):
    slots = tuple(slots[:per_gpu])
    return Device(slots, gb * GB, per_gpu and gb * GB // per_gpu)


class Run:
    """A scheduler whose workers start at once. `slots` has the running trials."""

    def __init__(self, kinds, *devices, **settings):
        self.scheduler = Scheduler(kinds, devices, **settings)
        self.slots, self.attempts, self.rooms, self.decided = {}, {}, {}, []
        for device in devices:
            for slot in device.slots:
                self.tell(SlotReady(slot))

    def tell(self, event, now=0):
        decisions = self.scheduler.handle(event, now)
        self.decided += decisions
        for decision in decisions:
            if isinstance(decision, Open):
                self.slots[decision.trial] = decision.slot
                self.attempts[decision.trial] = decision.attempt
            elif isinstance(decision, Postpone | Abandon):
                self.slots.pop(decision.trial, None)
        for decision in decisions:
            if isinstance(decision, Kill):
                self.tell(SlotLost(decision.slot), now)
            elif isinstance(decision, Start):
                self.rooms[decision.slot] = decision.room
                self.tell(SlotReady(decision.slot), now)
        return decisions

    def measure(self, gb, speed=100.0, **more):
        for trial in list(self.slots):
            size = int(gb * GB)
            self.tell(Measured(trial, self.attempts[trial], size, size, speed, **more))
        return len(self.slots)

    def end(self, trial):
        del self.slots[trial]
        return self.tell(Ended(trial, self.attempts[trial]))

    def run_out(self, trial, now=0):
        return self.tell(OutOfMemory(trial, self.attempts[trial]), now)

    def room_of(self, trial):
        return self.rooms.get(self.slots[trial])


def test_the_first_trial_has_the_gpu_to_itself_until_it_is_measured():
    run = Run("a" * 20, gpu())
    assert list(run.slots) == [0]
    assert [run.measure(1) for _ in range(4)] == [2, 4, 8, 8]


def test_packing_stops_where_the_memory_ends():
    run = Run("a" * 20, gpu())
    assert [run.measure(4) for _ in range(4)] == [2, 3, 3, 3]


def test_packing_stops_where_the_throughput_no_longer_rises():
    run = Run("a" * 20, gpu())
    assert [run.measure(1, speed) for speed in (100, 80, 40, 40)] == [2, 4, 4, 4]


def test_packing_steps_back_where_the_throughput_falls_and_stays_there():
    run = Run("a" * 20, gpu())
    assert [run.measure(1, speed) for speed in (100, 30)] == [2, 2]
    run.end(0)
    assert [run.measure(1, 100) for _ in range(3)] == [1, 1, 1]


def test_packing_stops_where_the_hosts_memory_ends():
    run = Run("a" * 20, gpu())
    assert [run.measure(1, host_room=room) for room in (9, 1, 0)] == [2, 3, 3]


def test_trials_too_short_to_have_a_speed_are_packed_too():
    run = Run("a" * 20, gpu())
    assert [run.measure(1, speed=None) for _ in range(3)] == [2, 4, 8]


def test_a_warm_worker_is_used_again():
    run = Run("aaa", gpu())
    slot = run.slots[0]
    run.measure(9)
    assert run.end(0) == [Open(slot, 1, attempt=1)]


def test_a_worker_that_holds_a_large_trials_memory_makes_way_for_small_ones():
    run = Run("a" + "b" * 20, gpu())
    run.measure(9)
    run.end(0)
    run.tell(Measured(1, 1, peak=GB, held=9 * GB, speed=100))
    run.end(1)
    assert max(run.measure(1.5) for _ in range(4)) == 8


def test_out_of_memory_doubles_the_room_up_to_the_whole_gpu_and_then_fails():
    run = Run("a", gpu(per_gpu=5))
    rooms = []
    while 0 in run.slots:
        rooms.append(run.room_of(0))
        slot, decided = run.slots[0], run.run_out(0)
        assert Kill(slot) in decided
    assert rooms == [None, 6 * GB, 12 * GB, 15 * GB]
    assert Abandon(slot, 0, Cause.OUT_OF_MEMORY) in decided


def test_a_trial_that_needs_more_room_waits_until_its_neighbours_have_ended():
    run = Run("abc", gpu(per_gpu=3))
    run.run_out(0)
    assert sorted(run.slots) == [1, 2]
    run.end(1)
    assert run.room_of(0) == 10 * GB


def test_a_trial_that_ran_out_alone_is_told_the_whole_gpu_once():
    run = Run("a", gpu())
    run.run_out(0)
    assert run.room_of(0) == 15 * GB
    run.run_out(0)
    assert run.scheduler.is_done


def test_its_siblings_start_with_what_it_needed_unless_one_has_done_with_less():
    run = Run("aaaa", gpu(per_gpu=2))
    run.run_out(0)
    run.end(1)
    run.end(0)
    assert sorted(run.slots) == [2, 3]

    run = Run("baaa", gpu(per_gpu=2))
    run.run_out(1)
    run.end(0)
    run.end(1)
    assert (list(run.slots), run.room_of(2)) == ([2], 15 * GB)


def test_a_trial_too_large_for_one_gpu_goes_to_the_larger():
    run = Run("a", gpu(8, slots=[0]), gpu(40, slots=[1]))
    assert run.slots[0] == 0
    run.run_out(0)
    assert run.slots[0] == 1


def test_a_large_trial_does_not_starve_among_small_ones():
    run = Run(["large", *["small"] * 1000], gpu(per_gpu=4))
    run.run_out(0)
    for _ in range(30):
        if 0 not in run.slots:
            run.end(min(run.slots))
        elif run.room_of(0) < 15 * GB:
            run.run_out(0)
    assert list(run.slots) == [0]


def test_waiting_for_room_does_not_count_against_the_timeout():
    run = Run("ab", gpu(per_gpu=2), timeout=100)
    run.run_out(0, now=30)
    run.tell(Ended(1, 1), now=90)
    assert run.scheduler.next_deadline == 160
    assert run.tell(Tick(), now=159) == []


def test_a_failed_gpus_work_moves_and_without_any_the_rest_is_given_up():
    run = Run("aaa", gpu(slots=[0], per_gpu=1), gpu(slots=[1], per_gpu=1))
    assert run.tell(DeviceLost(0)) == [Postpone(0, 0, Cause.DEVICE_LOST), Kill(0)]
    assert run.end(1) == [Open(1, 0, attempt=2)]
    given_up = [d.trial for d in run.tell(DeviceLost(1)) if isinstance(d, Abandon)]
    assert (given_up, run.scheduler.is_done) == ([0, 2], True)


def test_a_trial_is_given_up_with_the_error_of_the_event_that_ended_it():
    full, failed = MemoryError(), RuntimeError()
    run = Run("abc", gpu(slots=[0], per_gpu=1))
    run.run_out(0)
    assert Abandon(0, 0, Cause.OUT_OF_MEMORY, full) in run.tell(OutOfMemory(0, 2, full))
    given_up = run.tell(DeviceLost(0, failed)) + run.tell(Added({3: "d"}))
    errors = {d.trial: d.error for d in given_up if isinstance(d, Abandon)}
    assert errors == dict.fromkeys([1, 2, 3], failed)


def test_a_kind_that_never_fits_is_not_tried_alone_for_ever():
    run = Run("a" * 50, gpu(per_gpu=4))
    while run.slots:
        run.run_out(min(run.slots))
    causes = [decision.cause for decision in run.decided if isinstance(decision, Abandon)]
    assert len(causes) == 50
    assert 3 <= causes.count(Cause.OUT_OF_MEMORY) <= 6


def test_a_worker_keeps_to_the_kinds_that_it_has_compiled():
    run = Run("ab" * 10, gpu(slots=range(2)))
    run.measure(1), run.measure(1)
    while len(run.slots) == 2:
        run.end(min(run.slots))
    kinds = {(d.slot, d.trial % 2) for d in run.decided if isinstance(d, Open)}
    assert kinds == {(0, 0), (1, 1)}
