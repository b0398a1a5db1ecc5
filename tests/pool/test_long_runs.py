"""Memory, descriptors and threads stay flat, and a worker whose memory does not is replaced."""

import gc
import os
import sys
import threading

import numpy as np
import psutil
import pytest

import manyfit
from leaks import eventually
from manyfit.system.process.usage import private_memory

MIB = 2**20


def holdings():
    gc.collect()
    descriptors = 0 if sys.platform == "win32" else psutil.Process().num_fds()
    return np.array([private_memory() / MIB, descriptors, threading.active_count()])


def assert_flat(before, after, mib):
    memory, descriptors, threads = after - before
    assert memory < mib
    assert (descriptors, threads) == (0, 0)


@pytest.mark.soak
def test_ten_thousand_tasks_leave_caller_and_worker_flat(lone):
    shared = manyfit.share(np.arange(1000))

    def task(n, payload, array):
        if n % 10 == 0:
            raise ValueError(payload)
        return payload

    def run(count):
        for start in range(0, count, 100):
            futures = [lone.submit(task, start + n, bytes(4096), shared) for n in range(100)]
            assert sum(future.exception() is None for future in futures) == 90
        return lone.apply(os.getpid), holdings(), lone.apply(holdings)

    worker, caller_before, worker_before = run(500)
    same_worker, caller_after, worker_after = run(10_000)
    assert same_worker == worker
    # Keeping each payload would cost 39 MiB.
    assert_flat(caller_before, caller_after, mib=4)
    assert_flat(worker_before, worker_after, mib=4)


@pytest.mark.soak
def test_a_hundred_pools_leave_the_caller_flat():
    def run(count):
        for n in range(count):
            with manyfit.Pool(1) as pool:
                assert list(pool.imap(len, [bytes(MIB)])) == [MIB]
                if n % 2:
                    pool.close()
                    pool.join()
        return holdings()

    # Keeping each payload would cost 100 MiB. The allocator keeps a few, in its threads' arenas.
    assert_flat(run(4), run(100), mib=20)


@pytest.mark.every_backend
@pytest.mark.soak
def test_two_hundred_models_leave_a_worker_flat_and_do_not_affect_each_other(lone):
    def build(seed):
        import keras

        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(1024)])
        output = model(np.ones((1, 256), "float32"))
        return model.layers[0].name, keras.ops.convert_to_numpy(output).sum(), os.getpid()

    first = lone.map(build, range(10))
    before = lone.apply(holdings)
    later = lone.map(build, [*range(10)] * 20)
    assert later == first * 20
    assert {name for name, _, _ in later} == {"dense"}
    # Keeping each model would cost 200 MiB.
    assert_flat(before, lone.apply(holdings), mib=30)


def hoard(mib):
    vars(sys).setdefault("hoard", []).append(b"x" * (mib * MIB))
    return os.getpid()


def test_a_worker_that_has_grown_is_replaced_between_tasks(lone):
    workers = [lone.apply(hoard, [mib]) for mib in (0, 300, 300, 0)]
    assert workers[0] == workers[1] == workers[2] != workers[3]


def test_an_initializers_data_shared_arrays_and_large_results_are_no_growth():
    shared = manyfit.share(np.ones(100 * MIB, np.uint8))
    with manyfit.Pool(1, hoard, [100]) as pool:
        worker = pool.apply(os.getpid)
        pool.apply(hoard, [448])  # Any 100 MiB that counted would now pass the limit of 512.
        assert pool.apply(np.count_nonzero, [shared]) == 100 * MIB
        assert len(pool.apply(lambda: b"x" * (100 * MIB))) == 100 * MIB
        assert pool.apply(os.getpid) == worker


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_worker_lets_go_of_its_last_tasks_arrays(lone):
    x = np.ones(MIB)

    def recursive(n):
        return recursive(n - 1) if n else (os.getpid(), x.sum())

    worker, total = lone.apply(recursive, [1])
    assert total == MIB
    mapped = psutil.Process(worker).memory_maps
    assert eventually(lambda: not any("memfd:" in region.path for region in mapped()))
