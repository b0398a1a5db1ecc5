"""Resident trials end the same when they pause, are rebuilt, or advance in groups."""

import os
import time

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, classifier, mlp
from manyfit.scheduler import Scheduler, decisions
from manyfit.training.run import executor_setup, run, trial_table
from manyfit.training.run.fit import arguments_of
from manyfit.training.spec import member_commands as commands


@pytest.fixture
def steer(monkeypatch):
    """Give `fit`'s scheduler other settings, and note its decisions."""

    def steer(**settings):
        decided = []

        class Steered(Scheduler):
            def __init__(self, *given, **own):
                super().__init__(*given, **own | settings)

            def handle(self, *given):
                decided.extend(new := super().handle(*given))
                return new

        monkeypatch.setattr(executor_setup, "Scheduler", Steered)
        return decided

    return steer


def stateful(slot=None):
    optimizer = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
    return classifier(
        keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), optimizer=optimizer
    )


class Birth:
    """No snapshot holds this object, so a rebuilt model gets a new one."""

    def __init__(self):
        self.time = time.time()


class Witness(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["born"] = vars(self.model).setdefault("_born", Birth()).time
        logs["luck"] = np.random.random()


def without_birth(history):
    return {name: values for name, values in history.items() if name != "born"}


@pytest.mark.every_backend
@pytest.mark.parametrize("engine", ["auto", "keras"])
def test_a_trial_that_is_rebuilt_from_a_snapshot_ends_the_same(fit, rebuilt, engine):
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.EarlyStopping(patience=4),
        Witness(),
    ]
    options = {"epochs": 20, "callbacks": callbacks, "engine": engine}
    (stayed,) = fit(stateful, X, Y, validation_data=VALIDATION, **options)
    moved = rebuilt(stateful, after=2, validation_data=VALIDATION, **options)

    births = moved.history["born"]
    assert births[0] == births[1] != births[2] == births[-1]
    assert len(births) < 20
    assert without_birth(moved.history) == without_birth(stayed.history)
    assert moved.score == stayed.score
    kit.assert_same_weights(moved.load_model(), stayed.load_model())


class DiesOnce(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if epoch == 2 and not (grave := manyfit.current().directory / "grave").exists():
            grave.touch()
            os._exit(1)


class Diary(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.file = (manyfit.current().directory / "diary").open("w")

    def on_epoch_end(self, epoch, logs):
        print(epoch, file=self.file, flush=True)


def test_a_trial_whose_callbacks_cannot_be_restored_starts_over(fit):
    (moved,) = fit(mlp, X, Y, epochs=4, callbacks=[Witness(), Diary(), DiesOnce()])
    assert (moved.directory / "grave").exists()
    assert len(set(moved.history["born"])) == 1
    assert len(moved.history["loss"]) == 4
    assert (moved.directory / "diary").read_text().split() == ["0", "1", "2", "3"]


def changing(change):
    def on_epoch_end(self, epoch, logs):
        if epoch == 0:
            change(self.model)

    return type("Changing", (keras.callbacks.Callback,), {"on_epoch_end": on_epoch_end})()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.optimizer, "clipvalue", 1e-9),
        lambda model: model.compile("sgd", kit.LOSS),
    ],
    ids=["clipped", "compiled anew"],
)
def test_a_retried_trial_keeps_what_a_callback_did_to_its_model(fit, change):
    options = {"epochs": 4, "seed": 0}
    (straight,) = fit(mlp, X, Y, callbacks=[changing(change)], **options)
    (retried,) = fit(mlp, X, Y, callbacks=[changing(change), DiesOnce()], **options)
    assert (retried.directory / "grave").exists()
    kit.assert_same_weights(retried.load_model(), straight.load_model())


@pytest.mark.old_stack
def test_a_trial_that_goes_on_from_a_backup_gets_the_batches_of_its_epoch(fit, tmp_path):
    def train(fails_in):
        failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: 1 / (n - fails_in))
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), failing]
        return fit(kit.classifier, X, Y, epochs=4, seed=0, callbacks=callbacks)[0]

    straight = train(fails_in=-1)
    with pytest.raises(ZeroDivisionError):
        train(fails_in=2)
    assert train(fails_in=-1).history["loss"] == pytest.approx(straight.history["loss"][2:])


# A snapshot of Keras 2 cannot hold the state of `mlp`'s dropout.
@pytest.mark.parametrize("build", [mlp, pytest.param(kit.classifier, marks=pytest.mark.old_stack)])
def test_a_snapshot_wins_over_the_later_epoch_of_a_backup(rebuilt, monkeypatch, build):
    first = {}
    keep = trial_table.TrialTable.checkpoint
    monkeypatch.setattr(
        trial_table.TrialTable,
        "checkpoint",
        lambda self, *taken: first.setdefault("", taken) is taken and keep(self, *taken),
    )
    backup = keras.callbacks.BackupAndRestore("backup")
    moved = rebuilt(build, after=3, epochs=4, shuffle=False, callbacks=[backup])
    kit.assert_matches(moved, kit.stock(moved, build, epochs=4))


@pytest.mark.every_backend
def test_trials_of_one_program_advance_as_one_group_and_end_as_they_do_alone(fit, steer):
    kit.only_on("jax", "tensorflow")
    points = [{"lr": 0.1}, {"lr": 0.1, "dropout": 0.0}, {"lr": 0.01, "epochs": 2}]
    options = {"params": points, "epochs": 3, "validation_data": VALIDATION}
    alone = fit(mlp, X, Y, callbacks=[Witness()], **options)
    decided = steer(capacity=3)
    together = fit(mlp, X, Y, callbacks=[Witness()], **options)

    assert [d.trials for d in decided if isinstance(d, decisions.Advance)] == [(0, 2), (1,)]
    for one, other in zip(alone, together, strict=True):
        assert without_birth(one.history) == without_birth(other.history)
        kit.assert_same_weights(one.load_model(), other.load_model())


def test_a_member_that_fails_leaves_its_group_untouched(fit, steer):
    def callbacks(last):
        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (last - epoch))]

    (alone,) = fit(mlp, X, Y, epochs=3)
    decided = steer(capacity=2)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        results = fit(mlp, X, Y, epochs=3, params=manyfit.grid(last=[1, 9]), callbacks=callbacks)
    assert decisions.Advance(decided[0].slot, (0, 1), None) in decided
    assert results[1].history == alone.history


def test_held_trials_take_turns_in_too_few_places_and_end_as_if_never_paused(fit, pool):
    points = manyfit.grid(slot=range(3))
    options = {"epochs": 4, "validation_data": VALIDATION, "verbose": 0}
    (straight,) = fit(stateful, X, Y, **options)
    with run.Run(arguments_of(stateful, X, Y, pool=pool, **options), points, holds=1) as held:
        for epoch in (1, 2, 3):
            held.advance(dict.fromkeys(range(3), epoch))
        asked = held.send(1, commands.GetMode())
        mistaken = held.send(1, commands.Evaluate(weights=[]))
        held.advance(dict.fromkeys(range(3)))
    first, second, third = held.results()

    assert (asked.result(), type(mistaken.exception())) == ("min", RuntimeError)
    assert first.history == second.history == third.history == straight.history
