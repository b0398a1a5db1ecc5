"""File systems without locks. A preloaded library stands in for one, in real processes."""

import errno
import os
import subprocess
import sys
import textwrap
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest
from array_files import hdf5, written

from manyfit.system import locks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built for Linux"),
    pytest.mark.old_stack,  # Which has the oldest filelock.
]

NO_FLOCK = """
#include <errno.h>
#include <stdlib.h>
int flock(int file, int how) { errno = atoi(getenv("FLOCK_ERRNO")); return -1; }
"""
CLAIM = """
    import sys
    from manyfit.runs.directory import RunDirectory
    with RunDirectory.claim("run", "loss"):
        print("claimed")
        sys.stdin.read()
    """


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("flock") / "no_flock.so"
    command = ["gcc", "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=NO_FLOCK, text=True, check=True)
    return path


@pytest.fixture
def start(library, tmp_path):
    """Starts a script in `tmp_path`, in a process where each `flock` fails with this error."""

    def start(script, error="ENOLCK", **variables):
        variables |= {"LD_PRELOAD": str(library), "FLOCK_ERRNO": str(getattr(errno, error))}
        inherited = {k: v for k, v in os.environ.items() if k != "HDF5_USE_FILE_LOCKING"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-u", "-c", textwrap.dedent(script)]
        return subprocess.Popen(
            command, cwd=tmp_path, env=inherited | variables, text=True, **pipes
        )

    return start


@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS", "EOPNOTSUPP"])
def test_a_directory_has_one_run_at_a_time_and_a_killed_one_frees_it(start, tmp_path, error):
    with start(CLAIM, error) as first:
        assert first.stdout.readline() == "claimed\n"
        assert "Another run is writing to" in start(CLAIM, error).communicate("")[1]
        first.kill()
    assert start(CLAIM, error).communicate("") == ("claimed\n", "")
    assert os.listdir(tmp_path / "run") == ["manyfit.json"]


@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS", "EOPNOTSUPP"])
def test_an_hdf5_file_is_read_through_the_cache(start, tmp_path, error):
    written(tmp_path, hdf5(np.arange(1000), compression="gzip"), "data.h5")
    script = """
        import manyfit
        from manyfit.data import allocation, memory_or_disk
        memory_or_disk.WORTH_CHECKING = 0
        allocation.available_memory = lambda **_: (0, "")
        print(manyfit.load("data.h5").sum())
        """
    assert start(script, error, MANYFIT_CACHE_DIR="cache").communicate()[0] == "499500\n"
    assert [entry.suffix for entry in tmp_path.glob("cache/*/*")] == [".array"]


def test_a_variable_that_demands_a_lock_of_hdf5_is_named(start, tmp_path):
    written(tmp_path, hdf5(np.arange(3)), "data.h5")
    script = "import manyfit; print(manyfit.load('data.h5'))"
    output, errors = start(script, HDF5_USE_FILE_LOCKING="TRUE").communicate()
    assert output == "[0 1 2]\n" or "has no locks, and the environment variable HDF5_" in errors


def test_another_hosts_marker_holds_only_while_it_is_renewed(tmp_path):
    path = tmp_path / "lock"
    with locks.marker_lock(path, wait=False, host="elsewhere", renewal=0.05):
        (marker,) = tmp_path.iterdir()
        with pytest.raises(locks.Held), locks.marker_lock(path, wait=False):
            pass
    marker.touch()
    os.utime(marker, (time.time() - locks.EXPIRY + 0.2,) * 2)
    with locks.marker_lock(path, wait=False):
        assert not marker.exists()


def test_contenders_that_wait_take_turns(tmp_path):
    inside, seen = [], []

    def contend():
        with locks.marker_lock(tmp_path / "lock", wait=True):
            inside.append(1)
            time.sleep(0.02)
            seen.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=contend) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 6


def test_a_file_that_cannot_be_locked_is_read_from_a_copy(tmp_path, monkeypatch):
    path = written(tmp_path, b"weights", "model.h5")
    with locks.lockable(path) as same:
        assert same == path
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with locks.lockable(path) as copy:
        assert (copy != path, copy.name, copy.read_bytes()) == (True, "model.h5", b"weights")
    assert not copy.exists()
