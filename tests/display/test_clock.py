"""A worker's second counts once."""

import threading
from types import SimpleNamespace

import pytest

from manyfit.system import stopwatch


@pytest.fixture
def wait(monkeypatch):
    now = [0.0]
    stopwatch.take_seconds()
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return lambda seconds: now.append(now.pop() + seconds)


def test_a_second_counts_for_the_innermost_block_and_input_on_any_thread(wait):
    def fetch():
        with stopwatch.spending("input"):
            wait(4)

    with stopwatch.spending("training"):
        wait(1)
        stopwatch.switch_to("compiling")
        wait(2)
        stopwatch.switch_to("training")
        fetch()
        thread = threading.Thread(target=fetch)
        thread.start()
        thread.join()
    wait(100)
    assert stopwatch.take_seconds() == {"training": 1, "compiling": 2, "input": 8}
