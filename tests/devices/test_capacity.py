"""Workers are planned into the memory that is free, on GPUs that admit them."""

import os
import re
import warnings

import psutil
import pytest

import manyfit
from gpus import A100, GIB, MIB, T4
from manyfit.devices import CONTEXT_BYTES, capacity, failure_of, plan, planning
from manyfit.pool import pool_on

pytestmark = pytest.mark.filterwarnings("error")


def workers(*args, **kwargs):
    return "".join(placement.devices[0][-1] for placement in plan(*args, **kwargs))


def limits(*args, **kwargs):
    return {p.devices: (p.memory, p.memory_limit) for p in plan(*args, **kwargs)}


@pytest.fixture
def host(monkeypatch):
    def set_up(cores, memory=2**40):
        monkeypatch.setattr(planning, "usable_cores", lambda: cores)
        monkeypatch.setattr(capacity, "available_memory", lambda: (memory, "here"))

    return set_up


def test_workers_that_share_a_gpu_divide_what_is_free_on_it(machine):
    machine("tam").hold(1, 4 * GIB)
    free = [T4, A100 - 4 * GIB, A100 // 2, A100 // 2]
    assert [*limits(per_gpu=5).values()] == [(n, n // 5 - CONTEXT_BYTES) for n in free]


def test_a_worker_that_is_alone_has_no_limit(machine):
    machine("tt")
    halved = (T4, T4 // 2 - CONTEXT_BYTES)
    assert [*limits(3).values()] == [*limits(per_gpu=5, at_most=3).values()] == [halved, (T4, None)]


def test_a_worker_with_several_gpus_is_limited_by_the_fullest(machine):
    machine("at")
    assert limits(per_gpu=2, gpus_per_task=2) == {("gpu:0", "gpu:1"): (T4, T4 // 2 - CONTEXT_BYTES)}


@pytest.mark.parametrize(
    ("gpus", "cores", "arguments", "expected"),
    [
        ("tt", 64, {}, "01" * 8),
        ("tt", 5, {}, "01010"),
        ("ttt", 2, {}, "012"),
        ("tt", 64, {"at_most": 3}, "010"),
        ("xtn", 6, {}, "012111"),
        ("tt", 2, {"processes": 20}, "01" * 10),
    ],
)
def test_packing_may_use_the_workers_that_gpus_and_cores_admit(
    machine, host, gpus, cores, arguments, expected
):
    machine(gpus)
    host(cores)
    assert workers(per_gpu="auto", may_pack=True, **arguments) == expected
    assert {p.memory_limit for p in plan(per_gpu="auto", may_pack=True, **arguments)} == {None}


def test_packing_stops_at_the_hosts_memory_but_leaves_no_gpu_out(machine, host):
    machine("tt")
    for memory, expected in ((2400 * MIB, "010"), (100 * MIB, "01")):
        host(16, memory)
        with pytest.warns(UserWarning, match=f"Using {len(expected)} workers instead of 16"):
            assert workers(per_gpu="auto", may_pack=True) == expected
    assert workers(per_gpu=2) == workers(4) == "0101"


@pytest.mark.parametrize(
    ("gpus", "pid", "words"),
    [
        ("t", os.getpid(), rf"this process \({os.getpid()}\) with 12.0 GiB.*import manyfit first"),
        ("t", os.getppid(), re.escape(f"{os.getppid()} ({psutil.Process().parent().name()}, of")),
        ("t", 4_999_999, "process 4999999 with 12.0 GiB"),
        ("w", 4_999_999, r"process 4999999\. Wait"),
    ],
    ids=["the caller", "another process", "outside the container", "windows"],
)
def test_only_free_memory_is_planned_with_and_its_holder_is_named(machine, gpus, pid, words):
    machine(gpus).hold(0, 12 * GIB, pid)
    free = T4 - 12 * GIB
    with pytest.warns(UserWarning, match=f"2.8 GiB of 14.8 GiB free.*{words}"):
        assert limits(per_gpu=2) == {("gpu:0",): (free, free // 2 - CONTEXT_BYTES)}


@pytest.mark.parametrize(
    ("gpus", "spoil", "words"),
    [
        ("t", lambda machine: machine.hold(0, T4 - 300 * MIB), "300.0 MiB of .* process 4999999"),
        ("x", lambda machine: machine.hold(0, GIB), "exclusive mode, and taken by process 4999999"),
        ("p", lambda machine: None, "prohibited mode.*-c DEFAULT"),
        ("e", lambda machine: None, "MIG mode, and has no instance"),
        ("t", lambda machine: machine.fail(0, "faulty"), "faulty memory"),
    ],
)
def test_a_gpu_without_room_is_left_out_but_never_for_the_cpu(machine, gpus, spoil, words):
    spoil(machine(gpus + "t"))
    with pytest.warns(UserWarning, match=f"gpu:0 .*{words}.* not used"):
        assert workers(per_gpu=2) == "11"
    assert workers(devices=[1]) == "1"
    with pytest.raises(RuntimeError, match=words):
        manyfit.Pool(devices=[0, 1])
    spoil(machine(gpus))
    with pytest.raises(RuntimeError, match=f'(?s){words}.*devices="cpu"'):
        manyfit.Pool()


def test_a_gpu_gets_no_more_workers_than_it_admits(machine):
    machine("xtt").resize(1, 2 * GIB)
    with pytest.warns(UserWarning, match="workers of `per_gpu`") as caught:
        assert workers(per_gpu=3) == "012122"
    exclusive, small = (str(warning.message) for warning in caught)
    assert re.search("exclusive mode.* gets 1 of the 3", exclusive)
    assert re.search("2.0 GiB free.* gets 2 of the 3", small)
    assert workers(7) == "0121222"
    with pytest.raises(RuntimeError, match="room for 3 of the 4 workers"):
        manyfit.Pool(4, devices=[0, 1])


def test_under_mps_an_exclusive_gpu_can_be_shared(machine):
    machine("x").run_mps()
    machine.hold(0, 30 * MIB)  # Its server.
    assert workers(per_gpu=3) == "000"


def test_workers_on_a_gpu_of_unknown_size_are_told_that_they_have_no_limit(machine):
    machine("n")
    with pytest.warns(UserWarning, match="get no limit"):
        assert limits(per_gpu=2) == {("gpu:0",): (None, None)}


@pytest.mark.parametrize(
    "call",
    [
        *("Name", "MemoryInfo", "ComputeRunningProcesses_v3", "ComputeMode"),
        *("RemappedRows", "MigMode", "MaxMigDeviceCount", "MigDeviceHandleByIndex"),
    ],
)
def test_any_query_may_be_unsupported(machine, call):
    machine("tm").refuse(f"nvmlDeviceGet{call}")
    machine.hold(0, 8 * GIB)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        first, *others = plan(per_gpu=2)
    assert first.uuids == ("GPU-00000000",)
    assert first in others
    assert failure_of(first) is None
    assert ("XLA_CLIENT_MEM_FRACTION" in first.environment({})) == (call != "MemoryInfo")


@pytest.mark.parametrize("call", ["Count_v2", "UUID"])
def test_a_gpu_that_cannot_be_pinned_is_not_silently_a_cpu(machine, call):
    machine("t").refuse(f"nvmlDeviceGet{call}")
    with pytest.warns(UserWarning, match=r"does not answer \(Not Supported\)"):
        assert plan(1)[0].devices == ("cpu",)


@pytest.mark.parametrize(("how", "words"), [("lost", "GPU is lost"), ("faulty", "faulty memory")])
def test_a_gpu_that_fails_under_a_task_is_found_out(machine, how, words):
    machine("tttt")
    sound, failing = plan(gpus_per_task=2)
    assert failure_of(failing) is None
    with pool_on([failing]) as pool:
        pool.apply(machine.fuse(3, how).touch)
    assert re.fullmatch(rf"gpu:3 \(GPU-33333333\) .*{words}.*", failure_of(failing))
    assert failure_of(sound) is failure_of(plan(1, "cpu")[0]) is None
