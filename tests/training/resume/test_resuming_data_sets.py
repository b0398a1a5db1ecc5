"""A trial that goes on from a checkpoint finds its data set where it left it."""

import itertools

import keras
import numpy as np
import pytest
from levels import line

import kit
import manyfit

pytestmark = [pytest.mark.every_backend, pytest.mark.filterwarnings("ignore:.*(lacks|ran out)")]


def batch(number):
    return np.ones((2, 1), "float32"), np.full((2, 1), number, "float32")


def counting():
    return (batch(number) for number in itertools.count())


def tf_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(
        (np.ones((7, 2, 1)), np.arange(14.0).reshape(7, 2, 1))
    )


class Curriculum(keras.utils.Sequence):
    level = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return batch(10 * self.level + index)

    def on_epoch_end(self):
        self.level += 1


CASES = {
    "a generator": lambda: {"x": counting(), "steps_per_epoch": 3},
    "a function's generator": lambda: {"x": counting, "steps_per_epoch": 3},
    "an endless data set": lambda: {"x": tf_dataset().repeat(), "steps_per_epoch": 3},
    "a data set in parts": lambda: {"x": tf_dataset, "steps_per_epoch": 3},
    "a PyDataset with a hook": lambda: {"x": Curriculum()},
    "a function's PyDataset": lambda: {"x": lambda: Curriculum()},
    "a generator for validation": lambda: {
        "x": tf_dataset,
        "validation_data": counting,
        "validation_steps": 4,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_long_trial_goes_on_where_its_data_was(name):
    if "validation" in name:
        kit.only_on("jax", "torch")  # TensorFlow drops as many batches as it has read ahead.
    seen = []
    noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: seen.append(epoch))
    options = {"params": [{"level": 0}], "shuffle": False, "tuning": {"most_seconds_to_repeat": 0}}

    def call(epochs, directory):
        data = CASES[name]()
        return kit.here(
            line, **data, epochs=epochs, directory=directory, callbacks=[noting], **options
        )[0]

    call(2, "cut")
    resumed = call(4, "cut")
    assert seen == [0, 1, 2, 3]
    kit.assert_same_history(resumed.history, call(4, "whole").history)


def test_a_rebuilt_member_goes_on_in_the_epochs_of_its_data_set(rebuilt, fit):
    build, options = lambda: line(0), {"epochs": 4, "shuffle": False}
    trial = rebuilt(build, 2, Curriculum(), None, **options)
    kit.assert_same_history(trial.history, fit(build, Curriculum(), **options)[0].history)


def test_a_hook_that_changes_what_all_copies_read_is_refused():
    level = 0

    class Shared(Curriculum):
        def __getitem__(self, index):
            return batch(level)

        def on_epoch_end(self):
            nonlocal level
            level += 1

    options = {"params": manyfit.grid(level=[0], seed=[0, 1]), "processes": 0, "verbose": 0}
    with pytest.raises(ValueError, match="A hook of Shared changes a global or a closure's"):
        manyfit.fit(line, Shared(), epochs=2, **options)
