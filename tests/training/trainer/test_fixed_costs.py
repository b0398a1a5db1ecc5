"""What a trial does beside its steps is done in few operations, and gives what Keras's way does."""

import keras
import numpy as np
import pytest

import kit
from kit import X, Y
from manyfit.training.compat import metrics, reading
from manyfit.training.compat.keras_api import IS_KERAS_2, to_numpy
from manyfit.training.compat.model_state import variables_of
from manyfit.training.trainer import saving
from manyfit.training.trainer.checkpoints import CheckpointSchedule

keras_3_only = pytest.mark.skipif(IS_KERAS_2, reason="only the compiled engine does this")


def measured_model(*more_metrics):
    """A model with two outputs, whose metrics have values."""
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    own = {"a": ["mae", keras.metrics.RootMeanSquaredError(), *more_metrics], "b": ["mae"]}
    model.compile("sgd", ["mse", "mse"], metrics=own, weighted_metrics={"a": ["mae"], "b": []})
    model._symbolic_build(data_batch=(X[:4], (X[:4, :1], X[:4, :1])))
    for number, variable in enumerate(model.metrics_variables):
        variable.assign(np.full(variable.shape, 0.7 * (number % 7)))
    return model


def as_floats(logs):
    return [(name, float(value)) for name, value in logs.items()]


@keras_3_only
def test_metrics_are_read_and_reset_as_keras_does():
    model = measured_model()
    wanted = as_floats(model.get_metrics_result())
    assert as_floats(metrics.metrics_result(model)) == wanted
    assert metrics.metric_names(model) == [name for name, _ in wanted]
    assert as_floats(model.get_metrics_result()) == wanted

    metrics.reset_metrics(model)
    assert not any(to_numpy(variable).any() for variable in model.metrics_variables)
    assert as_floats(metrics.metrics_result(model)) == as_floats(model.get_metrics_result())
    first, *others = model.metrics_variables
    first.assign_add(1)
    assert not any(to_numpy(variable).any() for variable in others)


@keras_3_only
def test_a_metric_of_the_users_resets_itself_and_gets_tensors_of_the_others():
    class Running(keras.metrics.MeanAbsoluteError):
        def reset_state(self):
            self.count.assign(5)

        def result(self):
            return keras.ops.convert_to_tensor(keras.ops.is_tensor(other.result()))

    other, running = keras.metrics.MeanSquaredError(), Running(name="running")
    model = measured_model(other, running)
    assert metrics.metrics_result(model)["a_running"]
    metrics.reset_metrics(model)
    assert to_numpy(running.count) == 5


@pytest.mark.parametrize("host", ["cpu", "none, so that the CPU is read as a GPU is"])
def test_variables_that_are_read_together_are_copies_with_their_own_shapes(host, monkeypatch):
    monkeypatch.setattr(reading, "_HOST", host)
    monkeypatch.setattr(reading, "_MOST_VALUES", 60)
    variables = variables_of(kit.mlp())
    wanted = [*map(to_numpy, variables)]
    for _ in range(2):
        values = reading.values_of(variables)
        assert [(v.dtype, v.shape) for v in values] == [(v.dtype, v.shape) for v in wanted]
        for value, same in zip(values, wanted, strict=True):
            np.testing.assert_array_equal(value, same)
            value[...] = 7


def test_a_group_spends_no_more_of_its_time_on_checkpoints_than_one_trial_may():
    now, spent = [0.0], 0.0
    schedules = [CheckpointSchedule(0.02, clock=lambda: now[0]) for _ in range(64)]
    for _ in range(400):
        now[0] += 0.25
        for schedule in (schedule for schedule in schedules if schedule.is_due):
            with schedule.taking(len(schedules)):
                now[0] += 0.002
            spent += 0.002
    assert 0.03 < spent / now[0] <= 0.055


@keras_3_only
def test_saving_makes_no_optimizer_to_learn_its_attributes_again(tmp_path, monkeypatch):
    model, made, stock = kit.mlp(), [], keras.optimizers.Optimizer.__init__
    model.optimizer.build(model.trainable_variables)
    first = saving.save(model, tmp_path)

    def __init__(self, *arguments, **options):
        made.append(self)
        stock(self, *arguments, **options)

    monkeypatch.setattr(keras.optimizers.Optimizer, "__init__", __init__)
    assert len(saving.save(model, tmp_path).content) == len(first.content)
    assert not made


def test_a_model_is_looked_at_once_for_all_its_steps(tmp_path, monkeypatch):
    kit.only_on("jax")
    from manyfit.training.engines import recall

    looks, digest_of = [], recall._digest_of
    monkeypatch.setattr(recall, "_digest_of", lambda m: looks.append(m) or digest_of(m))
    params = [{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}]
    kit.here(kit.mlp, X, Y, params=params, validation_data=kit.VALIDATION, directory=tmp_path)
    assert looks.count(looks[-1]) == 1
