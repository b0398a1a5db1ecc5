"""One pipeline for many readers, through real sockets and threads, and without Keras."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from leaks import eventually, nothing_left_behind
from manyfit.training.batches.pipeline import BatchReader, PassRequest, pipelines_for
from manyfit.training.batches.pipeline.dataset_copies import DatasetTemplate
from manyfit.training.batches.pipeline.indexed import KerasDataset
from manyfit.training.batches.pipeline.server import Pipeline
from manyfit.training.batches.pipeline.sources import OneShot, Source
from manyfit.training.batches.pipeline.store import Limits

BATCH_BYTES = 8000
ALL = list(range(40))
#: Room for five batches in memory, and for none or all on disk.
NO_DISK = Limits(memory=5 * BATCH_BYTES, disk=0)
DISK = Limits(memory=5 * BATCH_BYTES)


def batch(number):
    return (np.full(BATCH_BYTES // 8, number, "int64"),)


class Reshuffling:
    """A data set that shuffles in place, so two passes at a time would lose rows."""

    def __init__(self):
        self.order, self.made, self.random = list(ALL), 0, random.Random(0)

    def __iter__(self):
        self.random.shuffle(self.order)
        for number in self.order:
            self.made += 1
            yield batch(number)


@pytest.fixture
def start():
    with nothing_left_behind(), contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Pipeline(*arguments)))


def numbers(batches, count=None):
    return [int(x[-1]) for (x,) in itertools.islice(batches, count)]


def read(reader, count=None, **request):
    return numbers(reader.read(PassRequest(**request)), count)


@pytest.mark.parametrize("limits", [Limits(), DISK])
def test_each_batch_is_made_once_however_far_a_reader_lags(start, limits):
    dataset = Reshuffling()
    pipeline = start(Source(dataset), limits)
    fast, slow = BatchReader(pipeline.client), BatchReader(pipeline.client)
    passes = [read(fast, pass_number=n) for n in range(3)]
    assert pipeline.passes.store.memory < limits.memory + 2 * BATCH_BYTES
    assert [read(slow, pass_number=n) for n in range(3)] == passes
    assert [sorted(each) for each in passes] == [ALL] * 3
    assert passes[0] != passes[1] != passes[2]
    assert dataset.made == 3 * len(ALL)


def test_the_first_pass_is_kept_for_a_worker_that_is_still_starting(start):
    pipeline = start(Source(Reshuffling()), DISK, 2)
    assert read(BatchReader(pipeline.client)) == read(BatchReader(pipeline.client))


def epochs(reader, count, **request):
    """Read passes as a trial does, and leave."""
    with contextlib.ExitStack() as stack:
        stack.callback(reader.disconnect)
        return [read(reader, pass_number=number, **request) for number in range(count)]


@pytest.mark.parametrize("limits", [Limits(), DISK])
def test_trials_that_start_one_after_another_get_the_same_passes(start, limits):
    dataset = Reshuffling()
    client = start(Source(dataset), limits, 3).client
    first, second, third = (epochs(BatchReader(client), count) for count in (3, 4, 4))
    assert first == second[:3] != [first[0]] * 3
    assert second == third
    assert dataset.made == 4 * len(ALL)


def test_a_trial_that_starts_in_a_later_epoch_gets_that_epochs_pass(start):
    client = start(Source(Reshuffling()), DISK, 2).client
    assert epochs(BatchReader(client), 3)[2] == read(BatchReader(client), pass_number=2)


def test_the_earliest_passes_are_kept_when_not_all_fit(start):
    limits = Limits(50 * BATCH_BYTES, 90 * BATCH_BYTES)
    client = start(Source(Reshuffling()), limits, 3).client
    first, *others = (epochs(BatchReader(client), 6) for _ in range(3))
    for other in others:
        assert other[:2] == first[:2]
        assert other[5] != first[5]
        assert [sorted(each) for each in other] == [ALL] * 6


def test_trials_in_different_epochs_share_the_passes_that_cannot_be_kept(start):
    dataset = Reshuffling()
    client = start(Source(dataset), Limits(100 * BATCH_BYTES, 0), 9).client
    readers = {0: BatchReader(client), 5: BatchReader(client), 10: BatchReader(client)}
    seen = {begins: [] for begins in readers}
    for now in range(30):
        for begins, reader in readers.items():
            if now >= begins:
                seen[begins].append(tuple(read(reader, pass_number=now - begins)))
    assert all(len(set(each)) == len(each) for each in seen.values())
    assert dataset.made <= 40 * len(ALL)  # They read 75 passes.


def test_a_pass_that_proves_too_long_to_keep_is_the_last_to_go_to_disk(start):
    pipeline = start(Source(Reshuffling()), Limits(10 * BATCH_BYTES, 10 * BATCH_BYTES), 2)
    reader = BatchReader(pipeline.client)
    assert sorted(read(reader)) == ALL
    assert {pipeline.passes.store.disk for _ in reader.read(PassRequest(pass_number=1))} == {0}


def test_nothing_goes_to_disk_for_trials_that_have_left_or_will_never_come(start):
    pipeline = start(Source(Reshuffling()), DISK, 4)
    pipeline.client.excuse(2)
    BatchReader(pipeline.client).disconnect()
    readers = pipeline.passes._claims.readers
    assert eventually(lambda: not any(each.is_training for each in readers.values()))
    batches = BatchReader(pipeline.client).read(PassRequest())
    assert {pipeline.passes.store.disk for _ in batches} == {0}


def test_a_pass_that_nobody_else_will_read_never_goes_to_disk(start):
    pipeline = start(Source(Reshuffling()), DISK)
    reader = BatchReader(pipeline.client)
    requests = [PassRequest(pass_number=n) for n in range(2)]
    assert {pipeline.passes.store.disk for each in requests for _ in reader.read(each)} == {0}


def test_it_works_ahead_but_not_far(start):
    made = []
    pipeline = start(OneShot(made.append(n) or batch(n) for n in itertools.count()))
    batches = BatchReader(pipeline.client).read(PassRequest(steps=10))
    assert numbers(batches, 30) == list(range(30))
    assert eventually(lambda: len(made) >= 50)
    assert not eventually(lambda: len(made) > 60, within=0.1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "limits", [NO_DISK, Limits(5 * BATCH_BYTES, 20 * BATCH_BYTES), DISK], ids=["0", "20", "all"]
)
def test_readers_that_come_lag_and_go_at_random_get_whole_passes(start, limits, seed):
    pipeline = start(Source(Reshuffling()), limits)
    store = pipeline.passes.store

    def train(number):
        chance = random.Random(f"{seed} {number}")
        reader, pace = BatchReader(pipeline.client), chance.choice([0, 0.001])
        read(reader, chance.randrange(1, 30))  # As one that is stopped half-way.
        for epoch in range(chance.randrange(1, 4)):
            seen = []
            for each in reader.read(PassRequest(pass_number=epoch)):
                seen += numbers([each])
                assert store.memory < limits.memory + 10 * BATCH_BYTES
                assert store.disk <= limits.disk
                time.sleep(pace)
            assert sorted(seen) == ALL
        reader.disconnect()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(train, range(7)))


def test_a_latecomer_does_not_wait_for_a_reader_that_has_stopped(start):
    pipeline = start(Source(Reshuffling()), DISK)
    stopped = BatchReader(pipeline.client).read(PassRequest())
    seen = numbers(stopped, 20)
    assert sorted(read(BatchReader(pipeline.client))) == ALL
    assert sorted(seen + numbers(stopped)) == ALL


def test_without_room_a_reader_that_has_stopped_is_given_up_and_told(start):
    pipeline = start(Source(Reshuffling()), dataclasses.replace(NO_DISK, stall_timeout=0.2))
    stopped = BatchReader(pipeline.client).read(PassRequest())
    next(stopped)
    assert sorted(read(BatchReader(pipeline.client))) == ALL
    with pytest.raises(RuntimeError, match=r"read no batch for 0\.2 s while others waited"):
        numbers(stopped)


READ_AND_HANG = """
import pickle, sys, time
from manyfit.training.batches.pipeline import PassRequest, BatchReader
batches = BatchReader(pickle.load(sys.stdin.buffer)).read(PassRequest())
print(len(next(batches)), flush=True)
time.sleep(100)
"""


def test_a_reader_that_is_killed_holds_up_nobody(start):
    pipeline = start(Source(Reshuffling()), NO_DISK)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", READ_AND_HANG], **pipes) as victim:
        try:
            victim.stdin.write(pickle.dumps(pipeline.client))
            victim.stdin.flush()
            assert victim.stdout.readline().strip() == b"1"
            survivor = BatchReader(pipeline.client).read(PassRequest())
            seen = numbers(survivor, 1)
        finally:
            victim.kill()
    assert sorted(seen + numbers(survivor)) == ALL


@pytest.mark.parametrize("error", [KeyError("no such file"), SystemExit("no such file")])
def test_the_data_sets_error_reaches_every_reader_after_the_good_batches(start, error):
    def failing():
        yield from map(batch, range(3))
        raise error

    pipeline = start(OneShot(failing()))
    for _ in range(2):
        batches = BatchReader(pipeline.client).read(PassRequest())
        assert numbers(batches, 3) == [0, 1, 2]
        with pytest.raises(type(error), match="no such file") as caught:
            next(batches)
        assert "in failing" in str(caught.value.__cause__)


def test_a_generator_that_fills_one_array_again_is_kept_for_every_reader(start):
    def refilling():
        (array,) = batch(0)
        for array[:] in ALL:
            yield (array,)

    pipeline = start(OneShot(refilling()), DISK)
    first = BatchReader(pipeline.client)
    assert read(first) == read(first) == read(BatchReader(pipeline.client)) == ALL


def test_a_generator_that_is_too_long_to_keep_is_refused_to_a_latecomer(start):
    pipeline = start(OneShot(map(batch, ALL)), NO_DISK)
    assert read(BatchReader(pipeline.client)) == ALL
    with pytest.raises(RuntimeError, match=r"runs only once.*Pass the function"):
        read(BatchReader(pipeline.client))


class Counting:
    """Acts as a `PyDataset`. Each batch tells its number, and the epochs that have ended."""

    def __init__(self, **settings):
        self.ended, self.lock = np.zeros(2**18, "int64"), threading.Lock()
        vars(self).update(settings)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return batch(10 * self.ended[0] + index)

    def on_epoch_end(self):
        self.ended += 1


@pytest.mark.parametrize("workers", [1, 3])
def test_each_reader_gets_the_epoch_that_it_is_in_itself(start, workers):
    dataset = Counting(workers=workers)
    pipeline = start(KerasDataset(dataset), Limits(memory=0, disk=0))
    early, late = BatchReader(pipeline.client), BatchReader(pipeline.client)
    assert read(early, hooks="b") == [0, 1, 2]
    assert read(early, hooks="bebeb") == [20, 21, 22]
    assert read(late, hooks="beb") == [10, 11, 12]
    assert read(late, hooks="beb", steps=2) == [10, 11, 22]
    assert not dataset.ended.any()


class Sequence(Counting):
    """Has the name of Keras's class. Its batches are views, and it counts them as a seed would."""

    def __getitem__(self, index):
        self.ended[1] += 1
        return (self.ended[:2],)

    def on_epoch_end(self):
        self.ended[0] += 1


def test_an_epoch_goes_on_with_the_copy_of_the_last_and_so_augments_afresh():
    source = KerasDataset(Sequence())
    for epoch in range(3):
        # More passes than idle copies are kept. Like Keras, none asks what follows the last batch.
        requests = [PassRequest(seed=seed, hooks="be" * epoch + "b") for seed in range(6)]
        passes = [source.batches(request) for request in requests]
        for count in range(3 * epoch + 1, 3 * epoch + 4):
            assert [next(each)[0].tolist() for each in passes] == [[epoch, count]] * 6


def test_training_and_validation_data_take_turns_at_the_file_that_both_read():
    file, overlaps = threading.Lock(), []

    def fetch(self, index):
        overlaps.append(file.locked())
        with file:
            time.sleep(0.005)
        return batch(index)

    members = {"__module__": "keras", "__len__": lambda self: 3, "__getitem__": fetch}
    dataset = type("PyDataset", (), members)
    both = {"x": dataset(), "validation_data": dataset()}
    with (
        pipelines_for(both, None, [{"batch_size": None}], 1) as clients,
        ThreadPoolExecutor(2) as two,
    ):
        assert list(two.map(read, map(BatchReader, clients.values()))) == [[0, 1, 2]] * 2
    assert not any(overlaps)


def test_batches_are_shuffled_by_the_seed_and_the_pass_number_alone(start):
    orders = []
    for _ in range(2):
        reader = BatchReader(start(KerasDataset(Counting())).client)
        orders.append([read(reader, seed=7, pass_number=pass_number) for pass_number in range(4)])
    assert orders[0] == orders[1] != [orders[0][0]] * 4
    assert all(sorted(order) == [0, 1, 2] for order in orders[0])


def test_a_copy_has_its_own_state_and_shares_what_cannot_be_copied():
    dataset = Counting(inner=Counting(order=[1, 2]), generator=np.random.default_rng(0))
    dataset.first_row = lambda: dataset.inner.order[0]
    dataset.load = functools.cache(dataset.__getitem__)
    template = DatasetTemplate(dataset)
    first, second = template.copy(), template.copy()
    first.inner.order.reverse()
    first.inner.on_epoch_end()
    assert (second.inner.order, second.inner.ended[0]) == ([1, 2], 0)
    assert first.generator.random() == second.generator.random()
    assert (first.first_row(), second.first_row()) == (2, 1)
    assert (first.inner.lock, first.load) == (dataset.inner.lock, dataset.load)


def test_a_reader_without_the_secret_is_refused(start):
    client = start(Source(Reshuffling())).client
    guess = dataclasses.replace(client.endpoint, secret=bytes(32))
    with pytest.raises(RuntimeError, match="cannot reach"):
        BatchReader(dataclasses.replace(client, endpoint=guess))
    assert sorted(read(BatchReader(client))) == ALL


def test_closing_ends_its_threads_files_and_readers():
    with nothing_left_behind():
        pipeline = Pipeline(Source(Reshuffling()), DISK)
        waiting, batches = (
            BatchReader(pipeline.client),
            BatchReader(pipeline.client).read(PassRequest()),
        )
        numbers(batches, 20)
        assert pipeline.passes.store.disk > 0
        pipeline.close()
        assert (pipeline.passes.store.memory, pipeline.passes.store.disk) == (0, 0)
        with pytest.raises(RuntimeError, match=r"cannot reach|has ended"):
            numbers(batches)
        waiting.disconnect()
        del batches
