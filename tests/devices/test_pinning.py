"""Real workers get their devices and threads, and keep them whatever a task does."""

import ctypes
import os
import subprocess
import sys
import warnings

import pytest

import manyfit
from leaks import no_leaks  # noqa: F401
from manyfit.devices import Placement
from manyfit.pool import pool_on

pytestmark = pytest.mark.usefixtures("no_leaks")


def what_cuda_would_read():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(b"CUDA_VISIBLE_DEVICES").decode()


def test_each_worker_sees_only_its_gpu_and_so_does_its_replacement(machine):
    machine("tttt", visible="3,1")
    seen = set()
    with manyfit.Pool(maxtasksperchild=1) as pool:
        while len(seen) < 2:
            seen.update(
                pool.map(lambda _: (manyfit.current().devices, what_cuda_would_read()), "abcd")
            )
    assert seen == {(("gpu:0",), "GPU-33333333"), (("gpu:1",), "GPU-11111111")}


@pytest.mark.parametrize(
    "choose",
    [
        lambda: os.environ.__setitem__("CUDA_VISIBLE_DEVICES", "0"),
        lambda: os.environ.update(CUDA_VISIBLE_DEVICES="0"),
        lambda: os.putenv("CUDA_VISIBLE_DEVICES", "0"),
    ],
    ids=["environ", "update", "putenv"],
)
def test_the_pin_wins_over_a_tasks_choice_with_one_warning(machine, choose):
    def task(_):
        choose()
        return os.environ["CUDA_VISIBLE_DEVICES"], what_cuda_would_read()

    machine("tt")
    with manyfit.Pool(2, devices=[1]) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert set(pool.map(task, range(8))) == {("GPU-11111111", "GPU-11111111")}
    (warning,) = caught
    assert "CUDA_VISIBLE_DEVICES='0', but its worker is pinned to gpu:1" in str(warning.message)


def test_a_task_cannot_see_all_gpus_by_unsetting_the_variable(machine):
    machine("tt")
    with manyfit.Pool(devices=[1]) as pool:
        pool.apply(lambda: os.environ.pop("CUDA_VISIBLE_DEVICES"))
        assert pool.apply(lambda: os.environ.get("CUDA_VISIBLE_DEVICES")) == "GPU-11111111"
        pool.apply(lambda: os.environ.clear())
        assert pool.apply(what_cuda_would_read) == "GPU-11111111"


@pytest.mark.filterwarnings("error")
def test_a_task_that_hides_the_gpus_from_a_cpu_worker_gets_no_warning():
    with manyfit.Pool(1, devices="cpu") as pool:
        pool.apply(lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""))


def test_the_pin_wins_over_tf_device():
    def task():
        import tensorflow as tf

        tf.config.set_soft_device_placement(False)
        with tf.device("/gpu:1"):
            return (tf.ones(2) + 1).device

    with manyfit.Pool(1, devices="cpu") as pool, pytest.warns(RuntimeWarning, match="tf.device"):
        assert pool.apply(task).endswith("CPU:0")


def compute_threads():
    """How many threads the caller's backend computes with."""
    backend = os.environ["KERAS_BACKEND"]
    if backend == "torch":
        import torch

        return torch.get_num_threads()
    if backend == "jax":
        import jax.numpy as library
    else:
        import tensorflow as library
    library.ones((300, 300)) @ library.ones((300, 300))
    names = []
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read().strip())
    has_names = any(name.startswith("tf_") for name in names)
    return names.count("tf_XLAEigen" if backend == "jax" else "tf_Compute") if has_names else None


@pytest.mark.every_backend
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_framework_keeps_to_the_thread_budget():
    with pool_on([Placement(("cpu",), threads=1)]) as pool:
        threads = pool.apply(compute_threads)
    if threads is None:
        pytest.skip("This version gives its threads no names.")
    assert threads == 1


def test_importing_manyfit_stops_frameworks_from_taking_a_whole_gpu_unless_told_otherwise():
    program = """if True:
        import os
        os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH", None)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
        import manyfit
        names = ["TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"]
        print(*map(os.getenv, names), *manyfit.Pool(1).map(os.getenv, names))
    """
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"true"] * 4
