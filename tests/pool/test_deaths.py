"""A worker may die in any way at any moment: only the task that it held fails."""

import faulthandler
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial

import pool_tasks as tasks
import psutil
import pytest

import manyfit
from leaks import eventually, is_running, stretched

WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX signals")


def die(way):
    match way:
        case "exception":
            raise KeyError("no")
        case "sys.exit":
            sys.exit(3)
        case "os._exit":
            os._exit(0)
        case "kill":
            psutil.Process().kill()
        case "segfault":
            faulthandler._read_null() if WINDOWS else faulthandler._sigsegv()
        case "abort":
            os.abort()
    time.sleep(600)


DIAGNOSES = {
    "sys.exit": r"exited with code 3.*\nIt called sys\.exit\(3\)",
    "os._exit": r"exited with code 0.*\n.*os\._exit",
    "kill": "SIGTERM" if WINDOWS else r"SIGKILL.*\nIt held up to 0\.\d\d GB.*out of memory",
    "segfault": r"(?s)SIGSEGV.*crash in native code.*test_deaths\.py.* in die",
    "abort": r"(?s)(SIGABRT|code 3).*Aborted",
}


class WhenDeserialized:
    def __init__(self, way):
        self.way = way

    def __reduce__(self):
        return die, (self.way,)


class WhenSerialized(WhenDeserialized):
    def __reduce__(self):
        die(self.way)


MOMENTS = {
    "deserializing the task": lambda way: (id, WhenDeserialized(way)),
    "running": lambda way: (die, way),
    "serializing the result": lambda way: (WhenSerialized, way),
}


def occupy(pool, path):
    """Hold one worker until `path` exists."""
    future = pool.submit(tasks.wait_for, path)
    assert eventually(future.running), future.exception(0)
    return future


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("way", DIAGNOSES)
def test_a_death_fails_its_own_task_at_once_and_the_worker_is_replaced(pool, tmp_path, way, moment):
    bystander = occupy(pool, tmp_path / "go")
    victim = pool.apply(lambda: psutil.Process().pid)  # Its imports are not on the clock.
    doomed = pool.submit(*MOMENTS[moment](way))
    queued = pool.submit(os.getpid)
    with pytest.raises(manyfit.WorkerDied, match=DIAGNOSES[way]):
        doomed.result(timeout=stretched(2))
    assert queued.result(30) != victim
    (tmp_path / "go").touch()
    assert bystander.result(30) == "go"


@pytest.mark.parametrize(
    "call",
    [
        pytest.param((id, WhenSerialized("exception")), id="serializing the task"),
        *(pytest.param(call("exception"), id=moment) for moment, call in MOMENTS.items()),
        pytest.param((WhenDeserialized, "exception"), id="deserializing the result"),
    ],
)
def test_an_exception_at_any_moment_fails_its_own_task_and_spares_the_worker(lone, call):
    worker = lone.apply(os.getpid)
    error = lone.submit(*call).exception(30)
    assert "KeyError: 'no'" in "".join(traceback.format_exception(error))
    assert lone.apply(os.getpid) == worker


@posix_only
def test_a_death_by_a_signal_that_the_caller_may_handle_says_so(lone):
    with pytest.raises(manyfit.WorkerDied, match=r"SIGALRM.*\n.*lack the caller's signal handlers"):
        lone.apply(signal.raise_signal, [signal.SIGALRM])


def test_a_crash_says_where_however_many_extension_modules_there_are(lone):
    def crash():
        for n in range(300):
            sys.modules[f"one_of_a_frameworks_modules_{n}"] = sys.modules["_struct"]
        die("segfault")

    with pytest.raises(manyfit.WorkerDied, match=DIAGNOSES["segfault"]):
        lone.apply(crash)


def test_a_result_that_exits_when_deserialized_does_not_end_the_caller(lone):
    with pytest.raises(RuntimeError, match="SystemExit"):
        lone.apply(WhenDeserialized, ["sys.exit"])
    assert lone.apply(abs, [-1]) == 1


@pytest.mark.parametrize(
    ("chunksize", "common"), [(1, b""), (4, b""), (4, bytes(2**17)), (70, b"")], ids=lambda _: ""
)
def test_a_map_raises_a_death_at_once_and_runs_every_other_item_once(
    pool, tmp_path, chunksize, common
):
    def train(n, common):
        with open(tmp_path / f"{os.getpid()}.log", "a") as log:
            print(n, file=log)
        if n == 1:
            die("kill")
        if n > 1:
            tasks.wait_for(tmp_path / "go")

    count, errors = 3 * chunksize, []
    calls = [(n, common) for n in range(count)]
    result = pool.starmap_async(train, calls, chunksize, errors.append, errors.append)
    with pytest.raises(manyfit.WorkerDied, match=r"worker for train\(\) of item 1 \(on cpu\)"):
        result.get(30)  # The others cannot end before it has.
    (tmp_path / "go").touch()
    pool.close()
    pool.join()
    runs = [int(n) for log in tmp_path.glob("*.log") for n in log.read_text().split()]
    assert (sorted(runs), len(errors)) == (list(range(count)), 1)


def test_a_death_in_a_map_keeps_an_earlier_error_and_a_later_death_is_logged(lone, caplog):
    with pytest.raises(manyfit.WorkerDied, match="item 1") as raised:
        lone.map(die, ["exception", "kill", "os._exit"], 1)
    assert isinstance(raised.value.__context__, KeyError)
    assert eventually(lambda: "item 2" in caplog.text)


def test_a_chunk_whose_every_item_kills_is_given_up(lone):
    results = lone.imap(die, ["os._exit"] * 1000, 1000)
    for last_words in ("item 0", "item 1", r"(?s)item 2.*items 3 to 999 did not run"):
        with pytest.raises(manyfit.WorkerDied, match=last_words):
            next(results)
    assert list(results) == []


@pytest.mark.parametrize(("chunksize", "before"), [(1, [1]), (3, [])])
def test_imap_goes_on_after_a_death(pool, chunksize, before):
    results = pool.imap(lambda n: n or die("kill"), [1, 0, 2, 3], chunksize)
    assert [next(results) for _ in before] == before
    with pytest.raises(manyfit.WorkerDied, match="item 1"):
        next(results)
    assert list(results) == [2, 3]


def break_the_link(method):
    """Make this worker die half-way through the next large message that it reads or writes."""
    from manyfit.system.process import link

    kind = link.NativeLink
    transfer = getattr(kind, method)

    def half(self, buffer):
        if len(buffer) < 2**22:
            return transfer(self, buffer)
        transfer(self, buffer[: len(buffer) // 2])
        return die("kill")

    setattr(kind, method, half)


def test_a_death_half_way_through_sending_a_result_fails_that_task(lone):
    lone.apply(break_the_link, ["write"])
    with pytest.raises(manyfit.WorkerDied):
        lone.submit(bytes, 2**24).result(stretched(2))
    assert len(lone.apply(bytes, [2**24])) == 2**24


def test_a_task_whose_worker_died_reading_it_has_not_run_and_goes_to_the_next(lone):
    lone.apply(break_the_link, ["read_into"])
    assert lone.submit(len, bytes(2**24)).result(30) == 2**24


def test_a_task_that_kills_every_worker_that_reads_it_fails():
    with manyfit.Pool(1, break_the_link, ["read_into"]) as pool:
        with pytest.raises(manyfit.WorkerDied, match="while reading it"):
            pool.apply(len, [bytes(2**24)])
        assert pool.apply(len, [b"small"]) == 5


def test_workers_that_die_idle_cost_no_task(pool, tmp_path):
    held = occupy(pool, tmp_path / "go")
    workers = {pool.apply(os.getpid)}
    (tmp_path / "go").touch()
    held.result()
    assert eventually(lambda: workers.update(pool.map(tasks.pid, range(8))) or len(workers) == 2)
    for worker in workers:
        (process := psutil.Process(worker)).kill()
        if sys.platform == "win32":  # There it has an exit code before it has ended.
            process.wait(10)
    assert eventually(lambda: not any(map(is_running, workers)))
    assert pool.map(tasks.square, range(4)) == [0, 1, 4, 9]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether it was read")
def test_a_task_sent_to_a_worker_that_dies_before_reading_it_goes_to_the_next(lone):
    worker = psutil.Process(lone.apply(os.getpid))
    worker.suspend()
    assert eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    future = lone.submit(os.getpid)
    assert eventually(future.running)
    time.sleep(0.05)  # So that it is on its way, not merely taken from the queue.
    worker.kill()
    assert future.result(30) != worker.pid


def test_a_worker_killed_while_starting_is_replaced(tmp_path):
    def die_twice():
        attempt = len(list(tmp_path.iterdir()))
        (tmp_path / str(attempt)).touch()
        if attempt < 2:
            die("kill")

    with manyfit.Pool(1, die_twice) as pool:
        assert pool.apply(abs, [-1]) == 1
    assert len(list(tmp_path.iterdir())) == 3


@posix_only
def test_a_death_is_noticed_although_a_forked_child_lives_on(lone):
    def fork_and_die():
        if os.fork():
            die("os._exit")
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    lone.apply(abs, [1])
    with pytest.raises(manyfit.WorkerDied):
        lone.submit(fork_and_die).result(stretched(2))


@posix_only
def test_a_forked_child_that_runs_past_its_task_gives_no_second_answer(lone):
    def fork():
        if os.fork() == 0:
            return "child"
        os.wait()
        return "worker"

    assert [lone.apply(fork), lone.apply(str, ["next"])] == ["worker", "next"]


@posix_only
def test_a_fork_of_the_caller_while_workers_start_hides_nothing(run_script):
    script = """
        import os, signal, time, manyfit
        forks = []
        try:
            for _ in range(3):
                with manyfit.Pool(4) as pool:
                    for _ in range(8):
                        forks.append(os.fork() or time.sleep(60) or os._exit(0))
                    deaths = [pool.submit(os._exit, 1) for _ in range(4)]
                    print(*[type(death.exception(10)).__name__ for death in deaths])
        finally:
            for fork in forks:
                os.kill(fork, signal.SIGKILL)
    """
    assert run_script(script).split() == ["WorkerDied"] * 12


@posix_only
def test_killing_the_keeper_is_a_death_like_any_other(lone, tmp_path):
    worker = psutil.Process(lone.apply(os.getpid))
    held = lone.submit(lambda: (tasks.touch(tmp_path / "running"), time.sleep(600)))
    tasks.wait_for(tmp_path / "running")
    worker.parent().kill()
    assert isinstance(held.exception(stretched(2)), manyfit.WorkerDied)
    assert eventually(lambda: not is_running(worker.pid), within=stretched(2))


@pytest.mark.parametrize(
    ("way", "error", "starts"),
    [("exception", KeyError, 1), ("sys.exit", manyfit.WorkerDied, 3)],
)
def test_a_failing_initializer_is_an_error_and_no_endless_respawn(tmp_path, way, error, starts):
    def initializer():
        (tmp_path / str(os.getpid())).touch()
        die(way)

    with manyfit.Pool(1, initializer) as pool:
        for call in (
            partial(pool.map, abs, range(9)),
            lambda: pool.submit(abs, 1).result(),
            lambda: list(pool.imap(abs, range(9))),
        ):
            with pytest.raises(error):
                call()
        pool.close()
        pool.join()
    assert len(list(tmp_path.iterdir())) == starts


def test_an_initializer_that_fails_in_a_pool_without_tasks_is_not_silent(caplog):
    pool = manyfit.Pool(1, die, ["exception"])
    pool.close()
    pool.join()
    assert "KeyError" in caplog.text


def test_an_interpreter_that_cannot_start_is_an_error_with_its_last_words(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "no-such-codec")
    with (
        manyfit.Pool(2) as pool,
        pytest.raises(manyfit.WorkerDied, match=r"(?s)while starting.*no-such-codec"),
    ):
        pool.apply(abs, [1])


def test_a_missing_interpreter_is_an_error(monkeypatch, tmp_path):
    for name in ("executable", "_base_executable"):
        monkeypatch.setattr(sys, name, str(tmp_path / "gone"))
    with manyfit.Pool(2) as pool, pytest.raises(RuntimeError, match="could not be started"):
        pool.apply(abs, [1])


def test_a_frozen_application_is_refused_rather_than_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with manyfit.Pool(1) as pool, pytest.raises(RuntimeError, match="frozen application"):
        pool.apply(abs, [1])


@pytest.mark.parametrize("seed", [0, 1])
def test_random_kills_lose_and_repeat_nothing(tmp_path, seed):
    def work(n):
        with open(tmp_path / f"{os.getpid()}.log", "ab", buffering=0) as log:
            log.write(b"%d\n" % n)
        time.sleep(0.002)
        return n, bytes(n % 7 * 2**16)

    def descendants():
        return [p for p in psutil.Process().children(recursive=True) if p not in others]

    others = psutil.Process().children(recursive=True)
    chance = random.Random(seed)
    deaths = 3 if WINDOWS else 15
    with manyfit.Pool(3) as pool:
        futures = []
        while sum(future.done() and bool(future.exception()) for future in futures) < deaths:
            futures += [pool.submit(work, len(futures) + n) for n in range(60)]
            futures[-chance.randint(10, 60)].exception(60)
            for _ in range(chance.randint(1, 3)):  # Later ones may hit a worker that is starting.
                with suppress(psutil.NoSuchProcess, IndexError):
                    chance.choice(descendants()).kill()
                time.sleep(chance.uniform(0, 0.03))
        pool.close()
        pool.join()

    runs = Counter(int(n) for log in tmp_path.iterdir() for n in log.read_text().split())
    assert set(runs.values()) == {1}
    for n, future in enumerate(futures):
        if not isinstance(future.exception(), manyfit.WorkerDied):
            assert (future.result(), runs[n]) == ((n, bytes(n % 7 * 2**16)), 1)
