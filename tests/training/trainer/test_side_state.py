"""What a callback changes outside the model is there again when the trial goes on."""

import importlib
import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from levels import ONES, ZEROS, line

import kit
import manyfit

pytestmark = pytest.mark.every_backend


def weighted(weight):
    model = line(2)
    loss = lambda right, got: weight() * keras.ops.mean((right - got) ** 2)  # noqa: E731
    model.compile(keras.optimizers.SGD(0.01), loss)
    return model


def on(hook, action):
    return keras.callbacks.LambdaCallback(**{f"on_epoch_{hook}": lambda epoch, _: action(epoch)})


def captured_variable():
    weight = keras.Variable(1.0, trainable=False)
    return lambda: weighted(lambda: weight), on("end", lambda _: weight.assign(weight * 0.5))


def held_variable():
    class Anneal(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.weight.assign(self.weight * (0.5 if epoch > 1 else 1))

    callback = Anneal()
    weight = callback.weight = keras.Variable(1.0, trainable=False)
    return lambda: weighted(lambda: weight), callback


def held_settings():
    class Anneal(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.settings["weight"] *= 0.5

    callback = Anneal()
    settings = callback.settings = {"weight": 1.0}
    return lambda: weighted(lambda: settings["weight"]), callback


def closure_of_a_schedule():
    rate, factors = 0.1, SimpleNamespace(left=[0.5, 0.4, 0.3, 0.2])

    def schedule(epoch, lr):
        nonlocal rate
        rate *= factors.left.pop()
        return rate

    return lambda: line(2), keras.callbacks.LearningRateScheduler(schedule)


def object_of_a_library():
    counter = itertools.count(1) if sys.version_info < (3, 12) else iter([1, 2, 3, 4])
    return lambda: line(2), keras.callbacks.LearningRateScheduler(lambda _: 0.01 * next(counter))


def planned_by_the_epochs():
    class Decay(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 0.1 * (1 - epoch / self.params["epochs"])

    return lambda: line(2), Decay()


def note(epoch):
    with open("epochs.txt", "a") as file:
        file.write(str(epoch))


@pytest.mark.parametrize(
    ("make", "trained_again"),
    [
        (captured_variable, "23"),
        (held_variable, "23"),
        (held_settings, "23"),
        (closure_of_a_schedule, "23"),
        (object_of_a_library, "0123"),
        (planned_by_the_epochs, "0123"),
    ],
)
def test_a_resumed_trial_is_the_one_that_keras_trains(fit, make, trained_again):
    for epochs in 2, 4:
        build, callback = make()
        Path("epochs.txt").write_text("")
        callbacks = [callback, on("end", note)]
        (trial,) = fit(build, ONES, ZEROS, callbacks=callbacks, epochs=epochs, directory="run")
    assert Path("epochs.txt").read_text() == trained_again
    build, callback = make()
    wanted = kit.stock(trial, build, ONES, ZEROS, callbacks=[callback], epochs=4)
    kit.assert_same_history(trial.history, wanted.history.history)


@pytest.mark.parametrize("make", [captured_variable, closure_of_a_schedule])
def test_a_member_that_is_rebuilt_keeps_it_too(rebuilt, make):
    build, callback = make()
    trial = rebuilt(build, 2, ONES, ZEROS, callbacks=[callback], epochs=4, engine="keras")
    wanted = kit.stock(trial, build, ONES, ZEROS, callbacks=[callback], epochs=4)
    kit.assert_same_history(trial.history, wanted.history.history)


def test_a_copy_of_a_member_has_the_rate_that_a_callback_set(pool):
    class Raise(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["rate"] = self.model.layers[1].rate
            if epoch == 0:
                self.model.layers[1].rate += 0.25

    def build(dropout, scale):
        return kit.mlp(0.01 * scale, dropout)

    points = [{"dropout": 0.125, "scale": scale} for scale in (1, 2)]
    options = {"params": points, "callbacks": [Raise()], "pool": pool, "verbose": 0}
    with manyfit.Population(build, kit.X[:32], kit.Y[:32], **options) as population:
        population.train()
        population[0].copy_from(population[1])
        population[1].set(dropout=0.5)
        population.train()
    assert [trial.history["rate"] for trial in population.finish()] == [
        [0.125, 0.375],
        [0.125, 0.5],
    ]


def test_a_member_is_refused_where_a_rebuild_would_lose_it(rebuilt):
    build, callback = object_of_a_library()
    with pytest.raises(ValueError, match="changed `counter` in a way that is lost"):
        rebuilt(build, 2, ONES, ZEROS, callbacks=[callback], epochs=4)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    name = f"settings_{tmp_path.name}"
    Path(f"{name}.py").write_text(
        "RATE = 1.0\nTABLE = {'rate': 1.0}\nclass Config:\n    rate = 1.0"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.mark.parametrize("way", ["population", "fused", "fused in this process"])
def test_each_member_sees_the_globals_that_its_own_builder_left(pool, settings, way):
    def build(lr, tag):
        settings.RATE = settings.TABLE["rate"] = settings.Config.rate = lr
        os.environ["RATE_OF_THE_MEMBER"] = str(lr)
        return line(2)

    def schedule(epoch, lr):
        in_modules = settings.RATE + settings.TABLE["rate"] + settings.Config.rate
        return (in_modules + float(os.environ["RATE_OF_THE_MEMBER"])) / 4

    rates = [0.05, 0.05, 0.01, 0.001]
    points = [{"lr": lr, "tag": n} for n, lr in enumerate(rates)]
    options = {"params": points, "epochs": 2, "verbose": 0}
    options |= {"processes": 0} if way.endswith("process") else {"pool": pool}
    options["callbacks"] = [keras.callbacks.LearningRateScheduler(schedule)]
    if way == "population":
        results = manyfit.evolve(build, ONES, ZEROS, generations=1, **options)
    else:
        results = manyfit.fit(build, ONES, ZEROS, engine="fused", **options)
    assert [trial.history["learning_rate"][-1] for trial in results] == pytest.approx(rates)


def test_a_trial_does_not_begin_with_what_an_earlier_one_left_in_a_module(fit, settings):
    def schedule(epoch, lr):
        settings.RATE *= 0.1
        return settings.RATE

    callbacks = [keras.callbacks.LearningRateScheduler(schedule)]
    results = fit(lambda: line(2), ONES, ZEROS, repeats=3, callbacks=callbacks)
    assert [trial.history["learning_rate"][0] for trial in results] == pytest.approx([0.1] * 3)


def test_a_parameter_that_a_callback_reads_from_a_global_is_not_only_the_learning_rate(pool):
    left = {}

    def build(lr):
        left["rate"] = lr
        model = line(2)
        model.compile(keras.optimizers.SGD(lr), "mse")
        return model

    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, lr: left["rate"])]
    options = {"params": [{"lr": 0.1}], "callbacks": callbacks, "pool": pool, "verbose": 0}
    with manyfit.Population(build, ONES, ZEROS, **options) as population:
        population.train()
        population[0].set(lr=0.01)
        population.train()
    assert population.finish()[0].history["learning_rate"] == pytest.approx([0.1, 0.01])


@pytest.mark.parametrize("part", [slice(None), slice(4)])
def test_a_change_to_the_sample_weights_is_refused_by_name(fit, part):
    weights = np.ones(len(ONES), "float32")
    held = weights if part == slice(None) else weights[part]
    options = {"params": [{"level": 2}], "sample_weight": weights, "epochs": 2}
    assert fit(line, ONES, ZEROS, callbacks=[on("end", lambda _: held.sum())], **options).best
    with pytest.raises(ValueError, match="A callback has changed `sample_weight`"):
        fit(line, ONES, ZEROS, callbacks=[on("end", lambda _: held.fill(0.5))], **options)


def test_a_change_to_what_a_shared_data_set_reads_is_refused(fit):
    noise = {"size": 0.0, "seen": 0}

    def batches():
        while True:
            yield ONES + noise["size"], ZEROS

    options = {"params": [{"level": 2}], "steps_per_epoch": 1, "epochs": 2}
    assert fit(
        line, batches(), callbacks=[on("end", lambda n: noise.update(seen=n))], **options
    ).best
    with pytest.raises(ValueError, match="A callback has changed `x`, or something that `x` reads"):
        fit(line, batches(), callbacks=[on("end", lambda _: noise.update(size=1.0))], **options)
