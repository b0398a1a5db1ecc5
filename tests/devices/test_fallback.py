"""The driver shows a GPU and the frameworks here cannot use it, as with any CPU build."""

import os
import sys
from dataclasses import replace

import pytest

import manyfit
from kit import X, Y, mlp
from leaks import no_leaks  # noqa: F401
from manyfit.devices import frameworks, plan
from manyfit.devices.frameworks import TITLES, has_cuda_build
from manyfit.workers.gpu_check import require_gpu

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture
def pool(machine):
    machine("tt", simulated=False)
    with manyfit.Pool(devices=[1]) as pool:
        yield pool


def stopped(framework, cause=""):
    words = f'(?s)given gpu:1, but {framework} sees only the CPU: {cause}.*devices="cpu"'
    return pytest.raises(RuntimeError, match=words)


def configure_tensorflow():
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(3)  # An error once it has started.
    return tf.config.list_physical_devices("GPU")


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_keras_on_a_cpu_build_is_stopped_each_time_with_the_cause(pool, tmp_path):
    framework = TITLES[os.environ["KERAS_BACKEND"]]
    assert pool.apply(require_gpu) is None  # No framework is imported yet.
    assert pool.apply(lambda: __import__("keras").__name__) == "keras"
    if framework == "TensorFlow" and not any(map(has_cuda_build, ["jax", "torch"])):
        assert pool.apply(configure_tensorflow) == []
        with stopped(framework):
            pool.apply(lambda: __import__("tensorflow").ones(2).numpy())
    for task in (mlp, mlp, require_gpu):
        with stopped(framework):
            pool.apply(task)
    with stopped(framework):
        manyfit.fit(mlp, X, Y, pool=pool, directory=tmp_path, verbose=0)


@pytest.mark.filterwarnings("ignore:.*jax_num_cpu_devices")
def test_jax_can_be_configured_before_it_is_looked_at(pool):
    def task():
        import jax

        jax.config.update("jax_num_cpu_devices", 2)  # An error, once the devices have started.
        jax.config.update("jax_platforms", "cpu")
        jax.numpy.ones(2)

    with stopped("JAX", "JAX_PLATFORMS"):
        pool.apply(task)


def test_tensorflow_may_read_data_for_another_backend_but_not_train(pool, monkeypatch):
    def read():
        import tensorflow as tf

        counter = tf.Variable(0, trainable=False)
        lines = tf.data.Dataset.from_tensor_slices(["a b", "c"]).map(tf.strings.split)
        return [int(counter.assign_add(len(words))) for words in lines]

    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert pool.apply(read) == [2, 3]
    with stopped("TensorFlow"):
        pool.apply(lambda: __import__("tensorflow").Variable(1.0).numpy())


def test_nothing_is_stopped_on_the_cpu_or_on_simulated_gpus(machine):
    def task():
        import jax

        require_gpu()
        return jax.default_backend()

    for simulated, devices in ((True, None), (False, "cpu")):
        machine("t", simulated=simulated)
        with manyfit.Pool(1, devices=devices) as pool:
            assert pool.apply(task) == "cpu"


def test_a_framework_that_sees_the_gpu_runs_and_may_have_a_helper_on_the_cpu(pool):
    def task():
        import torch

        data = torch.ones(2).sum().item()
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        layers = [torch.nn.Linear(2, 2) for _ in range(2)]
        import jax

        require_gpu()
        return data, len(layers), int(jax.numpy.ones(2).sum())

    assert pool.apply(task) == (2, 2, 2)


@pytest.fixture
def advice(machine, caplog):
    """Gives what has been logged on a machine with two GPUs that no framework is built for."""
    machine("tt", simulated=False)
    frameworks.tell_of_cpu_build.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "manyfit"]


@pytest.mark.parametrize("backend", TITLES)
def test_a_cpu_build_gets_the_workers_of_a_cpu_machine_unless_gpus_are_asked_for(advice, backend):
    if has_cuda_build(backend):
        pytest.skip("The installed build has CUDA.")
    for options in ({}, {"per_gpu": 5}, {"processes": 3}, {"at_most": 1}):
        planned = [replace(p, cpu_builds=frozenset()) for p in plan(backend=backend, **options)]
        assert planned == plan(devices="cpu", **options)
    (text,) = advice()
    assert f"installed {TITLES[backend]} is a build without CUDA" in text
    for options in ({"devices": [0, 1]}, {"gpus_per_task": 2}):
        assert all(p.uuids and not p.cpu_builds for p in plan(backend=backend, **options))


@pytest.mark.parametrize(
    ("backend", "file", "text"),
    [
        ("jax", "jax_plugins/xla_cuda12/__init__.py", ""),
        ("torch", "torch/version.py", "cuda: Optional[str] = '12.8'"),
        ("tensorflow", "tensorflow/python/platform/build_info.py", "[('is_cuda_build', True)]"),
    ],
)
def test_a_cuda_build_keeps_the_gpus(advice, tmp_path, monkeypatch, backend, file, text):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    (tmp_path / file.partition("/")[0] / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, file.partition("/")[0], raising=False)
    assert all(p.uuids and backend not in p.cpu_builds for p in plan(backend=backend))
    assert advice() == []


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_without_devices_a_cpu_build_trains_and_predicts_and_is_told_once(advice, tmp_path):
    results = manyfit.fit(mlp, X, Y, directory=tmp_path, verbose=0)
    assert (results[0].status, results[0].device) == ("completed", "cpu")
    assert results.predict(X)[0].shape == (len(X), 3)
    assert len(advice()) == 1


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.soak
def test_a_pool_keeps_its_gpus_for_other_libraries_and_lets_a_cpu_build_run(advice, tmp_path):
    with manyfit.Pool(1) as pool:
        assert pool.apply(os.getenv, ("CUDA_VISIBLE_DEVICES",)).startswith("GPU-")
        assert advice() == []
        assert pool.apply(lambda: mlp()(X).shape[0]) == len(X)
        assert len(advice()) == 1
        (trial,) = manyfit.fit(mlp, X, Y, pool=pool, directory=tmp_path, verbose=0)
    assert (trial.status, trial.device, len(advice())) == ("completed", "cpu", 1)
