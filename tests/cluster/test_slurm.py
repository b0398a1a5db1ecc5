"""Batch jobs on a real Slurm. The other files here run their tests under `srun` too."""

from cluster_jobs import MARKS, PYTEST, TESTBED, run

pytestmark = MARKS


def test_batch_jobs_under_sbatch_and_srun(tmp_path):
    inner = [*PYTEST, f"--basetemp={tmp_path}/shared", "tests/cluster/in_slurm.py"]
    done = run([*TESTBED, "--gpus=2", "slurm", *inner], 850)
    assert done.returncode == 0, done.stdout + done.stderr
