"""A container's limits and the process's affinity decide the number of workers and threads."""

import os
import subprocess
import sys

import pytest

from manyfit.devices import Placement, plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity")

# The host has 64 cores and 1 TiB. Only that is made up: the files are read as they would be.
ON_A_LARGE_HOST = """
import os, psutil, types
os.sched_getaffinity = lambda pid: set(range(64))
psutil.virtual_memory = lambda: types.SimpleNamespace(available=2**40)
from manyfit.devices import plan
print(len(plan(devices="cpu")), plan(1, "cpu")[0].threads)
"""
MOUNT_AND_RUN = 'mount --bind fs /sys/fs/cgroup && mount --bind groups /proc/$$/cgroup && exec "$@"'


def in_a_container(folder, groups, files):
    """The default number of workers and the threads of a single one, and any warnings."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    (folder / "groups").write_text(groups + "\n")
    for name, text in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(text + "\n")
    inside = ["unshare", "-rm", "sh", "-c", MOUNT_AND_RUN, "sh", sys.executable]
    done = subprocess.run(
        [*inside, "-c", ON_A_LARGE_HOST], cwd=folder, capture_output=True, text=True, check=True
    )
    return [*map(int, done.stdout.split())], done.stderr


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/on-the-host", v1("cpu", "200000"), 2),
        ("4:memory:/b\n3:cpu:/a", v1("cpu", "-1") | v1("cpu/a", "400000") | v1("cpu/b", "1"), 4),
    ],
)
def test_a_containers_quota_limits_workers_and_threads(tmp_path, groups, files, cores):
    assert in_a_container(tmp_path, groups, files)[0] == [cores, cores]


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"cpu.max": "1600000 100000", "memory.max": "2500000000"}),
        (
            "4:memory:/a\n3:cpu:/",
            v1("cpu", "1600000") | {"memory/a/memory.limit_in_bytes": "2500000000"},
        ),
    ],
)
def test_a_container_with_memory_for_three_workers_gets_three_and_a_reason(tmp_path, groups, files):
    counts, said = in_a_container(tmp_path, groups, files)
    assert counts == [3, 16]
    assert "Using 3 workers instead of 16: 2.3 GiB of memory is free under the container's" in said


def test_a_slurm_job_keeps_to_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert plan(devices="cpu") == [Placement(("cpu",), threads=1)]


def test_affinity_limits_workers():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert plan(devices="cpu") == [Placement(("cpu",), threads=1)]
    finally:
        os.sched_setaffinity(0, allowed)


def test_fewer_workers_get_more_threads_and_none_gets_less_than_one():
    cores = len(plan(devices="cpu"))
    assert [p.threads for p in plan(devices="cpu", at_most=1)] == [cores]
    assert {p.threads for p in plan(3 * cores, "cpu")} == {1}


@pytest.mark.parametrize(("given", "used"), [("2", "2"), ("64", "4"), ("0", "4"), ("4,2", "4")])
def test_a_lower_thread_count_of_the_users_stays(given, used):
    environment = Placement(("cpu",), threads=4).environment({"OMP_NUM_THREADS": given})
    assert environment["OMP_NUM_THREADS"] == used


@pytest.mark.parametrize(("gpus", "used"), [(0, "1"), (1, "2"), (4, "5")])
def test_tensorflow_has_a_thread_beside_those_of_its_gpus(gpus, used):
    names = tuple(f"gpu:{n}" for n in range(gpus))
    environment = Placement(names or ("cpu",), threads=1, uuids=names).environment({})
    assert environment["TF_NUM_INTEROP_THREADS"] == used
    assert environment["TF_NUM_INTRAOP_THREADS"] == "1"
