"""A worker's limit reaches each framework in the form that it enforces.

These builds have no GPU, so the tests read what the framework would hand to its allocator.
tests/gpu has the enforcement itself.
"""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

import manyfit
from gpus import A100, GIB, T4
from leaks import no_leaks  # noqa: F401
from manyfit.devices import CONTEXT_BYTES, plan
from manyfit.pool import pool_on

pytestmark = pytest.mark.usefixtures("no_leaks")


def worker_with(limit, **arguments):
    (placement,) = plan(**arguments)
    return pool_on([replace(placement, memory_limit=limit)])


def jax_options(_=None):
    from jaxlib import xla_client

    options = xla_client.generate_pjrt_gpu_plugin_options()
    return options["allocator"], options["preallocate"], options["memory_fraction"]


def test_five_workers_on_a_gpu_each_get_a_fifth_whatever_the_caller_has_set(machine, monkeypatch):
    machine("t").hold(0, GIB)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
    seen = {}
    with manyfit.Pool(per_gpu=5) as pool:
        while len(seen) < 5:
            seen.update(pool.map(lambda _: (os.getpid(), jax_options()), range(5)))
        assert pool.apply(os.getenv, ("TF_FORCE_GPU_ALLOW_GROWTH",)) == "true"
    assert set(seen.values()) == {("default", False, ((T4 - GIB) // 5 - CONTEXT_BYTES) / T4)}


def test_a_tasks_own_fraction_neither_lifts_the_limit_nor_breaks_jax(machine):
    def task():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".9"
        os.environ["XLA_CLIENT_MEM_FRACTION"] = ".9"
        return jax_options()[-1]

    machine("ta")
    with worker_with(2 * GIB, gpus_per_task=2) as pool:  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match="limited to 2.0 GiB"):
            assert pool.apply(task) == 2 * GIB / A100


def test_growth_is_spelled_as_the_frameworks_read_it_and_no_limit_is_inherited(machine):
    machine("t")
    (placement,) = plan()
    names = [
        "TF_FORCE_GPU_ALLOW_GROWTH",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "MANYFIT_GPU_MEMORY_LIMIT",
    ]
    for given in ({}, dict(zip(names, ["True", "FALSE", "1"], strict=True))):
        assert [*map(placement.environment(given).get, names)] == ["true", "false", None]


@pytest.mark.old_stack
def test_tensorflow_gets_the_limit_beside_a_tasks_own_settings(machine):
    def task():
        import tensorflow as tf
        from tensorflow.python.eager.context import context

        assert context()._physical_devices is None, "the devices were started too early"
        tf.config.list_physical_devices()
        gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (0, 1)]
        for gpu in gpus:
            context()._physical_devices.append(gpu)
            context()._visible_device_list.append(gpu)
            context()._memory_growth_map[gpu] = None

        def megabytes():
            layouts = context().config.gpu_options.experimental.virtual_devices
            return [list(layout.memory_limit_mb) for layout in layouts]

        seen = [megabytes()]
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        seen.append(megabytes())
        for sizes in ([100], [3000, 1000]):
            parts = [*map(tf.config.LogicalDeviceConfiguration, sizes)]
            tf.config.set_logical_device_configuration(gpus[0], parts)
            seen.append(megabytes())
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto()) as session:
            return seen, session._config.gpu_options.per_process_gpu_memory_fraction

    machine("tt")
    with worker_with(2 * GIB, gpus_per_task=2) as pool:  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match="set_logical_device_configuration.*limit wins"):
            (plain, growing, lower, higher), of_session = pool.apply(task)
    assert plain == growing == [[2048], [2048]]
    assert lower == [[100], [2048]]
    assert higher == [[1536, 512], [2048]]
    assert of_session == 2 * GIB / T4


def test_torch_gets_the_limit_when_it_starts_cuda(machine):
    def task():
        import torch

        calls, sizes = [], [8 * GIB, 16 * GIB]
        torch._C._cuda_setMemoryFraction = lambda *call: calls.append(call)
        torch._C._cuda_init = torch._C._cuda_getDeviceCount = torch.cuda._cudart = lambda: None
        torch.cuda.device_count = lambda: len(sizes)
        torch.cuda.get_device_properties = lambda n: SimpleNamespace(total_memory=sizes[n])
        torch.cuda._lazy_seed_tracker.get_calls = list
        # A build for CUDA has queued checks of the hardware.
        queued = torch.cuda._queued_calls
        queued[:] = [call for call in queued if not call[0].__module__.startswith("torch")]
        assert not torch.cuda.is_initialized()
        torch.cuda.init()
        torch.cuda.set_per_process_memory_fraction(0.1, 0)
        torch.cuda.set_per_process_memory_fraction(0.9, 0)
        return calls

    machine("tt")
    with worker_with(2 * GIB, gpus_per_task=2) as pool:  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match=r"fraction\(0.9\)"):
            assert pool.apply(task) == [(0.125, 1), (0.25, 0), (0.1, 0), (0.25, 0)]
