"""A data set that makes its own batches trains the model that stock Keras trains on it."""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import assert_matches, mlp, stock

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out of data")

#: Equal batches, since each new shape is compiled anew.
X, Y = kit.X[:64], kit.Y[:64]
VALIDATION = kit.VALIDATION[0][:32], kit.VALIDATION[1][:32]
#: One more than the pool has workers, so the last begins when another has ended.
THREE = manyfit.grid(lr=[0.01, 0.02, 0.03])


def in_batches(x=X, y=Y):
    for start in range(0, len(x), 16):
        yield x[start : start + 16], y[start : start + 16]


class Reshuffled(keras.utils.Sequence):
    def __init__(self, x=X, y=Y, **options):
        super().__init__(**options)
        self.x, self.y, self.order = x, y, np.arange(len(x))
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(self.x) // 16

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * (index + 1)]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.generator.shuffle(self.order)


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_a_py_dataset_goes_through_its_own_epochs_for_a_trial_that_starts_late(fit):
    options = {"epochs": 3, "class_weight": {0: 2.0, 1: 1.0, 2: 0.5}, "validation_steps": 1}
    held_out = Reshuffled(*VALIDATION)
    results = fit(
        mlp, Reshuffled(), params=THREE, validation_data=held_out, shuffle=False, **options
    )
    late = results[2]
    wanted = stock(late, lambda: mlp(0.03), Reshuffled(), None, validation_data=held_out, **options)
    assert_matches(late, wanted)


def test_with_steps_per_epoch_its_hooks_run_in_the_middle_of_a_pass(fit):
    kit.only_on("jax", "torch")  # On TensorFlow, stock Keras reads ahead of them by chance.
    if kit.backend() == "jax":
        from keras.src.backend.jax.trainer import JAXEpochIterator

        if hasattr(JAXEpochIterator, "_prefetch_numpy_iterator"):
            pytest.skip("This Keras reads one batch ahead of them.")
    options = {"epochs": 4, "steps_per_epoch": 3}
    (trial,) = fit(mlp, Reshuffled(), shuffle=False, **options)
    assert_matches(trial, stock(trial, mlp, Reshuffled(), None, **options))


def tensorflow_datasets():
    """Each part is one that cannot be serialized, or only with its variables."""
    import tensorflow as tf

    signature = tf.TensorSpec((None, 6), "float32"), tf.TensorSpec((None,), "int64")
    rescale = keras.layers.Rescaling(0.5)

    def prepare(x, y):
        return rescale(tf.ensure_shape(tf.py_function(lambda x: x + 1, [x], x.dtype), x.shape)), y

    endless = tf.data.Dataset.from_generator(in_batches, output_signature=signature).repeat()
    held_out = tf.data.Dataset.from_tensor_slices(VALIDATION).batch(16)
    return {"x": endless.map(prepare), "y": None, "validation_data": held_out}


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_a_tf_dataset_that_never_ends_and_cannot_be_serialized(fit):
    options = {"epochs": 3, "steps_per_epoch": 3, **tensorflow_datasets()}
    (trial,) = fit(mlp, **options)
    assert_matches(trial, stock(trial, mlp, **options))


@pytest.mark.every_backend
def test_a_data_loader_and_a_torch_dataset(fit):
    from torch import tensor
    from torch.utils.data import DataLoader, TensorDataset

    rows, held_out = (TensorDataset(*map(tensor, each)) for each in ((X, Y), VALIDATION))
    loader = DataLoader(held_out, 16)
    (trial,) = fit(mlp, rows, batch_size=16, shuffle=False, epochs=2, validation_data=loader)
    wanted = stock(trial, mlp, DataLoader(rows, 16), None, epochs=2, validation_data=loader)
    assert_matches(trial, wanted)


def test_a_torch_dataset_is_shuffled_and_batched_as_arrays_are(fit):
    from torch import tensor
    from torch.utils.data import IterableDataset, TensorDataset

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(*VALIDATION, strict=True)

    options = {"epochs": 2, "params": [{"batch_size": 16}], "seed": 3}
    (got,) = fit(mlp, TensorDataset(tensor(X), tensor(Y)), validation_data=Rows(), **options)
    any_iterator = {"validation_data": lambda: itertools.cycle(in_batches(*VALIDATION))}
    (wanted,) = fit(mlp, X, Y, validation_steps=2, **any_iterator, **options)
    kit.assert_same_history(got.history, wanted.history)


def test_a_generator_runs_once_for_all_trials_and_epochs(fit):
    made = []
    batches = (made.append(None) or batch for batch in in_batches())
    held_out = itertools.cycle(in_batches(*VALIDATION))
    results = fit(
        mlp, batches, params=THREE, epochs=2, validation_data=held_out, validation_steps=2
    )
    assert len(made) == 4
    options = {"batch_size": 16, "epochs": 2, "validation_data": VALIDATION}
    assert_matches(results[2], stock(results[2], lambda: mlp(0.03), X, Y, **options))


def test_arrays_keep_the_fast_engine_beside_a_data_set_for_validation(fit):
    (trial,) = fit(mlp, X, Y, shuffle=False, epochs=2, validation_data=in_batches(*VALIDATION))
    assert trial.engine == kit.fast_engine()
    assert_matches(trial, stock(trial, mlp, X, Y, epochs=2, validation_data=VALIDATION))


class Failing(Reshuffled):
    def __getitem__(self, index):
        if index == 3:
            raise FileNotFoundError("cat-17.jpg")
        return super().__getitem__(index)


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_the_data_sets_error_is_the_trials(fit):
    with pytest.raises(FileNotFoundError, match=r"^cat-17\.jpg$") as caught:
        fit(mlp, Failing(), shuffle=False)
    assert "in __getitem__" in str(caught.value.__cause__)


def test_a_function_may_not_return_a_generator_that_one_epoch_uses_up(fit):
    with pytest.raises(ValueError, match=r"first epoch would use up.*`steps_per_epoch`"):
        fit(mlp, lambda: in_batches(), epochs=2)


def test_a_callback_that_steers_the_data_set_has_the_one_that_its_trial_reads(fit):
    dataset = Reshuffled()

    def spoil(epoch, logs):
        dataset.x = dataset.x * np.nan

    (trial,) = fit(
        mlp, dataset, epochs=2, callbacks=keras.callbacks.LambdaCallback(on_epoch_end=spoil)
    )
    assert np.isnan(trial.history["loss"]).tolist() == [False, True]


class Forking(Reshuffled):
    def __getitem__(self, index):
        Path(f"child-of-{os.getppid()}").touch()
        return super().__getitem__(index)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it fork")
def test_a_data_set_with_processes_of_its_own_does_not_fork_the_caller(fit):
    (trial,) = fit(mlp, Forking(workers=2, use_multiprocessing=True), shuffle=False, epochs=2)
    assert_matches(trial, stock(trial, mlp, Reshuffled(), None, epochs=2))
    (parent,) = Path().glob("child-of-*")
    assert parent.name != f"child-of-{os.getpid()}"


def pipeline_threads():
    return [thread for thread in threading.enumerate() if "manyfit-pipeline" in thread.name]


def test_it_trains_in_the_caller_and_ends_with_fit_on_ctrl_c_too():
    (trial,) = manyfit.fit(mlp, Reshuffled(), shuffle=False, epochs=2, processes=0, verbose=0)
    assert_matches(trial, stock(trial, mlp, Reshuffled(), None, epochs=2))
    assert not pipeline_threads()

    ctrl_c = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    endless = itertools.cycle(in_batches())
    with pytest.raises(KeyboardInterrupt):
        manyfit.fit(mlp, endless, steps_per_epoch=9, callbacks=ctrl_c, processes=0, verbose=0)
    assert not pipeline_threads()
