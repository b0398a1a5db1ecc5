"""Sessions, which `fit` is built on."""

import os
import queue
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest

import manyfit
from leaks import stretched
from manyfit.devices import plan
from manyfit.pool import PoolSlots, SessionEnded, pool_on


@pytest.fixture
def inbox():
    return queue.Queue()


def echo(port):
    while (message := port.receive()) is not None:
        port.send(message)


def hold(port):
    port.send("holding")
    time.sleep(600)


def test_messages_arrive_in_order_and_then_the_end(inbox):
    with pool_on(plan(1, "cpu")) as pool:
        session = PoolSlots(pool).open_session(0, echo, inbox.put)
        for message in (1, "two", [3], None, "crosses the end"):
            session.send(message)
        assert [inbox.get(timeout=30) for _ in range(4)] == [1, "two", [3], SessionEnded(None)]
        session.send("too late")
        assert pool.apply(abs, [-1]) == 1
    assert inbox.empty()


def test_large_messages_that_cross_do_not_deadlock(lone, inbox):
    session = PoolSlots(lone).open_session(0, echo, inbox.put)
    for n in range(4):
        session.send((bytes([n]) * 2**23, np.full(2**18, n)))
    for n in range(4):
        blob, array = inbox.get(timeout=30)
        assert (blob.count(n), array.sum()) == (2**23, n * 2**18)


def test_poll_tells_whether_a_message_waits(lone, inbox):
    def serve(port):
        port.send(port.poll())
        while not port.poll():
            time.sleep(0.001)
        port.send((port.receive(), port.poll()))

    session = PoolSlots(lone).open_session(0, serve, inbox.put)
    assert inbox.get(timeout=30) is False
    session.send("stop")
    assert inbox.get(timeout=30) == ("stop", False)


def test_a_session_gets_the_worker_of_its_slot(pool, inbox):
    def worker_of(slot):
        PoolSlots(pool).open_session(slot, lambda port: port.send(os.getpid()), inbox.put)
        pid = inbox.get(timeout=30)
        assert inbox.get(timeout=30) == SessionEnded(None)
        return pid

    assert worker_of(0) == worker_of(0) != worker_of(1) == worker_of(1)


def test_an_error_ends_it(lone, inbox):
    PoolSlots(lone).open_session(0, lambda port: 1 / 0, inbox.put)
    assert isinstance(inbox.get(timeout=30).error, ZeroDivisionError)


def test_abort_drops_one_that_waits_and_kills_one_that_runs(lone, inbox):
    running = PoolSlots(lone).open_session(0, hold, inbox.put)
    waiting = PoolSlots(lone).open_session(0, hold, inbox.put)
    assert inbox.get(timeout=30) == "holding"
    waiting.abort()
    assert isinstance(inbox.get(timeout=stretched(2)).error, CancelledError)
    running.abort()
    assert isinstance(inbox.get(timeout=stretched(2)).error, manyfit.WorkerDied)
    worker = lone.apply(os.getpid)
    running.abort()
    assert lone.apply(os.getpid) == worker
    assert inbox.empty()


def test_terminate_ends_each_exactly_once(lone, inbox):
    for _ in range(2):
        PoolSlots(lone).open_session(0, hold, inbox.put)
    assert inbox.get(timeout=30) == "holding"
    lone.terminate()
    assert ["terminated" in str(ended.error) for ended in inbox.queue] == [True, True]
