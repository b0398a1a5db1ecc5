"""Callbacks between batches keep the compiled program, and act where they would in Keras."""

from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
import manyfit
from kit import X, Y, classifier, here, mlp
from manyfit.training.compat.keras_api import KERAS_VERSION

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]

OPTIONS = {"epochs": 2, "batch_size": 8, "validation_data": (X[:20], Y[:20])}


class Diary(keras.callbacks.Callback):
    """Notes each hook between batches in a file, and halves the rate after every third step."""

    def note(self, *words, logs):
        with open("diary", "a") as file:
            print(*words, *(f"{name} {value:.3f}" for name, value in logs.items()), file=file)

    def on_train_batch_begin(self, batch, logs=None):
        self.note("begin", batch, logs=logs)

    def on_train_batch_end(self, batch, logs=None):
        self.note("end", batch, logs=logs)
        if batch % 3 == 2:
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

    def on_test_batch_end(self, batch, logs=None):
        self.note("test", batch, logs=logs)


def rows():
    for start in range(0, 40, 8):
        yield X[start : start + 8], Y[start : start + 8]


def taken(path):
    text = Path(path).read_text()
    Path(path).unlink()
    return text


@pytest.mark.parametrize("execution", [1, 4])
def test_a_hook_gets_every_batch_with_its_logs_and_may_set_the_rate(execution):
    def build():
        return classifier(keras.layers.Dropout(0.25), steps_per_execution=execution)

    (trial,) = here(build, X, Y, shuffle=False, callbacks=[Diary()], **OPTIONS)
    diary = taken("diary")
    assert trial.engine == "compiled", trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, build, callbacks=[Diary()], **OPTIONS))
    assert diary == taken("diary")


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_a_hook_hears_of_the_batch_that_a_generator_turns_out_not_to_have():
    options = {"callbacks": [Diary()], "steps_per_epoch": 9}
    (trial,) = here(mlp, lambda: rows(), shuffle=False, **options)
    diary = taken("diary")
    assert trial.engine == "compiled", trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, mlp, rows(), None, **options))
    assert diary == taken("diary")


def test_trials_with_a_hook_share_their_program():
    from manyfit.training.engines.programs import programs

    options = {"callbacks": [Diary()], "batch_size": 35}
    here(mlp, X, Y, **options)
    before = programs.compilations
    here(mlp, X, Y, params=manyfit.grid(lr=[0.1, 0.001]), **options)
    assert programs.compilations == before


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_terminate_on_nan_stops_at_the_very_step_in_the_middle_of_a_call(engine, capsys):
    def build(lr):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        model.compile(keras.optimizers.SGD(lr), "mse")
        return model

    data, options = (np.full((40, 1), 20.0), np.zeros((40, 1))), {"epochs": 2, "batch_size": 2}
    options["callbacks"] = [keras.callbacks.TerminateOnNaN()]
    trials = here(build, *data, params=manyfit.grid(lr=[0.0003, 0.9]), engine=engine, **options)
    said = capsys.readouterr().out
    assert [len(trial.history["loss"]) for trial in trials] == [2, 1]
    for trial in trials:
        assert trial.engine == ("fused" if engine == "fused" else "compiled")
        assert "one step to a call" not in trial.engine_reason
        wanted = kit.stock(trial, lambda: build(**trial.params), *data, **options)  # noqa: B023
        kit.assert_matches(trial, wanted)
    assert int(trial.load_model().optimizer.iterations) == int(wanted.optimizer.iterations) < 20
    assert said == capsys.readouterr().out != ""


def test_a_checkpoint_by_steps_has_the_weights_and_the_logs_of_its_step():
    def options(folder):
        name = folder + "/{epoch}-{batch}-{loss:.3f}.weights.h5"
        saver = keras.callbacks.ModelCheckpoint(name, save_weights_only=True, save_freq=7)
        return OPTIONS | {"callbacks": [saver]}

    (trial,) = here(mlp, X, Y, shuffle=False, **options("ours"))
    assert kit.way_of(trial) == "many steps to a call"
    kit.assert_matches(trial, kit.stock(trial, mlp, **options("stock")))
    ours, stock = (sorted(Path(folder).iterdir()) for folder in ("ours", "stock"))
    assert [file.name for file in ours] == [file.name for file in stock] != []
    models = mlp(), mlp()
    for model, file in zip(models, (ours[-1], stock[-1]), strict=True):
        model.optimizer.build(model.trainable_variables)
        model.load_weights(file)
    kit.assert_same_weights(*models)


def test_tensorboard_writes_the_steps_that_it_writes_in_keras():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def options(folder):
        return OPTIONS | {"callbacks": [keras.callbacks.TensorBoard(folder, update_freq=4)]}

    def losses_in(folder):
        events = EventAccumulator(f"{folder}/train").Reload().Tensors("batch_loss")
        return {e.step: np.frombuffer(e.tensor_proto.tensor_content, "f")[0] for e in events}

    (trial,) = here(mlp, X, Y, shuffle=False, **options("ours"))
    kit.assert_matches(trial, kit.stock(trial, mlp, **options("stock")))
    assert len(losses_in("stock")) >= 4
    if KERAS_VERSION >= (3, 16):
        assert kit.way_of(trial) == "many steps to a call"
    assert losses_in("ours") == pytest.approx(losses_in("stock"), rel=1e-5)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    epochs=st.lists(st.integers(1, 30), min_size=1, max_size=3),
    every=st.integers(1, 12),
    execution=st.integers(1, 5),
    longest=st.integers(1, 16),
)
def test_a_quiet_hook_acts_as_if_it_was_called_for_each_execution(
    epochs, every, execution, longest
):
    from manyfit.training.engines.batch_hooks import BatchHooks

    def saver(saves):
        callback = keras.callbacks.ModelCheckpoint("unused.keras", save_freq=every)
        callback._current_epoch = 0
        callback._save_model = lambda epoch, batch, logs: saves.append((batch, logs))
        return callback

    got, wanted = [], []
    hooks, stock = BatchHooks([saver(got)], "train", execution), saver(wanted)
    for steps in epochs:
        for end in range(execution, steps + execution, execution):
            stock.on_train_batch_end(end - 1, {"step": min(end, steps)})
        hooks.rewind()
        logs = {"step": 0}
        while logs["step"] < steps:
            count = min(steps - logs["step"], longest, hooks.steps_allowed())
            logs["step"] += count
            hooks.after(count, logs.copy)
        hooks.finish(logs.copy)
    assert got == wanted


def test_what_a_hook_changes_on_pytorch_counts_from_the_next_step():
    kit.only_on("torch")

    class Anneal(keras.callbacks.Callback):
        def __init__(self, every):
            super().__init__()
            self.every = every

        def on_train_batch_end(self, batch, logs=None):
            if batch % self.every == 0:
                self.model.layers[1].rate *= 0.9

    for every, engine in {8: "compiled", 1: "keras"}.items():
        options = {"epochs": 3, "batch_size": 7, "callbacks": [Anneal(every)]}
        (trial,) = here(mlp, X, Y, shuffle=False, **options)
        assert trial.engine == engine, trial.engine_reason
        kit.assert_matches(trial, kit.stock(trial, mlp, **options))
    assert trial.engine_reason == "a callback keeps changing what the step reads"
