"""However the caller ends, nothing is left running, and it never waits for long."""

import _thread
import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pool_tasks as tasks
import psutil
import pytest

import manyfit
from leaks import eventually, is_running, shared_memory_of, stretched
from manyfit.devices import plan
from manyfit.pool.task import Task
from manyfit.pool.threads import PoolThreads
from manyfit.serialization import serialize
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.launch import LocalWorker
from manyfit.workers.messages import Apply

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# The task ignores signals, starts a child that does too and leaves its process group, holds shared
# memory, and then keeps the GIL for good.
STUBBORN = """
import os, signal, subprocess, sys, time
import numpy as np
import manyfit

IGNORE = "import signal as s; s.signal(s.SIGTERM, s.SIG_IGN); s.signal(s.SIGINT, s.SIG_IGN)"

def stubborn(x):
    exec(IGNORE)
    child = subprocess.Popen(
        [sys.executable, "-uc", IGNORE + "; print(); import time; time.sleep(600)"],
        stdout=subprocess.PIPE, start_new_session=True)
    child.stdout.readline()
    print(os.getpid(), child.pid)
    sum(range(10**18))

x = manyfit.share(np.ones(2**20))
"""


@pytest.fixture
def start_stubborn(start_script):
    """Starts the script, and returns it with all its descendants once two tasks are stuck."""
    started = []

    def start(ending, **options):
        script = start_script(STUBBORN + textwrap.dedent(ending), **options)
        family = {int(pid) for _ in range(2) for pid in script.stdout.readline().split()}
        assert len(family) == 4
        family |= {child.pid for child in psutil.Process(script.pid).children(recursive=True)}
        started.extend(map(psutil.Process, family))
        return script, family

    yield start
    for process in started:
        if process.is_running() and is_running(process.pid):
            process.kill()


def all_gone(pids, within):
    return eventually(lambda: not any(map(is_running, pids)), stretched(within))


def test_nothing_outlives_a_killed_caller(start_stubborn):
    script, family = start_stubborn("manyfit.Pool(2).map(stubborn, [x, x])")
    memory = shared_memory_of([script.pid, *family])
    script.kill()
    assert all_gone([script.pid, *family], within=5)
    if sys.platform == "linux":  # Memory lasts while a process holds it, or it has a name.
        named = {(os.stat("/dev/shm").st_dev, entry.inode()) for entry in os.scandir("/dev/shm")}
        assert memory
        assert not memory & (named | shared_memory_of(psutil.pids()))


@posix_only
def test_nothing_outlives_a_kill_of_the_callers_whole_group(start_stubborn):
    script, family = start_stubborn("manyfit.Pool(2).map(stubborn, [x, x])", start_new_session=True)
    os.killpg(script.pid, signal.SIGKILL)
    assert all_gone(family, within=5)


@posix_only
def test_a_fork_of_the_caller_does_not_keep_its_workers_alive(start_stubborn, tmp_path):
    script, family = start_stubborn("""
        pool = manyfit.Pool(2)
        pool.map(time.sleep, [0.1, 0.1])
        if fork := os.fork():
            open("fork", "w").write(str(fork))
            pool.map(stubborn, [x, x])
        time.sleep(600)
    """)
    fork = int((tmp_path / "fork").read_text())
    script.kill()
    assert all_gone(family - {fork}, within=5)
    assert is_running(fork)


@pytest.mark.skipif(sys.platform != "linux", reason="the others take this path as they are")
def test_the_way_for_macos_also_ends_workers_and_their_children(start_script, tmp_path):
    """There the worker calls exec, and the keeper has only the process group to go by."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import ctypes.util, psutil, subprocess, sys; sys.platform = 'darwin'"
    )
    source = """
        import os, subprocess, manyfit
        def stubborn():
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
            sum(range(10**18))
        pool = manyfit.Pool(1)
        print("code 7" in str(pool.submit(os._exit, 7).exception()), pool.apply(abs, [-1]))
        pool.apply(stubborn)
    """
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    script = start_script(source, env={"PYTHONPATH": path})
    assert script.stdout.readline() == "True 1\n"
    worker, child = map(int, script.stdout.readline().split())
    script.kill()
    assert all_gone([worker, child], within=5)


def test_a_script_that_forgets_its_pool_exits_promptly(start_stubborn, tmp_path):
    script, family = start_stubborn(
        """
        pool = manyfit.Pool(2)
        results = pool.imap(stubborn, (x for _ in range(10**9)))
        while not os.path.exists("exit"):
            time.sleep(0.01)
        """,
        stderr=subprocess.PIPE,
    )
    (tmp_path / "exit").touch()
    assert script.wait(stretched(5)) == 0
    assert all_gone(family, within=0 if os.name == "posix" else 2)
    assert script.stderr.read() == ""


@posix_only
def test_ctrl_c_ends_a_script_within_two_seconds_with_one_traceback(start_stubborn):
    script, family = start_stubborn(
        """
        with manyfit.Pool(2) as pool:
            pool.map(stubborn, [x] * 100)
        """,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    os.killpg(script.pid, signal.SIGINT)  # As a terminal does.
    assert script.wait(stretched(2)) == -signal.SIGINT
    assert all_gone(family, within=0)
    assert script.stderr.read().count("Traceback") == 1


@pytest.fixture
def interrupt_when():
    """Raises KeyboardInterrupt in the test, as a notebook on Windows does, once a path exists."""
    times = []

    def interrupt(path):
        tasks.wait_for(path)
        times.append(time.monotonic())
        _thread.interrupt_main()

    return lambda path: threading.Thread(target=interrupt, args=[path]).start() or times


def announce_and_sleep(path):
    with open(path, "a") as log:
        log.write("x")
    time.sleep(600)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda pool, path: pool.apply(announce_and_sleep, [path]), id="apply"),
        pytest.param(lambda pool, path: pool.map(announce_and_sleep, [path] * 9), id="map"),
        pytest.param(lambda pool, path: list(pool.imap(announce_and_sleep, [path] * 9)), id="imap"),
    ],
)
def test_an_interrupted_call_frees_the_pool_for_the_next(lone, tmp_path, interrupt_when, call):
    interrupted_at = interrupt_when(tmp_path / "log")
    with pytest.raises(KeyboardInterrupt):
        call(lone, tmp_path / "log")
    assert time.monotonic() - interrupted_at[0] < stretched(2)
    assert lone.submit(abs, -1).result(30) == 1
    assert (tmp_path / "log").read_text() in ("", "x")


@pytest.mark.parametrize("kind", ["AsyncResult", "Future"])
def test_an_interrupted_wait_leaves_its_task_running(lone, tmp_path, interrupt_when, kind):
    def task():
        tasks.touch(tmp_path / "running")
        return tasks.wait_for(tmp_path / "go")

    wait = lone.submit(task).result if kind == "Future" else lone.apply_async(task).get
    interrupt_when(tmp_path / "running")
    with pytest.raises(KeyboardInterrupt):
        wait()
    (tmp_path / "go").touch()
    assert wait(30) == "go"


def test_a_result_keeps_its_pool_alive_and_a_dropped_pool_ends():
    worker = manyfit.Pool(1).apply_async(os.getpid).get(30)
    assert all_gone([worker], within=5)


def test_terminate_returns_at_once_from_a_stuck_initializer(tmp_path):
    before = psutil.Process().children()
    pool = manyfit.Pool(2, announce_and_sleep, [tmp_path / "log"])
    future = pool.submit(abs, 1)
    tasks.wait_for(tmp_path / "log")
    pool.terminate()
    assert concurrent.futures.wait([future], timeout=0).done == {future}
    assert psutil.Process().children() == before


def test_join_does_not_wait_for_good_for_a_thread_that_a_task_left(caplog):
    def leave_a_thread():
        threading.Thread(target=time.sleep, args=[600]).start()
        return os.getpid()

    threads, pids = PoolThreads(LocalWorker, [], None, grace_to_stop=0.3), []
    threads.add(plan(1, "cpu"))
    call = Apply(payloads=[serialize((leave_a_thread, (), {}))])
    threads.submit([Task(call, Inheritance.capture(), "a task", pids.extend)])
    threads.close()
    threads.join()
    assert not is_running(*pids)
    assert "a thread or an exit handler was still running" in caplog.text


@posix_only
def test_a_caller_with_unusual_signal_and_socket_settings_works(run_script):
    script = """
        import os, signal, socket, time, manyfit
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.01)
        with manyfit.Pool(1) as pool:
            print(str(pool.submit(os._exit, 7).exception()).count("code 7"))
            os.kill(pool.apply(os.getpid), signal.SIGKILL)
            time.sleep(0.2)
            print(pool.apply(time.sleep, [0.1]))
    """
    assert run_script(script).split() == ["1", "None"]
