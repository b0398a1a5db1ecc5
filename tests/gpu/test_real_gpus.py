"""What only a real GPU can show. `python -m benchmarks.gpu_sweep tests` runs these.

This process starts no CUDA. Under MANYFIT_SIMULATED_GPUS=1, which only rehearses the tests' own
code, the two functions that touch a GPU play its part.
"""

import importlib.util
import os
import re
import time

import numpy as np
import pytest

import manyfit
from kit import LOSS, X, Y, mlp, stock
from manyfit.devices.gpus import visible_gpus

GPUS = visible_gpus()
SIMULATED = os.environ.get("MANYFIT_SIMULATED_GPUS") == "1"
BACKEND = os.environ["KERAS_BACKEND"]
PIECE = 2**28

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no GPU")]
needs_keras = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="Keras is missing")


@pytest.fixture
def free():
    """The first GPU's free bytes. The driver takes a moment to free those of ended workers."""
    time.sleep(1)
    return visible_gpus()[0].free or pytest.skip("the driver does not tell the GPU's memory")


def ones(size):
    """An array of `size` bytes on the framework's own choice of device, and that device."""
    if BACKEND == "jax":
        import jax

        array = jax.numpy.ones(size // 4, "float32").block_until_ready()
        return array, f"{array.device.platform}:{array.device.id}/{jax.device_count()}"
    if BACKEND == "torch":
        import torch

        array = torch.ones(size // 4, device="cpu" if SIMULATED else "cuda")
        return array, f"{array.device}/{torch.cuda.device_count()}".replace("cuda", "gpu")
    import tensorflow as tf

    array = tf.ones(size // 4)
    return array, f"{array.device[-5:].lower()}/{len(tf.config.list_logical_devices('GPU'))}"


def where():
    device = ones(4)[1]
    return "gpu:0/1" if SIMULATED else device


def take(size):
    if not SIMULATED:
        return [ones(PIECE)[0] for _ in range(int(size // PIECE))]
    if size <= int(os.environ.get("MANYFIT_GPU_MEMORY_LIMIT", GPUS[0].free)):
        return []
    if BACKEND == "torch":
        import torch

        raise torch.OutOfMemoryError("CUDA out of memory.")
    return ones(2**48)


def can_take(size):
    try:
        take(size)
    except Exception as error:
        if not re.search("out of memory|OOM|RESOURCE_EXHAUSTED|allocate", str(error), re.I):
            raise
        return False
    return True


def meet(folder, workers):
    """Wait for so many workers, so that each has one task, and all hold their memory at once."""
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 90
    while len(os.listdir(folder)) < workers:
        assert time.monotonic() < deadline, "the other workers did not come"
        time.sleep(0.05)


def test_each_worker_computes_on_its_own_gpu_and_sees_no_other(tmp_path):
    def task(_):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        device = where()
        meet(tmp_path, len(GPUS))
        return os.environ["CUDA_VISIBLE_DEVICES"], device

    with manyfit.Pool() as pool, pytest.warns(RuntimeWarning, match="the pin wins"):
        seen = pool.map(task, GPUS, chunksize=1)
    assert sorted(seen) == sorted((gpu.uuid, "gpu:0/1") for gpu in GPUS)


def test_five_workers_share_a_gpu_and_none_gets_more_than_its_fifth(free, tmp_path):
    def task(_):
        held = take(free / 12)
        meet(tmp_path, 5)
        del held
        return where()

    with manyfit.Pool(devices=[0], per_gpu=5) as pool:
        assert pool.map(task, range(5), chunksize=1) == ["gpu:0/1"] * 5
        # The GPU itself has room for this much, so only the limit can refuse it.
        assert not pool.apply(can_take, (free / 4,))


def test_a_framework_that_misses_the_gpu_is_an_error(monkeypatch):
    if BACKEND != "jax":
        pytest.skip("only JAX can be kept from a GPU that CUDA shows")
    monkeypatch.delenv("MANYFIT_SIMULATED_GPUS", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pool = manyfit.Pool(devices=[0])
    with pool, pytest.raises(RuntimeError, match="only the CPU: JAX_PLATFORMS"):
        pool.apply(where)


def each_epoch(action):
    import keras

    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: action(epoch))]


@needs_keras
def test_a_trial_out_of_memory_gets_more_room_and_one_that_never_fits_fails(free, tmp_path):
    def callbacks(share):
        def spike(epoch):  # Late, so that no measurement of the first steps can foresee it.
            if epoch == 2:
                (tmp_path / f"{share}-{os.getpid()}").touch()
                take(share * free)

        return each_epoch(spike)

    # 0.8 is more than JAX takes unless it is told to.
    shares = manyfit.grid(share=[0.01, 0.4, 0.8, 1.2])
    options = {"epochs": 3, "devices": [0], "per_gpu": 3, "directory": tmp_path / "run"}
    with pytest.warns(RuntimeWarning, match="1 of 4 trials failed"):
        results = manyfit.fit(mlp, X, Y, params=shares, callbacks=callbacks, verbose=0, **options)
    *fitting, too_large = results
    assert [trial.status for trial in results] == [*["completed"] * 3, "failed"]
    assert len([*tmp_path.glob("0.8-*")]) > 1
    for trial in fitting:
        np.testing.assert_allclose(trial.history["loss"], fitting[0].history["loss"], rtol=1e-4)
    assert re.search(r"(?is)memory.*\d [GM]i?B", str(too_large.error))


@needs_keras
def test_small_trials_are_packed_and_train_as_in_stock_keras(tmp_path):
    def callbacks():  # Trials that mostly wait, so that a second worker surely adds throughput.
        return each_epoch(lambda epoch: time.sleep(0.4))

    rates = np.geomspace(1e-3, 1e-2, 12).tolist()
    options = {"epochs": 6, "shuffle": False, "devices": [0], "directory": tmp_path}
    results = manyfit.fit(
        mlp,
        X,
        Y,
        params=manyfit.grid(lr=rates),
        callbacks=callbacks,
        verbose=0,
        after=lambda model: {"worker": os.getpid(), "on_gpu": where() == "gpu:0/1"},
        **options,
    )
    assert all(trial.metrics["on_gpu"] for trial in results)
    assert len({trial.metrics["worker"] for trial in results}) > 1

    def stock_losses(trial):
        return stock(trial, lambda: mlp(**trial.params), epochs=6).history.history["loss"]

    ends = [results[0], results[-1]]
    with manyfit.Pool(devices=[0]) as pool:
        for trial, wanted in zip(ends, pool.map(stock_losses, ends), strict=True):
            # From Ampere on, float32 is multiplied as TF32, with ten bits.
            np.testing.assert_allclose(trial.history["loss"], wanted, rtol=2e-3)


@needs_keras
def test_a_trial_that_diverges_into_a_device_side_assert_fails_alone(tmp_path):
    if BACKEND != "torch":
        pytest.skip("only PyTorch asserts that a probability is one")

    def build(lr):
        import keras

        layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((6,)), *layers])
        model.compile(keras.optimizers.SGD(lr), "binary_crossentropy")
        return model

    points, y = manyfit.grid(lr=[0.01, float("inf"), 0.1]), (Y > 0).astype("float32")[:, None]
    options = {"epochs": 3, "batch_size": 7, "devices": [0], "directory": tmp_path, "verbose": 0}
    with pytest.warns(RuntimeWarning, match="1 of 3 trials failed"):
        trials = manyfit.fit(build, X, y, params=points, engine="fused", **options)
    assert [trial.status for trial in trials] == ["completed", "failed", "completed"]
    assert ("between 0 and 1" if SIMULATED else "device-side assert") in str(trials[1].error)


def build_model(kind, lr):
    import keras
    from keras import layers

    body = {
        "MLP": lambda: [layers.Dense(8, "tanh"), layers.Dropout(0.25)],
        "CNN": lambda: [
            layers.Reshape((3, 2, 1)),
            layers.Conv2D(8, 2, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Flatten(),
        ],
        "LSTM": lambda: [layers.Reshape((3, 2)), layers.LSTM(8)],
    }[kind]()
    model = keras.Sequential([keras.Input((6,)), *body, layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(lr), LOSS)
    return model


@needs_keras
@pytest.mark.parametrize(
    ("kind", "engine", "folds"),
    [("MLP", "auto", None), ("MLP", "fused", 2), ("CNN", "fused", None), ("LSTM", "auto", None)],
)
def test_plain_arrays_stay_on_the_gpu_and_train_as_in_stock_keras(kind, engine, folds, tmp_path):
    def look(model):
        from manyfit.system.counts import counts

        return dict(counts)

    def stock_history(trial):
        held = np.arange(56, 70) if folds is None else trial.validation_rows
        data, more = (np.delete(X, held, 0), np.delete(Y, held)), (X[held], Y[held])
        model = stock(
            trial, lambda: build_model(**trial.params), *data, validation_data=more, **own
        )
        return model.history.history

    own = {"epochs": 3, "batch_size": 6}
    options = own | {"shuffle": False, "devices": [0], "directory": tmp_path, "verbose": 0}
    options |= {"folds": folds} if folds else {"validation_split": 0.2}
    points = manyfit.grid(kind=[kind], lr=[1e-3, 3e-3, 1e-2])
    trials = manyfit.fit(
        build_model, X, Y, params=points, engine=engine, processes=1, after=look, **options
    )
    last = trials[-1]
    assert last.engine == {"auto": "compiled", "fused": "fused"}[engine], last.engine_reason
    if not SIMULATED:
        assert last.engine_reason.startswith({"auto": "many steps", "fused": "stacked"}[engine])
        assert last.metrics["copies of the data"] == 1
        assert not [name for name in last.metrics if name.startswith("graphs refused")]
        assert BACKEND != "torch" or 0 < last.metrics["graphs"] <= 6
    with manyfit.Pool(devices=[0]) as pool:
        for trial, wanted in zip(trials[::2], pool.map(stock_history, trials[::2]), strict=True):
            for name in wanted:
                np.testing.assert_allclose(trial.history[name], wanted[name], rtol=5e-3)
