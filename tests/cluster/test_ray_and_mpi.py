"""Real Ray and real MPI. Neither ever runs outside a network namespace that leads nowhere."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest

from leaks import eventually, is_running

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="hosts are simulated by namespaces"),
    pytest.mark.usefixtures("namespaces"),
]

ROOT = Path(__file__).parents[2]
OFFLINE = [sys.executable, "-m", "benchmarks.offline"]
TESTBED = [sys.executable, "-m", "benchmarks.testbed"]
MPIEXEC = [*OFFLINE, str(Path(sys.executable).with_name("mpiexec"))]
MIB = 2**20
_QUICKLY = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def run(command, timeout=120, **variables):
    path = os.pathsep.join(filter(None, [f"{ROOT}/tests", f"{ROOT}", os.getenv("PYTHONPATH")]))
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path, **_QUICKLY, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output = process.communicate(timeout=timeout)
    except BaseException:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


@pytest.fixture(scope="module")
def namespaces():
    """Only the kernel's refusal is a reason to skip. A program that is missing fails the tests."""
    apart = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
    tried = run([*OFFLINE, *apart, "sh", "-c", "ip link add type veth && ip link add type bridge"])
    assert tried.returncode != 127, tried.stderr
    if tried.returncode:
        pytest.skip(f"this machine cannot simulate hosts: {tried.stderr.strip()[-300:]}")


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text("import os, manyfit\n" + textwrap.dedent(text))
        return [sys.executable, tmp_path / "script.py", tmp_path]

    return write


@pytest.mark.parametrize("cluster", ["mpi", "ray"])
def test_two_hosts_without_a_common_folder(cluster):
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-pno:cacheprovider",
        "tests/cluster/in_testbed.py",
    ]
    done = run([*TESTBED, "--only-first", cluster, *inner], 850, CLUSTER=cluster)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("cluster", ["mpi", "ray"])
def test_each_hosts_gpus_are_pinned_limited_and_watched(cluster, script, machine):
    machine("tt")
    command = script("""
        import json, pathlib, sys
        from cluster_kit import afar
        from leaks import eventually
        from manyfit.devices import failure_of
        def pin():
            return os.environ["CUDA_VISIBLE_DEVICES"], int(os.environ["MANYFIT_GPU_MEMORY_LIMIT"])
        with manyfit.Pool(per_gpu=2, cluster=sys.argv[2]) as pool:
            remote = manyfit.pool.PoolSlots(pool).placements[1]
            assert afar(pool, pin) == (remote.uuids[0], remote.memory_limit)
            assert failure_of(remote) is None
            pathlib.Path(sys.argv[3]).touch()
            assert failure_of(remote, waits=False) is None  # It has only asked.
            assert eventually(lambda: failure_of(remote, waits=False))
            placements = manyfit.pool.PoolSlots(pool).placements
            print(json.dumps([failure_of(remote), *(p.label for p in placements)]))
    """)
    done = run([*TESTBED, "--gpus=2", cluster, *command, cluster, machine.fuse(0)], 300)
    assert done.returncode == 0, done.stderr
    failure, *labels = json.loads(done.stdout)
    assert labels == ["node1/gpu:0", "node2/gpu:0", "node1/gpu:1", "node2/gpu:1"] * 2
    assert "of node2 does not answer" in failure


def test_an_mpi_job_ends_with_a_host_and_resumes_to_the_same_models(script, tmp_path):
    command = script("""
        import pathlib, socket, sys, threading, time, kit
        from benchmarks import testbed
        from leaks import eventually
        folder = pathlib.Path(sys.argv[1])
        def callbacks():
            import keras
            def begin(epoch, logs):
                with open(folder / "epochs", "a") as file:
                    print(f"{socket.gethostname()}:{epoch}", file=file)
                if epoch == 2 and not (folder / "killed").exists():
                    time.sleep(600)
            return [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        def kill():
            assert eventually(lambda: len(list(folder.rglob("checkpoint*.zip"))) == 2, 200)
            (folder / "killed").touch()
            testbed.kill("node2")
        is_first = os.environ["PMI_RANK"] == "0"
        if is_first and not (folder / "killed").exists():
            threading.Thread(target=kill, daemon=True).start()
        results = manyfit.fit(
            kit.mlp, kit.X if is_first else None, kit.Y, repeats=2, epochs=4, shuffle=False,
            callbacks=callbacks, directory=folder / "run", cluster="mpi", verbose=0,
        )
        for trial in results:
            kit.assert_matches(trial, kit.stock(trial, kit.mlp, epochs=4))
    """)
    assert run([*TESTBED, "mpi", *command], 300).returncode != 0
    assert (tmp_path / "killed").exists()
    done = run([*TESTBED, "mpi", *command], 300)
    assert done.returncode == 0, done.stderr
    epochs = (tmp_path / "epochs").read_text().split()
    assert sorted(each for each in epochs if each.endswith(":0")) == ["node1:0", "node2:0"]


def test_a_local_ray_is_quiet_and_listens_on_the_loopback_with_a_secret(script):
    command = script("""
        import json, psutil, subprocess, sys
        home = os.environ["HOME"]
        with manyfit.Pool(2, cluster="ray") as pool:
            assert pool.apply(os.getenv, ("HOME",)) == os.environ["HOME"] == home
            import ray
            rays = psutil.Process().children(recursive=True)
            (asker,) = [p for p in rays if "--modules-to-load=UsageStatsHead" in p.cmdline()]
            its_home = asker.environ()["HOME"]
            assert its_home != home and os.listdir(its_home).count("ray_bootstrap_config.yaml")
            stranger = subprocess.run(
                [sys.executable, "-c", "import ray; ray.init()"],
                env={
                    **os.environ,
                    "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
                    "RAY_AUTH_TOKEN": "0" * 64,
                },
                capture_output=True,
                text=True,
            )
            assert "Authentication" in stranger.stderr, stranger.stderr
            ports = [each for each in psutil.net_connections() if each.status == "LISTEN"]
            print(json.dumps([each.laddr.ip for each in ports]))
    """)
    done = run([*OFFLINE, *command], RAY_ADDRESS="")
    assert done.returncode == 0, done.stderr
    assert {ip.removeprefix("::ffff:") for ip in json.loads(done.stdout)} == {"127.0.0.1"}


def test_gpus_that_only_ray_counts_are_left_out_with_a_warning(script):
    command = script("""
        import ray
        from ray.cluster_utils import Cluster
        from cluster_kit import afar
        node = dict(num_cpus=1, num_gpus=2, object_store_memory=100 << 20)
        cluster = Cluster(True, head_node_args=dict(include_dashboard=False, **node))
        try:
            cluster.add_node(**node)
            ray.init(address=cluster.address)
            with manyfit.Pool(2, cluster="ray") as pool:
                placements = manyfit.pool.PoolSlots(pool).placements
                assert [placement.label[-4:] for placement in placements] == ["/cpu"] * 2
                assert afar(pool, os.getppid) != os.getpid()
        finally:
            ray.shutdown()
            cluster.shutdown()
    """)
    done = run([*OFFLINE, *command])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("but NVIDIA's driver shows none there") == 2


@pytest.mark.parametrize("address", ["127.0.0.1:6379", "127.0.0.1:8265", "nonsense"])
def test_an_unreachable_ray_is_an_error(script, address):
    command = script("""
        import http.server, threading
        web = http.server.HTTPServer(("127.0.0.1", 8265), http.server.BaseHTTPRequestHandler)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        manyfit.Pool(cluster="ray")
    """)
    done = run([*OFFLINE, *command], 60, RAY_ADDRESS=address)
    assert f"ConnectionError: No Ray cluster answers at RAY_ADDRESS={address}" in done.stderr


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_ten_ranks_hold_the_data_once_and_sleep(script, tmp_path, compression):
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
    launch = [*MPIEXEC, "-n", "10", "-bind-to", "core"]
    done = run([*launch, *command], MANYFIT_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)  # Printed once.
    assert len(found["own"]) == 9
    assert max(found["own"]) < 96 * MIB
    assert found["seconds"] < 0.3
    assert found["cores"] == len(os.sched_getaffinity(0))


_OPEN = "pool = manyfit.Pool(cluster='mpi')\n"
_IN = "if os.environ['PMI_RANK'] == '{}': {}\n"
_MPI = "from mpi4py import MPI\n"
_EXIT = "import sys; sys.exit('no data')"
_CTRL_C = """
import psutil, signal, time
pool.map(abs, range(9))
psutil.Process().parent().parent().send_signal(signal.SIGINT)
pool.map(time.sleep, [600] * 9)
"""
_KILL_ANOTHER = """
import psutil, time
next(p for p in psutil.Process().parent().children() if p.pid != os.getpid()).kill()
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
    ],
)
def test_all_ranks_end_after(script, text, tmp_path):
    sign_in = f"open(f'{tmp_path}/{{os.getpid()}}.pid', 'w').close()\n"
    done = run([*MPIEXEC, "-n", "3", *script(sign_in + text)], 60, MPIR_CVAR_NUM_CLIQUES="2")
    assert done.returncode != 0
    ranks = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert ranks
    assert eventually(lambda: not any(map(is_running, ranks)))
    assert ("ZeroDivisionError" in done.stderr) == ("1 / 0" in text), done.stderr


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(_IN.format(0, "exit()") + _OPEN, id="the caller"),
        pytest.param(_IN.format(2, "os._exit(3)") + _OPEN, id="another rank, without a word"),
        pytest.param(_MPI + _IN.format(1, "raise SystemExit(3)") + _OPEN, id="once MPI runs"),
    ],
)
def test_no_rank_waits_for_one_that_has_left(script, text):
    done = run([*MPIEXEC, "-n", "3", *script(text)], 40, MPIR_CVAR_NUM_CLIQUES="2")
    assert done.returncode != 0
    assert 'has left the script before its first cluster="mpi"' in done.stderr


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
def test_a_busy_launcher_shows_the_cause_before_it_ends_the_ranks(script, text, cause):
    command = [*MPIEXEC, "-n", "3", *script(_BUSY_LAUNCHER + text + _OPEN)]
    done = run(command, 40, MPIR_CVAR_NUM_CLIQUES="2")
    assert done.returncode != 0
    assert cause in done.stderr


@pytest.mark.parametrize("start", ["", _MPI], ids=["to start MPI", "once MPI runs"])
def test_ranks_wait_for_one_that_is_slow(script, start):
    text = start + _IN.format(1, "import time; time.sleep(5)") + _OPEN + "print('met')"
    done = run([*MPIEXEC, "-n", "2", *script(text)], 60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "met\n", "")


def test_ranks_that_use_mpi_without_the_cluster_may_leave_at_any_time(script):
    text = _MPI + _IN.format(0, "import time; time.sleep(1); print('alive')")
    done = run([*MPIEXEC, "-n", "3", *script(text)], 60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "alive\n", "")


def test_an_exit_that_is_caught_or_is_no_error_ends_no_other_rank(script):
    text = """
        import sys, time
        try:
            sys.exit(2)
        except SystemExit as caught:
            assert caught.code == 2
        if os.environ["PMI_RANK"] == "1":
            sys.exit()
        time.sleep(1)
        print("alive")
    """
    done = run([*MPIEXEC, "-n", "2", *script(text)], 60)
    assert (done.returncode, done.stdout) == (0, "alive\n"), done.stderr


def test_a_script_may_use_and_finalize_mpi_itself(script):
    text = (
        _MPI + "MPI.COMM_WORLD.Barrier()\n" + _OPEN + "print(pool.map(abs, [-1]))\nMPI.Finalize()"
    )
    done = run([*MPIEXEC, "-n", "2", *script(text)], 60, MPIR_CVAR_NUM_CLIQUES="2")
    assert (done.returncode, done.stdout) == (0, "[1]\n"), done.stderr


def test_ranks_that_mpi_does_not_know_of_are_an_error(script):
    done = run([*OFFLINE, *script(_OPEN)], OMPI_COMM_WORLD_SIZE="4")
    assert "4 ranks were started, but MPI shows this one alone" in done.stderr
