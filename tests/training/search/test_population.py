import os
import signal

import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, mlp
from manyfit import Population
from manyfit.runs import lineage

DATA = {"x": X, "y": Y, "validation_data": VALIDATION, "verbose": 0}


def counted(log):
    def build(step=0.01, dropout=0.25):
        with open(log, "a") as file:
            file.write(".")
        return mlp(step, dropout)

    return build


def loss_of(model):
    return model.evaluate(*VALIDATION, verbose=0)[0]


@pytest.mark.every_backend_in_soak
def test_a_copy_with_another_rate_trains_as_stock_keras_and_is_not_rebuilt(tmp_path):
    from manyfit.training.engines.programs import programs

    builds, points = tmp_path / "builds", manyfit.grid(step=[0.01, 0.5])
    # Of two workers, the first to start might hold both members in turn.
    options = {"params": points, "shuffle": False, "processes": 0, **DATA}
    compilations = []
    with Population(counted(builds), **options) as population:
        first, second = population
        for rate in (0.03, 0.002):
            population.train()
            compilations.append(programs.compilations)
            second.copy_from(first)
            second.set(step=rate)
        population.train()
    results = population.finish()

    assert builds.read_text() == "..."  # One for each, and one to see what `step` is.
    assert programs.compilations == compilations[0]
    model = kit.stock(results[0], mlp, epochs=2)
    model.optimizer.learning_rate = 0.002
    if kit.backend() != "torch":  # There, a second `fit` draws other masks.
        model.fit(X, Y, shuffle=False, verbose=0)
        kit.assert_same_weights(results[1].load_model(), model)
    assert results[1].history["loss"][:2] == results[0].history["loss"][:2]
    assert results[1].schedule == [(0, {"step": 0.01}), (2, {"step": 0.002})]
    assert results[1].score == pytest.approx(loss_of(results[1].load_model()), rel=1e-5)
    parents = [g.members[1].parents for g in lineage.read(results.directory)]
    assert parents == [(), (0,), (0,)]


def test_a_parameter_has_its_real_effect_whatever_its_name(pool):
    def build(lr, units=8):
        import keras

        optimizer = keras.optimizers.SGD(lr, weight_decay=lr * 10)
        return kit.classifier(keras.layers.Dense(units), optimizer=optimizer)

    points = [{"lr": 0.01}, {"lr": 0.01, "units": 4}]
    with Population(build, params=points, shuffle=False, pool=pool, **DATA) as population:
        first, second = population
        population.train()
        before = first.get_weights()
        with pytest.raises(ValueError, match="units=5 makes another architecture"):
            first.set(units=5)
        with pytest.raises(ValueError, match="another architecture than member-1"):
            second.set_weights(before)
        with pytest.raises(TypeError, match="Nobody takes"):
            first.set(rate=0.1)
        with pytest.raises(ValueError, match="no optimizer 'adamant'"):
            first.set_optimizer("adamant")
        first.set(lr=0.1)
        second.copy_from(first)
        second.set_optimizer("adam", learning_rate=0.05)
        population.train()
    results = population.finish()

    import keras

    for trial, optimizer in zip(results, (None, keras.optimizers.Adam(0.05)), strict=True):
        model = build(0.1)
        if optimizer:
            model.compile(optimizer, kit.LOSS)
        model.set_weights(before)
        model.fit(X, Y, shuffle=False, verbose=0)
        kit.assert_same_weights(trial.load_model(), model)
    assert type(results[1].load_model().optimizer).__name__ == "Adam"


def test_a_fitness_and_a_score_describe_weights_that_were_set(pool):
    with Population(mlp, params=manyfit.grid(lr=[0.01, 0.1]), pool=pool, **DATA) as population:
        population.train()
        population[0].set_weights([w * 0 for w in population[0].get_weights()])
        assert population[0].fitness == pytest.approx(np.log(3))
        population[1].copy_from(population[0])
    assert [trial.score for trial in population.finish()] == pytest.approx([np.log(3)] * 2)


@pytest.mark.every_backend
def test_a_copy_goes_on_exactly_as_its_source_with_or_without_a_rebuild(pool):
    def build(lr, dropout):
        import keras

        between = keras.layers.BatchNormalization(), keras.layers.Dropout(dropout)
        return kit.classifier(*between, optimizer=keras.optimizers.SGD(lr, momentum=0.9))

    def callbacks():
        import keras

        never_enough = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9)
        return [never_enough, keras.callbacks.CSVLogger(f"{manyfit.current().directory}/log.csv")]

    points = [{"lr": 0.1, "dropout": 0.25}, {"lr": 0.3, "dropout": 0.25}, {"lr": 0.3, "dropout": 0}]
    options = {"params": points, "callbacks": callbacks, "batch_size": 35, "pool": pool, **DATA}
    with Population(build, **options) as population:
        population.train(2)
        for member in population:
            member.copy_from(population[0])
        population.train(2)
    source, *copies = population.finish()

    assert source.history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05, 0.025])
    for copy in copies:
        assert (copy.params, copy.schedule) == (points[0], [(0, points[0])])
        kit.assert_same_history(copy.history, source.history)
        assert len((copy.directory / "log.csv").read_text().split()) == 1 + 4


@pytest.mark.soak
def test_a_loop_goes_on_after_a_death_between_generations_and_after_an_error(pool):
    def loop(directory, mishap=lambda population: None):
        options = {"params": manyfit.grid(lr=[0.01, 0.1, 0.3]), "pool": pool, **DATA}
        with Population(mlp, directory=directory, **options) as population:
            while population.generation < 3:
                best, *_, worst = population.ranked() if population.generation else population
                worst.copy_from(best)
                worst.set(lr=best.params["lr"] / 2)
                mishap(population)
                population.train()
        return population.finish()

    def mishap(population):
        if population.generation == 1:
            os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
        if population.generation == 2:
            population[0].set_weights([w * 0 for w in population[0].get_weights()])
            assert population[0].fitness == pytest.approx(np.log(3))
            raise ArithmeticError

    straight, victim = loop("straight"), pool.apply(os.getpid)
    with pytest.raises(ArithmeticError):
        loop("cut", mishap)
    for one, other in zip(straight, loop("cut"), strict=True):
        assert one.schedule == other.schedule
        kit.assert_same_history(other.history, one.history)


@pytest.mark.soak
def test_a_layer_that_a_parameter_freezes_keeps_its_weights(pool):
    def build(is_frozen):
        import keras

        return kit.classifier(keras.layers.Dense(1, trainable=not is_frozen))

    with Population(build, params=[{"is_frozen": False}], pool=pool, **DATA) as population:
        (member,) = population
        population.train()
        before = member.get_weights()
        member.set(is_frozen=True)
        population.train()
        has_moved = [(a != b).any() for a, b in zip(before, member.get_weights(), strict=True)]
    assert has_moved == [True, True, False, False, True, True]


@pytest.mark.soak
def test_compiled_models_are_members_and_get_their_weights_back(pool):
    models = [mlp(0.1), mlp(0.0)]
    with Population(models, pool=pool, **DATA) as population:
        population.train()
        with pytest.raises(ValueError, match="use `set_weights`"):
            population[1].copy_from(population[0])
        population[1].set_weights(population[0].get_weights())
        population[1].set_optimizer("sgd", learning_rate=0.0)
    kit.assert_same_weights(models[1], models[0])
    assert population.finish()[1].score == pytest.approx(loss_of(models[0]), rel=1e-5)
    with pytest.raises(RuntimeError, match="has finished"):
        population.train()


@pytest.mark.soak
def test_a_member_that_a_callback_stopped_keeps_its_last_parameters_when_resumed(pool):
    def callbacks(lr):
        import keras

        return [keras.callbacks.EarlyStopping(min_delta=9)] if lr == 0.5 else []

    options = {"params": manyfit.grid(lr=[0.01, 0.1]), "callbacks": callbacks, "pool": pool, **DATA}
    with Population(mlp, directory="run", **options) as population:
        population[1].set(lr=0.5)
        assert population.train(3)[1] is None
        with pytest.raises(RuntimeError, match="member-1 has ended"):
            population[1].set(lr=0.1)
    with Population(mlp, directory="run", **options) as resumed:
        resumed.train()
    found = [(trial.params["lr"], len(trial.history["loss"])) for trial in resumed.finish()]
    assert found == [(0.01, 4), (0.5, 2)]


@pytest.mark.soak
def test_members_stay_in_one_worker_of_a_gpu(machine, tmp_path):
    machine("t")
    builds, points = tmp_path / "builds", manyfit.grid(step=[0.01, 0.1, 0.5])
    with Population(counted(builds), params=points, **DATA) as population:
        population.train()
        population.train()
    assert builds.read_text() == "..."


@pytest.mark.soak
def test_a_copy_takes_the_rate_of_an_optimizer_that_was_set(pool):
    with Population(mlp, params=manyfit.grid(dropout=[0, 0]), pool=pool, **DATA) as population:
        for member, rate in zip(population, (0.1, 0.0), strict=True):
            member.set_optimizer("sgd", learning_rate=rate, momentum=0.9)
        population.train()
        population[1].copy_from(population[0])
        source, copy = population.train()
    assert copy == pytest.approx(source, rel=1e-5)
