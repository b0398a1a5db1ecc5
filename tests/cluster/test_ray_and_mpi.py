"""Pools and fits on real Ray and real MPI."""

import json
import tempfile

import pytest
from cluster_jobs import LAUNCHERS, MARKS, OFFLINE, PYTEST, TESTBED, run

pytestmark = MARKS
on_each_engine = pytest.mark.parametrize(
    ("engine", "cluster"), [*((each, "mpi") for each in LAUNCHERS), ("ray", "ray")]
)


@on_each_engine
def test_two_hosts_without_a_common_folder(engine, cluster):
    inner = [*PYTEST, "tests/cluster/in_testbed.py"]
    done = run([*TESTBED, "--only-first", engine, *inner], 850, CLUSTER=cluster)
    assert done.returncode == 0, done.stdout + done.stderr


@on_each_engine
def test_each_hosts_gpus_are_pinned_limited_and_watched(engine, cluster, script, machine):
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
    done = run([*TESTBED, "--gpus=2", engine, *command, cluster, machine.fuse(0)], 300)
    assert done.returncode == 0, done.stderr
    failure, *labels = json.loads(done.stdout)
    assert labels == ["node1/gpu:0", "node2/gpu:0", "node1/gpu:1", "node2/gpu:1"] * 2
    assert "of node2 does not answer" in failure


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_mpi_job_ends_with_a_host_and_resumes_to_the_same_models(launcher, script, tmp_path):
    command = script("""
        import pathlib, socket, sys, threading, kit
        from benchmarks import testbed
        from cluster_kit import stalling
        from leaks import eventually
        folder = pathlib.Path(sys.argv[1])
        def kill():
            assert eventually(lambda: len(list(folder.rglob("checkpoint*.zip"))) == 2, 200)
            (folder / "go on").touch()
            testbed.kill("node2")
        is_first = socket.gethostname() == "node1"
        if is_first and not (folder / "go on").exists():
            threading.Thread(target=kill, daemon=True).start()
        results = manyfit.fit(
            kit.mlp, kit.X if is_first else None, kit.Y, repeats=2, epochs=4, shuffle=False,
            callbacks=stalling(folder), directory=folder / "run", cluster="mpi", verbose=0,
        )
        for trial in results:
            kit.assert_matches(trial, kit.stock(trial, kit.mlp, epochs=4))
        print("finished")
    """)
    # The status would not tell: Open MPI 5 gives 0 after the loss of a host.
    assert "finished" not in run([*TESTBED, launcher, *command], 300).stdout
    assert (tmp_path / "go on").exists()
    done = run([*TESTBED, launcher, *command], 300)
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


def test_a_local_ray_starts_with_the_temporary_folder_in_the_virtual_environment(script):
    command = script("""
        with manyfit.Pool(1, cluster="ray") as pool:
            print(pool.apply(os.getenv, ("VIRTUAL_ENV",)))
    """)
    done = run([*OFFLINE, *command], RAY_ADDRESS="", VIRTUAL_ENV=tempfile.gettempdir())
    assert done.stdout.strip() == tempfile.gettempdir(), done.stderr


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
