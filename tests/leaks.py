"""Finds the processes, threads, descriptors and shared memory that a piece of code left behind."""

import gc
import glob
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest


def eventually(condition, within=10.0):
    """Return the condition's first true value, or its last false one when the time is up."""
    deadline = time.monotonic() + within
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value


def stretched(seconds):
    """Return a deadline that holds on an idle machine, lengthened by how busy this one is."""
    began, used = time.monotonic(), time.thread_time()
    while time.thread_time() - used < 0.01:
        pass
    slowdown = (time.monotonic() - began) / (time.thread_time() - used)
    queued = os.getloadavg()[0] / os.cpu_count() if hasattr(os, "getloadavg") else 0
    return seconds * (max(slowdown, 1) + queued)  # Windows counts a thread's time in coarse ticks.


def shared_memory_of(pids):
    """Return the files in memory that these processes hold, by device and inode. Linux only."""
    found = set()
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps") as maps:
            for line in maps:
                if "/memfd:" in line or "/dev/shm/" in line:
                    device, inode = line.split()[3:5]
                    found.add((os.makedev(*(int(n, 16) for n in device.split(":"))), int(inode)))
        for path in glob.glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):
                if os.readlink(path).startswith(("/memfd:", "/dev/shm/")):
                    found.add((os.stat(path).st_dev, os.stat(path).st_ino))
    return found


def is_running(pid):
    """Tell whether a process runs. An orphan stays a zombie until a container's init reaps it."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def resources():
    """List all that this process holds. Descriptors and mappings can be listed on Linux only."""
    held = {f"process {child.pid}" for child in psutil.Process().children(recursive=True)}
    held |= {f"thread {t.name} {t.ident}" for t in threading.enumerate() if "manyfit" in t.name}
    if sys.platform == "linux":
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                held.add(f"descriptor {os.readlink(f'/proc/self/fd/{descriptor}')}")
        with open("/proc/self/maps") as maps:
            held |= {f"mapping {line.split()[5]}" for line in maps if "memfd:manyfit" in line}
    return held


@contextmanager
def nothing_left_behind():
    before = resources()
    yield

    def is_clean():
        if resources() - before:
            gc.collect()  # Slow once a framework is loaded, so only when it may help.
        return resources() <= before

    eventually(is_clean, within=5)
    assert not (left := resources() - before), f"Left behind: {sorted(left)}"


@pytest.fixture
def no_leaks():
    with nothing_left_behind():
        yield
