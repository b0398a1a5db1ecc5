"""Trials are compared on equal luck, however a data set shuffles and whenever they start."""

import pytest

import kit
import manyfit
from manyfit.training.batches.pipeline import DatasetClient

#: One more than the pool has workers, so the last begins when another has ended.
THREE = manyfit.grid(copy=range(3))


def model(copy):
    return kit.mlp()


def shuffled(rows=64):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((kit.X[:rows], kit.Y[:rows]))
    return dataset.shuffle(rows).batch(16)


@pytest.mark.every_backend_in_soak
def test_equal_trials_train_equal_models_on_a_data_set_that_shuffles_at_random(fit):
    first, *others = fit(model, shuffled(), params=THREE, epochs=3, shuffle=False)
    for other in others:
        kit.assert_same_history(other.history, first.history)


def test_no_pass_is_kept_for_the_trials_that_an_earlier_call_has_finished(fit, monkeypatch):
    excused, excuse = [], DatasetClient.excuse
    monkeypatch.setattr(DatasetClient, "excuse", lambda *a: excused.append(a[1]) or excuse(*a))
    options = {"directory": "run", "shuffle": False}
    fit(model, shuffled(), params=manyfit.grid(copy=range(2)), **options)
    assert len(fit(model, shuffled(), params=THREE, **options)) == 3
    assert excused == [2]
