"""The parts of a cluster that need no process."""

import importlib.util
import random
import types
from pathlib import Path

import numpy as np
import pytest

import manyfit
from manyfit.cluster import versions
from manyfit.cluster.allocation import ResourceRequest, Resources, allocate, resolve
from manyfit.cluster.folders import ScratchFolders
from manyfit.cluster.hosts import Host
from manyfit.devices import HostShare
from manyfit.devices.gpus import visible_gpus
from manyfit.training.spec.messages import OpenTrial, Skipped
from manyfit.training.trainer.file_sync import FileSyncConnection, TrialFiles, scratch_path_for

MIXED = {"head": Resources(8, 0), "large": Resources(32, 4), "small": Resources(8, 2)}


def taken(hosts, **arguments):
    claims = allocate(resolve(ResourceRequest(**arguments), hosts), hosts)
    return {name: (*claim.resources, claim.request.limit) for name, claim in claims.items()}


def test_gpus_are_taken_with_their_part_of_the_cores_and_no_more_than_are_of_use():
    assert taken(MIXED) == {"large": (32, 4, None), "small": (8, 2, None)}
    assert taken(MIXED, per_gpu="auto", trials=3) == {"large": (16, 2, 2), "small": (4, 1, 1)}
    assert taken(MIXED, gpus_per_task=3) == {"large": (24, 3, None)}


def test_a_few_workers_go_to_different_hosts_and_take_a_core_each():
    assert taken(MIXED, devices="cpu", processes=4) == {
        "head": (1, 0, 1),
        "large": (2, 0, 2),
        "small": (1, 0, 1),
    }


def test_every_worker_is_allocated_and_no_host_gives_more_than_it_has():
    chance = random.Random(0)
    for _ in range(300):
        sizes = range(chance.randint(1, 6))
        hosts = {f"{n}": Resources(chance.randint(1, 9), chance.randint(0, 3)) for n in sizes}
        claims = taken(hosts, processes=(processes := chance.randint(1, 40)))
        assert sum(workers for _, _, workers in claims.values()) == processes
        assert all(c <= hosts[n].cores and g <= hosts[n].gpus for n, (c, g, _) in claims.items())


def test_a_request_that_no_host_can_meet_lists_the_hosts():
    with pytest.raises(ValueError, match=r"(?s)needs 5 GPUs of one host.*large: 32 cores, 4 GPUs"):
        taken(MIXED, gpus_per_task=5)


def test_a_host_plans_within_its_share(machine):
    machine("tttt")
    uuids = tuple(gpu.uuid for gpu in visible_gpus()[2:])
    placements = Host("a", "10.0.0.1", HostShare(8, uuids)).plan(ResourceRequest(per_gpu=2))
    assert [placement.uuids for placement in placements] == [uuids[:1], uuids[1:]] * 2
    assert {(p.label, p.threads) for p in placements} == {("a/gpu:0", 2), ("a/gpu:1", 2)}
    with pytest.raises(ValueError, match="On host a: `devices` names 2"):
        Host("a", "10.0.0.1", HostShare(8, uuids)).plan(ResourceRequest(devices=[2]))


@pytest.mark.parametrize(("cluster", "package"), [("ray", "ray"), ("mpi", "mpi4py")])
def test_a_missing_extra_is_named(cluster, package, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == package else find(name)
    )
    with pytest.raises(ImportError, match=rf'pip install "manyfit\[{cluster}\]"'):
        manyfit.Pool(cluster=cluster)


def test_hosts_are_held_to_the_caller_and_to_each_other(monkeypatch):
    here = {"Python": "3.11", "keras": "3.16.0"}
    monkeypatch.setattr(versions, "installed", lambda: here)
    known = versions.VersionCheck(trains=True)
    known.check("a", {**here, "numpy": "2.1"})
    with pytest.raises(RuntimeError, match=r"numpy is 2\.2 there, and 2\.1 on a"):
        known.check("b", {**here, "numpy": "2.2"})
    with pytest.raises(RuntimeError, match=r"keras is missing there, and 3\.16\.0 on the caller"):
        known.check("c", {"Python": "3.11"})
    versions.VersionCheck(trains=False).check("c", {"Python": "3.11"})


def test_a_folder_is_mirrored_and_a_log_sends_only_its_new_lines(tmp_path):
    scratch, target = ScratchFolders(tmp_path), tmp_path / "target"
    source = scratch.path_for(str(target))
    (source / "logs").mkdir()
    log, model = source / "logs" / "log", source / "model"

    def mirror():
        sent = {}
        for changes in scratch.changes():
            changes.apply()
            sent |= {name: change and change.data for name, change in changes.files.items()}
        return sent

    log.write_bytes(b"1"), model.write_bytes(b"old")
    assert mirror() == {"logs/log": b"1", "model": b"old"}
    assert mirror() == {}
    log.write_bytes(b"12"), model.write_bytes(b"newer")
    assert mirror() == {"logs/log": b"2", "model": b"newer"}
    model.unlink()
    mirror()
    assert [file.read_bytes() for file in target.rglob("*") if file.is_file()] == [b"12"]


def test_a_trials_files_go_out_and_come_back_ahead_of_its_end(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYFIT_SCRATCH", str(tmp_path))
    (folder := tmp_path / "trial").mkdir()
    for name in ("notes", "checkpoint.zip"):
        (folder / name).write_text("old")
    command, said = OpenTrial(0, 1, None, folder, None), []
    commands = iter([TrialFiles.from_earlier_attempts(command), command])
    connection = FileSyncConnection(
        types.SimpleNamespace(receive=commands.__next__, send=said.append)
    )
    scratch = connection.receive().directory
    assert [file.name for file in scratch.iterdir()] == ["notes"]
    (scratch / "notes").write_text("old and new")
    board = Path(scratch_path_for(str(tmp_path / "board"), scratch))
    (board / "events").write_text("scalars")
    connection.send(Skipped(0, 1, ""))
    for files in said[:-1]:
        files.apply()
    assert (folder / "notes").read_text() == "old and new"
    assert (tmp_path / "board" / "events").read_text() == "scalars"
    assert not scratch.exists()


def test_another_rank_maps_what_it_loads_and_keeps_its_writes(tmp_path, monkeypatch):
    x = np.asfortranarray(np.arange(2**22, dtype=np.float32).reshape(2**10, -1))
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setenv("PMI_RANK", "1")
    first, second = (manyfit.load(tmp_path / "x.npy") for _ in range(2))
    first += 1
    np.testing.assert_array_equal(second, x)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x)
    with manyfit.Pool(1) as pool:
        assert pool.apply(lambda: first[0, 0]) == 1
