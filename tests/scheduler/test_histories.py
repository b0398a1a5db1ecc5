"""The scheduler's promises, through seeded histories in which all that can go wrong does."""

import random
from collections import Counter, deque

from manyfit.scheduler import Device, Scheduler
from manyfit.scheduler import decisions as do
from manyfit.scheduler import events as on

EPOCHS = 4


class Worker:
    def __init__(self, slot, device, room=None):
        self.slot, self.device, self.limit = slot, device, room or device.share or device.memory
        self.orders, self.residents, self.held, self.is_dead = deque(), {}, 0, False


class World:
    """Workers that obey in order, run out of real memory, and fail, die and dawdle at random."""

    def __init__(self, seed, calm=False, one_kind=False):
        self.rng = rng = random.Random(seed)
        self.calm, is_packed = calm, one_kind or rng.random() < 0.5
        self.devices, slots = [], iter(range(99))
        for _ in range(rng.randint(1, 3)):
            own = tuple(next(slots) for _ in range(rng.randint(1, 4)))
            memory = rng.choice([8000, 15000, 15100])
            self.devices.append(Device(own, memory, None if is_packed else memory // len(own)))
        sizes = [rng.choice([500, 1000, 3000, 9000, 14000, 20000]) for _ in range(4)]
        self.kinds = [rng.randrange(4) for _ in range(rng.randint(1, 16))]
        self.sizes = [sizes[kind if rng.random() < 0.9 else 0] for kind in self.kinds]
        if one_kind:
            self.kinds, self.sizes = [0] * 30, [rng.randint(500, 7000)] * 30
        self.shortages = self.most_on_a_device = 0
        self.capacity = 1 if is_packed or calm else rng.randint(1, 3)
        self.scheduler = Scheduler(
            self.kinds,
            self.devices,
            capacity=self.capacity,
            timeout=None if calm else rng.choice([None, 20]),
        )
        self.workers = {s: Worker(s, device) for device in self.devices for s in device.slots}
        self.reports = {slot: deque([on.SlotReady(slot)]) for slot in self.workers}
        self.epochs, self.ends, self.causes, self.now = Counter(), Counter(), {}, 0

    def run(self):
        for _ in range(20000):
            if self.scheduler.is_done:
                break
            self.step()
        return self

    def step(self):
        worker, dice = self.rng.choice(list(self.workers.values())), self.rng.random()
        reports = self.reports[worker.slot]
        self.now += self.rng.random()
        if dice < 0.005 and not self.calm:
            self.die(worker)
        elif dice < 0.006 and not self.calm:
            self.tell(on.DeviceLost(worker.slot))
        elif dice < 0.05:  # As a population does, which has a trial pause.
            self.tell(on.Wanted({self.rng.randrange(len(self.kinds)): self.rng.choice([1, 3])}))
        elif dice < 0.1:
            self.tell(on.Wanted(dict.fromkeys(range(len(self.kinds)))))
        elif dice < 0.5 and worker.orders:
            self.obey(worker, worker.orders.popleft())
        else:
            self.tell(reports.popleft() if reports else on.Tick())

    def die(self, worker):
        if not worker.is_dead:
            worker.is_dead, worker.held = True, 0
            worker.orders.clear()
            worker.residents.clear()
            self.reports[worker.slot].append(on.SlotLost(worker.slot))

    def tell(self, event):
        if isinstance(event, on.Ended) and not self.scheduler.is_stale(event):
            self.ends[event.trial] += 1
        for decision in self.scheduler.handle(event, self.now):
            worker = self.workers[max(decision.slot, 0)]
            match decision:
                case do.Abandon(_, trial, cause):
                    self.ends[trial] += 1
                    self.causes[trial] = cause
                case do.Start(slot, room):
                    assert worker.is_dead
                    self.workers[slot] = Worker(slot, worker.device, room)
                    self.reports[slot].append(on.SlotReady(slot))
                case do.Kill():
                    worker.orders.append(decision)  # A process takes its time to go.
                case do.Open(slot, trial):
                    assert not self.ends[trial]
                    assert self.scheduler.is_usable(slot)
                    worker.orders.append(decision)
                case _:
                    worker.orders.append(decision)
            if worker.is_dead:
                worker.orders.clear()

    def obey(self, worker, order):
        residents, report = worker.residents, self.reports[worker.slot].append
        match order:
            case do.Kill():
                self.die(worker)
            case do.Open(_, trial, attempt):
                assert trial not in residents
                residents[trial] = attempt
                assert len(residents) <= self.capacity
                if worker.device.share is not None:
                    worker.held = worker.limit
                    assert self.held_on(worker.device) <= worker.device.memory
                report(on.Opened(trial, attempt, self.epochs[trial], self.rng.choice("ab")))
            case do.Advance(_, trials, to_epoch):
                for trial in sorted(residents.keys() & set(trials)):
                    self.train(worker, trial, min(to_epoch or EPOCHS, EPOCHS))
            case do.Stop(_, trial) if trial in residents:
                report(on.Ended(trial, residents.pop(trial)))
            case do.Close(_, trial):
                del residents[trial]

    def train(self, worker, trial, to_epoch):
        report, size = self.reports[worker.slot].append, self.sizes[trial]
        if not self.calm and self.rng.random() < 0.05:
            report(on.StickyError(trial, worker.residents.pop(trial)))
            return
        others = self.held_on(worker.device) - worker.held
        if size > min(worker.limit, worker.device.memory - others):
            self.shortages += 1
            report(on.OutOfMemory(trial, worker.residents.pop(trial)))
            return
        worker.held, self.epochs[trial] = max(worker.held, size), to_epoch
        busy = sum(bool(self.workers[slot].residents) for slot in worker.device.slots)
        self.most_on_a_device = max(self.most_on_a_device, busy)
        speed = self.rng.choice([None, 50, 100, 100])
        report(on.Measured(trial, worker.residents[trial], size, worker.held, speed))
        if to_epoch == EPOCHS:
            report(on.Ended(trial, worker.residents.pop(trial)))
        else:
            report(on.Paused(trial, worker.residents[trial], to_epoch))

    def held_on(self, device):
        return sum(self.workers[slot].held for slot in device.slots)


def test_whatever_happens_each_trial_ends_exactly_once_and_limits_never_exceed_a_device():
    for seed in range(400):
        world = World(seed).run()
        assert world.ends == Counter(range(len(world.kinds))), f"seed {seed}"


def test_where_only_memory_is_short_every_trial_that_fits_somewhere_finishes():
    for seed in range(400):
        world = World(seed, calm=True).run()
        largest = max(device.memory for device in world.devices)
        too_large = [trial for trial, size in enumerate(world.sizes) if size > largest]
        assert world.scheduler.is_done, f"seed {seed}"
        assert world.causes.keys() >= set(too_large), f"seed {seed}"
        for trial in world.causes.keys() - too_large:  # It only looked like those.
            assert world.causes[trial] is do.Cause.HOPELESS, f"seed {seed}"
            assert sum(world.kinds[t] == world.kinds[trial] for t in too_large) >= 3


def test_trials_of_a_known_size_are_never_packed_over_budget():
    """A GPU's first trial runs alone and shows that size, so there is no excuse for a shortage."""
    shared = 0
    for seed in range(200):
        world = World(seed, calm=True, one_kind=True).run()
        assert (world.scheduler.is_done, world.shortages) == (True, 0), f"seed {seed}"
        shared += world.most_on_a_device > 1
    assert shared > 50
