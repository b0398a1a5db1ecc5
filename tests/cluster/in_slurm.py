"""Tests that test_slurm.py runs beside a Slurm of two nodes, with the manual's batch script."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from cluster_jobs import ROOT

import manyfit
from leaks import eventually

pytestmark = pytest.mark.timeout(300)

(BATCH_SCRIPT,) = re.findall(r"(?s)```sh\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text())
#: These override the script's sizes, which are those of larger nodes.
SMALLER = ["--nodes=2", "--gpus-per-node=2", "--cpus-per-task=1"]

PLACES = """
import json, os, manyfit
from cluster_kit import afar
with manyfit.Pool(cluster="mpi") as pool:
    cores = lambda: len(os.sched_getaffinity(0))
    labels = [placement.label for placement in manyfit.pool.PoolSlots(pool).placements]
    print(json.dumps([sorted(labels), cores(), afar(pool, cores)]))
"""
STALLING_FIT = """
import pathlib, manyfit, kit
from cluster_kit import stalling
callbacks = stalling(pathlib.Path.cwd())
results = manyfit.fit(
    kit.mlp, kit.X, kit.Y, repeats=2, epochs=4, shuffle=False, callbacks=callbacks,
    directory="run", cluster="mpi", devices="cpu", verbose=0,
)
for trial in results:
    kit.assert_matches(trial, kit.stock(trial, kit.mlp, epochs=4))
"""
SLEEPING_POOL = """
import pathlib, time, manyfit
from cluster_kit import afar
with manyfit.Pool(devices="cpu", cluster="mpi") as pool:
    afar(pool, lambda: (pathlib.Path("asleep").touch(), time.sleep(600)))
"""


def call(line):
    time.sleep(0.2)  # Tests poll with this, and the daemons share their cores.
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def submit(program, options=SMALLER, script=BATCH_SCRIPT):
    Path("train.py").write_text(program)
    Path("job.sh").write_text(script)
    return call(f"sbatch --parsable --output=output --open-mode=append {' '.join(options)} job.sh")


def end_of(job):
    """Wait until the job has left its nodes, and return its state."""

    def state():
        found = call(f"squeue --noheader --states=all --format=%T --job={job}")
        return found if found not in ("PENDING", "RUNNING", "COMPLETING") else None

    return eventually(state, 150)


def output():
    return Path("output").read_text()


def assert_nothing_is_left():
    assert not [
        each
        for each in psutil.process_iter(["cmdline"])
        if "train.py" in (each.info["cmdline"] or ())
    ]
    files = call(f"srun --nodes=2 ls {tempfile.gettempdir()} /dev/shm")
    assert not re.findall(r"manyfit-(?!tests)\S*", files)


@pytest.fixture(autouse=True)
def _in_a_shared_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("venv").symlink_to(sys.prefix)
    yield
    call("scancel --user=root")


def test_a_job_uses_the_gpus_and_only_the_cores_that_it_was_given(machine):
    machine("tttt")
    assert end_of(submit(PLACES)) == "COMPLETED", output()
    gpus = [f"node{node}/gpu:{gpu}" for node in (1, 2) for gpu in (0, 1)]
    assert json.loads(output()) == [gpus, 1, 1]
    assert_nothing_is_left()


def test_the_first_task_of_a_node_takes_the_gpus_and_cores_of_the_others(machine):
    machine("tttt")
    script = BATCH_SCRIPT.replace("--gpus-per-node=4", "--gpus-per-task=1")
    job = submit(PLACES, ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=1"], script)
    assert end_of(job) == "COMPLETED", output()
    labels, *cores = json.loads(output())
    assert (len(set(labels)), cores) == (4, [2, 2])


@pytest.mark.parametrize(
    ("command", "state"),
    [
        ("scancel {}", "CANCELLED"),
        ("scontrol update JobId={} EndTime=now+2", "TIMEOUT"),
        ("scontrol requeue {}", None),
    ],
    ids=["scancel", "the time limit", "a requeue"],
)
def test_a_run_says_that_it_was_stopped_and_resumes_to_the_same_models(command, state):
    job = submit(STALLING_FIT)
    assert eventually(lambda: len(list(Path().rglob("checkpoint*.zip"))) == 2, 200), output()
    assert eventually(lambda: Path("epochs").read_text().count(":2") == 2, 60)
    Path("go on").touch()
    call(command.format(job))
    if state:
        assert end_of(job) == state
        assert_nothing_is_left()
        assert "failed" not in {trial.status for trial in manyfit.open_run("run")}
        job = submit(STALLING_FIT)
    else:  # Slurm would hold it back for two minutes.
        assert eventually(lambda: call(f"squeue -h -o %T -j {job}") == "PENDING", 60)
        call(f"scontrol update JobId={job} StartTime=now")
    assert end_of(job) == "COMPLETED", output()
    assert output().count("manyfit was stopped by SIGTERM") == 1, output()
    assert "Traceback" not in output()
    assert Path("epochs").read_text().count(":0") == 2


def test_a_cancelled_pool_leaves_nothing_on_the_nodes():
    job = submit(SLEEPING_POOL)
    assert eventually(Path("asleep").exists, 60), output()
    call(f"scancel {job}")
    assert end_of(job) == "CANCELLED"
    assert_nothing_is_left()


@pytest.mark.parametrize(
    ("plugin", "state", "text"),
    [("pmi2", "COMPLETED", "node2/cpu"), ("none", "FAILED", "MPI shows this one alone")],
)
def test_mpich_needs_another_plugin_and_the_wrong_one_is_an_error(plugin, state, text, monkeypatch):
    monkeypatch.delenv("MPI4PY_LIBMPI")
    job = submit(PLACES, script=BATCH_SCRIPT.replace("--mpi=pmix", f"--mpi={plugin}"))
    assert (end_of(job), text in output()) == (state, True), output()
