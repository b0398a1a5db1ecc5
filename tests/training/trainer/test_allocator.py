import os
import platform

import numpy as np
import psutil
import pytest

from kit import X, Y, mlp
from leaks import eventually, is_running


def held_by(pid):
    return psutil.Process(pid).memory_info().rss if is_running(pid) else 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_trial_reuses_large_buffers_and_the_end_of_the_run_gives_them_back(fit):
    def allocate_twice(model):
        import resource

        np.ones(200 * 2**20, "uint8")
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.ones(200 * 2**20, "uint8")
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
        return {"faults": faults, "pid": os.getpid(), "held": held_by(os.getpid())}

    (trial,) = fit(mlp, X, Y, after=allocate_twice)
    assert trial.metrics["faults"] < 10
    assert eventually(lambda: held_by(trial.metrics["pid"]) < trial.metrics["held"] - 150 * 2**20)
