"""A worker's second counts once."""

import threading

from manyfit.system.stopwatch import Stopwatch


def test_a_second_counts_for_the_innermost_block_and_input_on_any_thread():
    waits = []
    stopwatch, wait = Stopwatch(clock=lambda: sum(waits)), waits.append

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
