"""How the ranks of an MPI job wait and end, under each launcher."""

import json
import os

import numpy as np
import pytest
from cluster_jobs import LAUNCHERS, MARKS, OFFLINE, TESTBED, run

from benchmarks.testbed import OUTLIVED

pytestmark = MARKS

MIB = 2**20
_BOUND_TO_CORES = {
    "HYDRA_BINDING": "core",
    "OMPI_MCA_hwloc_base_binding_policy": "core:overload-allowed",
    "PRTE_MCA_hwloc_default_binding_policy": "core:overload-allowed",
}


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return request.param


@pytest.fixture
def job(launcher, script):
    """Run a script on two hosts, with so many ranks on each."""

    def job(text, ranks=2):
        done = run([*TESTBED, f"--ranks={ranks}", launcher, *script(text)], 60)
        assert OUTLIVED not in done.stderr
        return done

    return job


@pytest.mark.parametrize("compression", [None, "lzf"])
@pytest.mark.parametrize("launcher", ["mpi", "openmpi"])  # Slurm's binding is the job's limit.
def test_ten_ranks_hold_the_data_once_and_sleep(launcher, script, tmp_path, compression):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("LOW", data=np.ones(128 * MIB, np.uint8), compression=compression)
    command = script("""
        import json, psutil, sys, time
        low = manyfit.load(f"{sys.argv[1]}/data.h5", "LOW")
        assert low.all()
        low[0] += 1
        assert low[0] == 2
        with manyfit.Pool(2, cluster="mpi") as pool:
            assert pool.map(lambda _: int(low.sum()), range(2)) == [low.size + 1] * 2
            others = [p for p in psutil.Process().parent().children() if p.pid != os.getpid()]
            time.sleep(1)
            before = sum(sum(p.cpu_times()[:2]) for p in others)
            time.sleep(1)
            print(json.dumps({
                "seconds": sum(sum(p.cpu_times()[:2]) for p in others) - before,
                "own": [
                    sum(m.anonymous + m.rss * ("memfd:manyfit" in m.path) for m in p.memory_maps())
                    for p in others
                ],
                "cores": pool.apply(lambda: len(os.sched_getaffinity(0))),
            }))
    """)
    launch = [*TESTBED, "--hosts=1", "--ranks=10", launcher]
    done = run([*launch, *command], MANYFIT_CACHE_DIR=str(tmp_path), **_BOUND_TO_CORES)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)  # Printed once.
    assert len(found["own"]) == 9
    assert max(found["own"]) < 96 * MIB
    assert found["seconds"] < 0.3
    assert found["cores"] == len(os.sched_getaffinity(0))


_OPEN = "pool = manyfit.Pool(cluster='mpi')\n"
_IN = "if os.getenv('PMI_RANK', os.getenv('PMIX_RANK')) == '{}': {}\n"
_MPI = "from mpi4py import MPI\n"
_LATER = "import time; time.sleep(2)\n"
_EXIT = "import sys; sys.exit('no data')"
_CTRL_C = """
import psutil, signal, time
pool.map(abs, range(9))
launcher = next(p for p in psutil.process_iter() if p.name().startswith(("mpi", "prte", "srun")))
for _ in range(2 if launcher.name() == "srun" else 1):  # srun answers the first with a status.
    launcher.send_signal(signal.SIGINT)
    time.sleep(0.3)
pool.map(time.sleep, [600] * 9)
"""
_KILL_ANOTHER = """
import psutil, time
own = psutil.Process()
next(p for p in own.parent().children() if p != own and p.cmdline() == own.cmdline()).kill()
time.sleep(600)
"""


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(_OPEN + "1 / 0", id="an error in the caller"),
        pytest.param(_OPEN + "raise SystemExit(3)", id="an exit of the caller"),
        pytest.param(_IN.format(0, "1 / 0") + _OPEN, id="an early error in the caller"),
        pytest.param(_IN.format(2, "1 / 0") + _OPEN, id="an early error in another rank"),
        pytest.param(_MPI + _IN.format(0, "1 / 0") + _OPEN, id="an error once MPI runs"),
        pytest.param(_IN.format(2, _EXIT) + _OPEN, id="an early exit of another rank"),
        pytest.param(_MPI + _IN.format(0, _EXIT) + _OPEN, id="an exit once MPI runs"),
        pytest.param(_OPEN + _CTRL_C, id="Ctrl-C"),
        pytest.param(_OPEN + "os.kill(os.getpid(), 9)", id="a killed caller"),
        pytest.param(_OPEN + _KILL_ANOTHER, id="another killed rank"),
        pytest.param(_OPEN + _KILL_ANOTHER.replace(".kill", ".terminate"), id="SIGTERM to another"),
    ],
)
def test_all_ranks_end_after(job, text):
    done = job(text)
    assert done.returncode != 0
    assert ("ZeroDivisionError" in done.stderr) == ("1 / 0" in text), done.stderr


def _assert_ended_for_a_rank_that_left(launcher, done):
    assert done.returncode != 0
    cause = "First task exited" if launcher == "srun" else "has left the script before its first"
    assert cause in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(_IN.format(0, "exit()") + _LATER + _OPEN, id="the caller"),
        pytest.param(_IN.format(2, "os._exit(0)") + _LATER + _OPEN, id="without a word"),
    ],
)
def test_no_rank_waits_for_one_of_its_host_that_has_left(launcher, job, text):
    _assert_ended_for_a_rank_that_left(launcher, job(text))


@pytest.mark.parametrize("start", ["", _MPI], ids=["before MPI starts", "once MPI runs"])
@pytest.mark.parametrize(
    "text",
    [
        pytest.param(_IN.format(0, "exit()") + _LATER + _OPEN, id="the caller, first"),
        pytest.param(_IN.format(1, _LATER.strip() + "; exit()") + _OPEN, id="another, last"),
    ],
)
def test_no_rank_waits_for_one_that_has_left_a_host_of_its_own(launcher, job, start, text):
    if (launcher, start) == ("openmpi", ""):
        pytest.skip("the manual lists this: nothing reaches Open MPI's launcher before MPI starts")
    _assert_ended_for_a_rank_that_left(launcher, job(start + text, ranks=1))


def test_no_rank_waits_for_one_that_has_raised_system_exit_on_a_host_of_its_own(job):
    assert job(_IN.format(1, "raise SystemExit(3)") + _OPEN, ranks=1).returncode != 0


_BUSY_LAUNCHER = """
import signal, subprocess, sys
def write(text):
    del sys.stderr.write
    os.kill(os.getppid(), signal.SIGSTOP)
    subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -CONT {os.getppid()}"])
    return sys.stderr.write(text)
sys.stderr.write = write
"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (_MPI + _IN.format(1, "raise SystemExit(3)"), "has left the script"),
        (_MPI + _IN.format(1, "1 / 0"), "ZeroDivisionError"),
        (_IN.format(1, "1 / 0"), "ZeroDivisionError"),
    ],
    ids=["a rank has left", "an error once MPI runs", "an early error"],
)
@pytest.mark.parametrize("launcher", ["mpi", "openmpi"])
def test_a_busy_launcher_shows_the_cause_before_it_ends_the_ranks(job, text, cause):
    done = job(_BUSY_LAUNCHER + text + _OPEN)
    assert done.returncode != 0
    assert cause in done.stderr


@pytest.mark.parametrize("start", ["", _MPI], ids=["to start MPI", "once MPI runs"])
def test_ranks_wait_for_one_that_is_slow(job, start):
    text = start + _IN.format(1, "import time; time.sleep(5)") + _OPEN + "print('met')"
    done = job(text)
    assert (done.returncode, done.stdout, done.stderr) == (0, "met\n", "")


def test_ranks_that_use_mpi_without_the_cluster_may_leave_at_any_time(job):
    text = _MPI + _IN.format(0, "import time; time.sleep(1); print('alive')")
    done = job(text)
    assert (done.returncode, done.stdout, done.stderr) == (0, "alive\n", "")


def test_an_exit_that_is_caught_or_is_no_error_ends_no_other_rank(job):
    text = """
        import sys, time
        try:
            sys.exit(2)
        except SystemExit as caught:
            assert caught.code == 2
        if os.getenv("PMI_RANK", os.getenv("PMIX_RANK")) != "0":
            sys.exit()
        time.sleep(1)
        print("alive")
    """
    done = job(text)
    assert (done.returncode, done.stdout) == (0, "alive\n"), done.stderr


def test_a_script_that_has_ended_in_a_ranks_shell_is_no_rank_that_has_left(launcher, script):
    python, file, _ = script(_OPEN + "print('met')")
    line = f"{python} -c 'import manyfit' && {python} {file}"
    done = run([*TESTBED, launcher, "sh", "-c", line], 60)
    assert (done.returncode, done.stdout) == (0, "met\n"), done.stderr


def test_a_script_may_use_and_finalize_mpi_itself(job):
    text = (
        _MPI + "MPI.COMM_WORLD.Barrier()\n" + _OPEN + "print(pool.map(abs, [-1]))\nMPI.Finalize()"
    )
    done = job(text)
    assert (done.returncode, done.stdout) == (0, "[1]\n"), done.stderr


def test_ranks_that_mpi_does_not_know_of_are_an_error(script):
    done = run([*OFFLINE, *script(_OPEN)], OMPI_COMM_WORLD_SIZE="4")
    assert "4 ranks were started, but MPI shows this one alone" in done.stderr
