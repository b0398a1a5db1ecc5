"""Where `multiprocessing.Pool` hangs, or has nothing to offer."""

import concurrent.futures
import itertools
import multiprocessing
import os
import queue
import sys
import threading
import time

import numpy as np
import pool_tasks as tasks
import pytest

import manyfit
from leaks import eventually, is_running
from manyfit.pool.calls import serialize_chunk
from manyfit.serialization import serialize


@pytest.mark.parametrize("method", ["map", "map_async", "imap", "imap_unordered"])
@pytest.mark.parametrize("others", [[[3, 4]], [np.arange(2)], [range(2), "ab"], [iter([1])]])
def test_a_pathos_style_call_is_pointed_to_starmap(lone, method, others):
    with pytest.raises(TypeError, match=r"pool\.starmap\(f, zip\(a, b\)\)"):
        getattr(lone, method)(pow, [1, 2], *others)


def test_a_chunksize_of_zero_is_refused_rather_than_giving_nones(lone):
    with pytest.raises(ValueError, match="Chunksize"):
        lone.map(abs, [1], 0)
    assert lone.map(abs, [-1], np.int64(1)) == [1]


def test_an_unknown_cluster_is_refused():
    with pytest.raises(ValueError, match='"ray", "mpi" or None'):
        manyfit.Pool(cluster="dask")


def test_futures_work_with_wait_and_as_completed(pool, tmp_path):
    slow = pool.submit(tasks.wait_for, path=tmp_path / "go")
    failing = pool.submit(tasks.refuse_three, 3)
    first = concurrent.futures.wait([slow, failing], return_when="FIRST_EXCEPTION")
    assert first == ({failing}, {slow})
    assert isinstance(failing.exception(), KeyError)
    with pytest.raises(concurrent.futures.TimeoutError):
        slow.result(0.01)
    completed = concurrent.futures.as_completed([slow, failing])
    assert next(completed) is failing
    (tmp_path / "go").touch()
    assert next(completed).result() == "go"


def test_a_future_can_be_cancelled_until_it_runs(lone, tmp_path):
    running = lone.submit(tasks.wait_for, tmp_path / "go")
    waiting = lone.submit(tasks.touch, tmp_path / "ran")
    assert eventually(running.running)
    assert (running.cancel(), waiting.cancel(), waiting.cancel()) == (False, True, True)
    assert concurrent.futures.wait([waiting], timeout=0).done == {waiting}
    (tmp_path / "go").touch()
    assert lone.submit(tasks.describe, fn=1).result() == ((), {"fn": 1})
    assert not (tmp_path / "ran").exists()


def test_a_futures_callback_may_wait_for_another_task(lone, tmp_path):
    answers = queue.Queue()
    future = lone.submit(tasks.wait_for, tmp_path / "go")
    future.add_done_callback(lambda _: answers.put(lone.submit(abs, -1).result()))
    (tmp_path / "go").touch()
    assert answers.get(timeout=30) == 1


def test_a_callback_that_raises_is_logged_and_harms_nothing(lone, caplog):
    assert lone.apply_async(abs, [-1], callback=lambda _: 1 / 0).get(30) == 1
    assert "ZeroDivisionError" in caplog.text
    assert lone.apply(abs, [-2]) == 2


def test_a_callback_may_terminate_the_pool(pool):
    sleeper = pool.apply_async(time.sleep, [600])
    pool.apply_async(abs, [1], callback=lambda _: pool.terminate())
    with pytest.raises(RuntimeError, match="terminated"):
        sleeper.get(30)


def test_terminate_ends_every_wait_with_an_error(lone):
    never = threading.Event()
    waits = [
        lone.apply_async(time.sleep, [600]).get,
        lone.map_async(time.sleep, [600] * 9).get,
        lone.submit(time.sleep, 600).result,
        lone.imap(time.sleep, itertools.repeat(600)).next,
        lone.imap(abs, iter(never.wait, True)).next,
    ]
    lone.terminate()
    for wait in waits:
        with pytest.raises(RuntimeError, match=r"terminated before this task finished.*`with`"):
            wait(10)
    never.set()


def test_imap_reads_an_endless_iterable_only_so_far_ahead(lone):
    numbers = itertools.count()
    results = lone.imap(abs, numbers)
    assert next(results) == 0
    for _ in range(200):  # Time enough for as many tasks of the imap.
        lone.apply(abs, [1])
    assert next(numbers) < 50


def test_an_abandoned_endless_imap_keeps_neither_a_thread_nor_its_pool():
    pool = manyfit.Pool(1)
    worker = pool.apply(os.getpid)
    assert next(pool.imap(abs, itertools.count())) == 0
    assert eventually(lambda: "manyfit-imap" not in [t.name for t in threading.enumerate()])
    del pool
    assert eventually(lambda: not is_running(worker))


def test_close_takes_up_an_abandoned_imap_again(lone, tmp_path):
    next(lone.imap(tasks.touch, (tmp_path / str(n) for n in range(100))))
    assert eventually(lambda: "manyfit-imap" not in [t.name for t in threading.enumerate()])
    lone.close()
    lone.join()
    assert len(list(tmp_path.iterdir())) == 100


def test_imap_sends_each_item_as_it_was_yielded(lone):
    def refilled():
        buffer = np.empty(2**18)
        for value in range(5):
            buffer[:] = value
            yield buffer

    assert list(lone.imap(np.max, refilled())) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("length", "count"), [(4, 8), (2**18, 70)])
def test_the_items_of_a_chunk_do_not_see_each_others_writes(lone, length, count):
    argument, captured = np.zeros(length), np.zeros(length)

    def bump(x):
        x[0] += 1
        captured[0] += 1
        return x[0], captured[0]

    assert lone.map(bump, [argument] * count, chunksize=count) == [(1, 1)] * count


@pytest.mark.filterwarnings("error")
def test_the_items_of_a_long_chunk_do_not_see_each_others_writes_to_small_arrays(lone):
    class Holder:
        def __init__(self):
            self.x = np.asfortranarray(np.full((2, 3), 255.0))

        def scale(self, n):
            self.x /= 255 if n % 3 else 1
            return self.x

    def scale(options, n):
        options["x"] /= 255 if n % 3 else 1
        return options["x"]

    expected = [np.full((2, 3), 1 if n % 3 else 255) for n in range(70)]
    np.testing.assert_equal(lone.map(Holder().scale, range(70), chunksize=70), expected)
    first, second = Holder().x, Holder().x
    calls = [({"x": first if n < 30 else second}, n) for n in range(70)]
    np.testing.assert_equal(lone.starmap(scale, calls, chunksize=70), expected)


def test_an_argument_that_all_items_have_is_serialized_once_and_still_copied_for_each(lone):
    def append(common, n):
        common.append(n)
        return common[1:]

    common = [bytes(2**20)]
    calls = [(common, n) for n in range(50)]
    payloads = serialize_chunk(serialize(append), calls).payloads
    assert sum(payload.size for payload in payloads) < 2 * 2**20
    assert lone.starmap(append, calls, chunksize=50) == [[n] for n in range(50)]


def test_a_function_that_holds_much_by_value_is_not_unpickled_for_every_item(lone):
    large, table, seen = np.zeros(2**18), bytes(2**23), []

    def count(_):
        seen.append((len(large), len(table)))
        return len(seen)

    assert lone.map(count, range(200), chunksize=200) == list(range(1, 201))


def test_more_shared_arrays_than_one_message_can_carry_arrive(lone):
    arrays = [manyfit.share(np.full(3, n)) for n in range(260)]
    assert lone.apply(lambda arrays: [x[0] for x in arrays], [arrays]) == list(range(260))


def test_threads_may_share_a_pool(pool):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: pool.map(tasks.square, range(n)), range(40))
        assert list(results) == [[x * x for x in range(n)] for n in range(40)]


def test_workers_outlive_the_thread_that_made_the_pool():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        pool = thread.submit(manyfit.Pool, 1).result()
        worker = pool.apply(os.getpid)
    with pool:
        assert pool.apply(os.getpid) == worker


def test_workers_are_numbered_as_in_multiprocessing():
    def identity(_):
        process = multiprocessing.current_process()
        return process.name, process._identity

    with manyfit.Pool(1, maxtasksperchild=1) as pool:
        assert pool.map(identity, "ab") == [("PoolWorker-1", (1,)), ("PoolWorker-2", (2,))]


def test_a_closed_pools_workers_run_their_exit_handlers(tmp_path):
    def log_to(path):
        import atexit

        atexit.register(tasks.touch, path)

    pool = manyfit.Pool(1, log_to, [tmp_path / "written"])
    pool.close()
    pool.join()
    assert (tmp_path / "written").exists()


def test_a_worker_imports_no_more_than_it_needs(lone):
    loaded = lone.apply(eval, ["list(__import__('sys').modules)"])
    assert not {"numpy", "psutil", "rich", "pynvml", "keras"} & set(loaded)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_fork_of_the_caller_neither_uses_nor_ends_its_pool(run_script):
    script = """
        import os, sys, manyfit
        pool = manyfit.Pool(1)
        worker = pool.apply(os.getpid)
        if os.fork() == 0:
            try:
                pool.apply(os.getpid)
            except ValueError as error:
                print(error)
            sys.exit()
        os.wait()
        print(pool.apply(os.getpid) == worker)
    """
    assert run_script(script).splitlines() == [
        "This pool belongs to the process that made it. Make a new one here.",
        "True",
    ]


def test_an_array_that_a_long_chunk_fills_on_first_use_agrees_with_its_flag(pool):
    class Squares:
        def __init__(self):
            self.table, self.is_filled = np.zeros(200), False

        def of(self, n):
            if not self.is_filled:
                self.table[:], self.is_filled = np.arange(200) ** 2, True
            return self.table[n]

    squares, wanted = Squares(), [n * n for n in range(200)]
    assert pool.map(squares.of, range(200), chunksize=100) == wanted
    assert pool.starmap(Squares.of, [(squares, n) for n in range(200)], chunksize=100) == wanted
