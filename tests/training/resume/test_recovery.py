"""Real workers that run out of memory, or whose stand-in GPU fails."""

import json
import os
import sys
from pathlib import Path

import keras
import pytest

import kit
import manyfit
from gpus import GIB, T4
from kit import classifier, mlp
from leaks import is_running
from manyfit.devices.placement import CONTEXT_BYTES
from manyfit.training.spec import hardware_errors

#: Whole batches only, which halves the compiling.
X, Y = kit.X[:64], kit.Y[:64]


def stateful():
    return classifier(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))


class Mishap(keras.callbacks.Callback):
    """Logs the process, and in its third epoch does something, once for the whole run."""

    def __init__(self, happen=None):
        super().__init__()
        self.happen = happen

    def on_epoch_begin(self, epoch, logs=None):
        if self.happen and epoch == 2 and not Path("happened").exists():
            Path("happened").touch()
            self.happen()

    def on_epoch_end(self, epoch, logs):
        logs["pid"] = os.getpid()


def ask_for_too_much():
    if keras.backend.backend() == "jax":  # Its error comes when the value is first needed.
        keras.ops.ones((2**46,)).block_until_ready()
    keras.ops.ones((2**46,))


def assert_went_on_elsewhere(trial, **options):
    pids = trial.history.pop("pid")
    assert pids[0] != pids[2] == pids[-1]
    kit.assert_matches(trial, kit.stock(trial, stateful, X, Y, **options))


@pytest.mark.every_backend_in_soak
def test_out_of_memory_goes_on_from_the_checkpoint_in_a_new_process(fit, capsys):
    options = {"epochs": 4, "validation_data": (X[:32], Y[:32])}
    (trial,) = fit(
        stateful, X, Y, callbacks=[Mishap(ask_for_too_much)], shuffle=False, verbose=2, **options
    )
    assert "ran out of memory on cpu, and will go on with more room" in capsys.readouterr().out
    assert_went_on_elsewhere(trial, **options)


def take_gpu_memory(gib):
    """Take memory as a framework does on a GPU. The fake GPU has a file for each worker."""
    from manyfit.training.trainer import meter

    def held_by(file):
        return int(file.read_text() or 0) if is_running(int(file.stem)) else 0

    mine, wanted = Path(f"{os.getpid()}.held"), gib * GIB - CONTEXT_BYTES
    fraction = float(os.environ.get("XLA_CLIENT_MEM_FRACTION", 0.75))
    with open("attempts", "a") as attempts:
        print(json.dumps([gib, round(fraction * T4 / GIB)]), file=attempts)
    pools = [held_by(file) for file in Path().glob("*.held") if file != mine]
    others = sum(pool + CONTEXT_BYTES for pool in pools if pool)
    if wanted > min(fraction * T4, T4 - others - CONTEXT_BYTES):
        raise RuntimeError(f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {wanted}")
    pool = max(wanted, held_by(mine) if mine.exists() else 0)
    mine.write_text(str(pool))
    meter.read_memory = lambda reset=False: meter.Reading(wanted, pool)


def needing(gib, lr=0.01):
    take_gpu_memory(gib)
    return mlp(lr)


def limits_of(gib):
    attempts = map(json.loads, Path("attempts").read_text().splitlines())
    return [limit for needed, limit in attempts if needed == gib]


@pytest.mark.soak
def test_trials_of_1_1_9_and_14_gb_all_finish_on_a_15_gb_gpu_with_no_setting(machine):
    machine("t")
    points = [{"gib": 1}, {"gib": 1, "lr": 0.1}, {"gib": 9}, {"gib": 14}]
    results = manyfit.fit(needing, X, Y, params=points, verbose=0)
    assert [(trial.status, trial.device) for trial in results] == [("completed", "gpu:0")] * 4
    assert limits_of(14)[-1] == 14  # Past the 75% at which JAX would stop.


def test_a_trial_that_does_not_fit_alone_fails_with_the_figures(machine):
    machine("t")
    with pytest.warns(RuntimeWarning, match="1 of 2 trials failed"):
        large, small = manyfit.fit(
            needing, X, Y, params=manyfit.grid(gib=[20, 1]), per_gpu=2, batch_size=16, verbose=0
        )
    assert (small.status, limits_of(1), limits_of(20)) == ("completed", [7], [7, 14])
    assert "out of memory even alone on gpu:0, with all 14.8 GiB that are free" in large.error
    assert "`batch_size`, which is 16 and was not changed" in large.error
    assert f"trying to allocate {20 * GIB - CONTEXT_BYTES}" in large.error


def test_a_gpu_that_fails_is_taken_out_and_its_work_moves(machine):
    gpus = machine("tt")
    fuses = {"gpu:0": gpus.fuse(0), "gpu:1": gpus.fuse(1)}

    def lose_own_gpu():
        fuses[manyfit.current().devices[0]].touch()
        raise RuntimeError("CUDA_ERROR_UNKNOWN")

    with pytest.warns(RuntimeWarning, match=r"gpu:\d .* The run goes on without it") as caught:
        trial, _ = manyfit.fit(
            stateful,
            X,
            Y,
            params=manyfit.grid(epochs=[4, 0]),
            callbacks=[Mishap(lose_own_gpu)],
            shuffle=False,
            verbose=0,
        )
    assert trial.device not in str(caught[0].message)
    assert_went_on_elsewhere(trial, epochs=4)


def use_cuda(*, breaks=False):
    """Act like CUDA, whose every call in a process raises after a device-side assert."""
    if hasattr(sys, "has_lost_cuda"):
        raise ValueError("The step failed.") from RuntimeError("device-side assert triggered")
    if breaks:
        sys.has_lost_cuda = True  # CUDA reports it at a later call, which may be another trial's.


class OnCuda(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        use_cuda(breaks=epoch == 1 and manyfit.current().params["lr"] == 0.02)

    def on_epoch_end(self, epoch, logs=None):
        use_cuda()


@pytest.mark.parametrize("together", [pytest.param("group", marks=pytest.mark.soak), "population"])
def test_a_sticky_cuda_error_fails_only_the_trial_at_fault(together):
    points = manyfit.grid(lr=[0.01, 0.02, 0.03])
    options = {"params": points, "callbacks": [OnCuda()], "shuffle": False, "verbose": 0}
    with pytest.warns(RuntimeWarning, match="The step failed"):  # noqa: PT031
        if together == "group":
            results = manyfit.fit(mlp, X, Y, epochs=2, engine="fused", processes=1, **options)
        else:
            with manyfit.Population(mlp, X, Y, processes=1, **options) as population:
                population.train(2)
            results = population.finish()
    assert [trial.status for trial in results] == ["completed", "failed", "completed"]
    assert "device-side assert" in results[1].error
    kit.assert_matches(results[0], kit.stock(results[0], mlp, X, Y, epochs=2))


def test_a_framework_that_does_not_see_a_named_gpu_ends_the_run_at_once(machine):
    machine("t", simulated=False)
    with pytest.raises(RuntimeError, match="sees only the CPU"):
        manyfit.fit(mlp, X, Y, devices=[0], verbose=0)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("ResourceExhaustedError: Graph execution error", True),
        (
            "JaxRuntimeError: INTERNAL: Error dispatching computation: Out of memory allocating",
            True,
        ),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", True),
        ("UnknownError: Failed to get convolution algorithm.", True),
        ("InternalError: Failed copying input tensor: Dst tensor is not initialized.", True),
        ("ResourceExhaustedError: logs/events.out; No space left on device", False),
        ("ValueError: Negative dimension size caused by subtracting 3 from 1", False),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_known_in_its_disguises(text, counts):
    assert hardware_errors.may_be_out_of_memory(text) is counts
