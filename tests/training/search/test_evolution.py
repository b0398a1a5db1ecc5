import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, mlp
from manyfit import ESGD, PBT, evolve
from manyfit.runs import files, lineage
from manyfit.search.population import esgd, stored_state
from manyfit.search.population.state import MemberState

DATA = {"x": X, "y": Y, "validation_data": VALIDATION, "verbose": 0}


def loss_of(model):
    return model.evaluate(*VALIDATION, verbose=0)[0]


@pytest.mark.parametrize(
    "members",
    [
        [{"lr": 10.0**-n} for n in range(1, 6)],
        pytest.param(manyfit.grid(lr=[0.1, 1e-3, 1e-5], dropout=[0, 0.5]), marks=pytest.mark.soak),
        pytest.param(
            manyfit.sample(5, lr=manyfit.log_uniform(1e-5, 0.1), batch_size=[21, 63]),
            marks=pytest.mark.soak,
        ),
    ],
    ids=["list", "grid", "sample"],
)
def test_pbt_replaces_the_weakest_by_the_fittest_and_tells_the_schedule(members, pool):
    results = evolve(
        mlp, X, Y, params=members, method="pbt", generations=4, validation_split=0.1, pool=pool
    )
    generations, cut = lineage.read(results.directory), -(-len(members) // 5)
    for before, after in itertools.pairwise(generations):
        order = np.argsort([member.fitness for member in before.members], kind="stable")
        for place, member in enumerate(after.members):
            (parent,) = member.parents
            factor = member.params["lr"] / before.members[parent].params["lr"]
            if place in order[-cut:]:
                assert parent in order[:cut]
                assert round(factor, 4) in (0.8, 1.2) or member.params["lr"] == 0.1
                siblings = [m.params for m in after.members if m.parents == (parent,)]
                assert siblings.count(member.params) == 1
            else:
                assert (parent, member.params) == (place, before.members[place].params)

    best = results.best
    place = list(results).index(best)
    for epoch, generation in reversed(list(enumerate(generations))):
        ancestor = generation.members[place]
        assert ancestor.fitness == best.history["val_loss"][epoch]
        assert ancestor.params == [params for at, params in best.schedule if at <= epoch][-1]
        (place,) = ancestor.parents or [None]
    loss = best.load_model().evaluate(X[63:], Y[63:], verbose=0)[0]
    assert best.score == pytest.approx(loss, rel=1e-5)


def test_pbt_ends_the_same_after_a_death_in_too_few_places_and_when_resumed(pool, tmp_path):
    def callbacks():
        import keras

        def die(epoch, logs):
            if epoch == 2 and Path(tmp_path, "fuse").exists():
                Path(tmp_path, "fuse").unlink()
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

        return [keras.callbacks.LambdaCallback(on_epoch_end=die)]

    points = manyfit.sample(3, lr=manyfit.log_uniform(1e-3, 1e-1))
    options = {"params": points, "pool": pool, "callbacks": callbacks, **DATA}
    straight = evolve(mlp, generations=3, **options)
    evolve(mlp, generations=2, directory="run", **options)
    Path(tmp_path, "fuse").touch()
    resumed = evolve(mlp, generations=3, directory="run", per_worker=1, **options)

    assert not Path(tmp_path, "fuse").exists()
    assert max(len(trial.schedule) for trial in straight) > 1
    for one, other in zip(straight, resumed, strict=True):
        assert (one.params, one.schedule) == (other.params, other.schedule)
        kit.assert_same_history(other.history, one.history)
    assert manyfit.open_run("run").best.schedule == straight.best.schedule
    with pytest.raises(ValueError, match="began with epochs=1"):
        evolve(mlp, generations=4, epochs=2, directory="run", **options)


def test_pbt_replaces_members_that_fail_or_diverge_and_keeps_the_shapes(pool):
    def build(lr, units, harm=1):
        import keras

        if units == 0:
            raise ArithmeticError("no units")
        return kit.classifier(keras.layers.Dense(units), optimizer=keras.optimizers.Adam(lr * harm))

    fit = {"lr": 0.01, "units": 8}
    points = [{"lr": 0.02, "units": 0}, fit, {**fit, "harm": float("nan")}]
    method = PBT(resample=1, explore=["lr", "units"])
    with pytest.warns(RuntimeWarning, match="member-0 has ended.*no units"):
        results = evolve(build, params=points, generations=2, method=method, pool=pool, **DATA)
    assert [(t.status, t.params["units"]) for t in results] == [("completed", 8)] * 3
    assert {t.params["lr"] for t in results} == {0.01, 0.02}
    assert all(
        np.isfinite(t.history["loss"]).all() and len(t.history["loss"]) == 2 for t in results
    )


@pytest.mark.parametrize(
    ("method", "value", "axis", "outcomes"),
    [
        (PBT(), 0.01, manyfit.log_uniform(1e-4, 1e-1), {0.008, 0.012}),
        (PBT(), 0.1, manyfit.log_uniform(1e-4, 1e-1), {0.08, 0.1}),
        (PBT(), 0.9, [0.5, 0.9], {0.72, 0.9}),
        (PBT(), 32, [32, 128], {32, 128}),
        (PBT(), 0.0, [0.0, 0.5], {0.0, 0.5}),
        (PBT(), 0, manyfit.uniform(0, 2, integer=True), {0, 1, 2}),
        (PBT(), -2, manyfit.uniform(-9, 9, integer=True), {-3, -1}),
        (PBT(factors=[1.1]), 50, manyfit.uniform(1, 99, integer=True), {55}),
        (PBT(resample=0), 32, [32, 128], {32}),
        (PBT(resample=0.5), 0.1, [0.1, 0.5], {0.08, 0.12, 0.1, 0.5}),
        (PBT(resample=1), 2, manyfit.uniform(1, 5, integer=True), {1, 2, 3, 4, 5}),
    ],
)
def test_pbt_explores_by_a_factor_or_by_drawing_anew(method, value, axis, outcomes):
    rng = np.random.default_rng(0)
    assert {method._changed(value, axis, rng) for _ in range(200)} == outcomes


@pytest.mark.soak
def test_the_best_fitness_of_evolutionary_sgd_never_worsens(pool):
    """Most draws wreck a member, and so does most of the noise."""
    rates = (0.1, 50.0, float("nan"))
    method = ESGD(optimizers=[{"name": "sgd", "learning_rate": r} for r in rates], mutation=0.3)
    options = {"params": manyfit.grid(lr=[0.01] * 3), "method": method, "pool": pool, **DATA}
    results = evolve(mlp, generations=5, **options)
    generations = lineage.read(results.directory)
    best = [min(member.fitness for member in g.members) for g in generations]

    assert best == sorted(best, reverse=True)
    assert best[-1] < best[0]
    assert any(len(member.parents) == 2 for g in generations for member in g.members)
    assert results.best.score == best[-1]
    assert {len(values) for trial in results for values in trial.history.values()} == {5}
    assert results.best.score == pytest.approx(loss_of(results.best.load_model()), rel=1e-5)

    evolve(mlp, generations=3, directory="run", **options)
    resumed = evolve(mlp, generations=5, directory="run", **options)
    assert [t.score for t in resumed] == pytest.approx([t.score for t in results], rel=1e-5)


@pytest.mark.soak
@pytest.mark.parametrize("monitor", ["loss", "val_accuracy"])
def test_evolutionary_sgd_keeps_its_best_by_any_metric_with_its_own_optimizers(monitor, pool):
    members = [{"lr": 0.01}, {"lr": 30.0, "dropout": 0.5}, {"lr": 0.1}][: 2 + (monitor != "loss")]
    options = {"params": members, "generations": 2, "epochs": 2, "monitor": monitor, **DATA}
    results = evolve(mlp, method="esgd", per_worker=1, pool=pool, **options)
    generations, sign = lineage.read(results.directory), 1 if monitor == "loss" else -1
    best = [min(sign * member.fitness for member in g.members) for g in generations]

    assert best == sorted(best, reverse=True)
    assert sign * results.best.score == best[-1]
    assert len({m.params.get("optimizer") for g in generations for m in g.members}) > 1
    for trial in results:
        loss, accuracy = trial.load_model().evaluate(
            *((X, Y) if monitor == "loss" else VALIDATION), verbose=0
        )
        assert trial.score == pytest.approx(loss if monitor == "loss" else accuracy, rel=1e-5)
        assert {len(values) for values in trial.history.values()} == {4}


@pytest.mark.soak
def test_evolutionary_sgd_refuses_members_of_two_architectures(pool):
    def build(depth):
        import keras

        return kit.classifier(*[keras.layers.Dense(8) for _ in range(depth)])

    with pytest.raises(ValueError, match="member-1 has another architecture than member-0"):
        evolve(build, params=manyfit.grid(depth=[0, 1]), method="esgd", pool=pool, **DATA)


def test_an_offspring_is_its_parents_mean_with_noise_only_on_what_trains():
    one = [np.zeros(9999, "float32"), np.ones(2, "float32"), np.array(3)]
    other = [np.full(9999, 2, "float32"), np.full(2, 3, "float32"), np.array(5)]
    kernel, variance, count = esgd.recombine([one, other], [True, False, False], 0.1, seed=0)
    assert (kernel.mean(), kernel.std()) == pytest.approx((1, 0.1), abs=0.005)
    assert (kernel.dtype, variance.tolist(), count) == ("float32", [2, 2], 3)


@pytest.mark.parametrize(
    ("fitnesses", "mode", "shares"),
    [([1, 3], "max", [1, 3]), ([1, 3], "min", [3, 1]), ([-5, 0], "min", [2, 1])],
)
def test_the_fitter_member_is_the_likelier_parent(fitnesses, mode, shares):
    assert esgd.roulette(fitnesses, mode) == pytest.approx(np.divide(shares, sum(shares)))


@pytest.mark.soak
def test_a_time_budget_ends_an_evolution_between_generations(pool):
    def slow():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(pause()))]

    def pause():
        return float(file.read_text())

    file = Path("pause").absolute()
    options = {"params": manyfit.grid(lr=[0.01, 0.1]), "callbacks": slow, "pool": pool, **DATA}
    file.write_text("0")
    evolve(mlp, generations=1, directory="run", **options)
    evolve(mlp, generations=2, directory="run", time_budget=1e-3, **options)
    assert len(lineage.read(Path("run"))) == 1  # That was cut, and has done no harm.
    file.write_text("12")
    results = evolve(mlp, generations=9, directory="run", time_budget=23, **options)
    assert [(t.status, len(t.history["loss"])) for t in results] == [("completed", 2)] * 2


@pytest.mark.soak
def test_a_data_set_evolves_unless_each_generation_would_see_the_same_part(pool):
    def batches():
        import keras

        class Batches(keras.utils.PyDataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return X[index * 32 : index * 32 + 32], Y[index * 32 : index * 32 + 32]

        return Batches()

    options = {**DATA, "x": batches, "y": None, "params": manyfit.grid(lr=[0.1, 1e-6])}
    first, second = evolve(mlp, generations=2, pool=pool, **options)
    assert first.history["loss"][0] == second.history["loss"][0]
    with pytest.raises(ValueError, match="cannot read a data set by `steps_per_epoch`"):
        evolve(mlp, steps_per_epoch=1, pool=pool, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"params": [{"lr": 0.1}]}, "at least 2, and this one has 1"),
        ({"params": None, "method": "esgd"}, "at least 2, and this one has 1"),
        ({"method": ESGD(parents=3)}, "at least 3, and this one has 2"),
        ({"params": []}, "is empty"),
        ({"method": "cma"}, "`method` must be"),
        ({"method": PBT(explore=["rate"])}, "names 'rate'"),
        ({"generations": 0}, "`generations` must be"),
        ({"params": manyfit.grid(epochs=[1, 2])}, "train in step"),
        ({"folds": 3}, "takes no `folds`"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        evolve(mlp, **{"params": manyfit.grid(lr=[0.1, 0.2]), **DATA, **options})
    assert not Path("manyfit-runs").exists()


def test_a_population_with_a_long_axis_and_a_large_parameter_starts_and_resumes():
    def build(lr, shop, table, words):
        assert table.shape == (200, 100)
        return mlp(lr)

    axes = {"lr": [0.01, 0.02], "shop": range(30_000), "table": [np.zeros((200, 100))]}
    axes["words"] = [[f"word {n}" for n in range(20_000)]]
    options = {
        "params": manyfit.sample(2, **axes),
        "directory": "run",
        "processes": 0,
        "verbose": 0,
    }
    for generations in (1, 2):
        results = evolve(build, X, Y, generations=generations, **options)
    assert [len(trial.history["loss"]) for trial in results] == [2, 2]
    assert max(path.stat().st_size for path in Path("run").rglob("*.json")) < 20_000


def test_large_parameters_that_differ_only_inside_are_resumed_as_themselves():
    given = [np.ones(20_000), np.ones(20_000)]
    given[1][100:200] = 0
    later = np.ones(20_000)
    later[200:400] = 0
    known = {"mask": given}
    for mask in (*given, later):
        saved = files.to_json(stored_state.note_of(MemberState({"mask": mask}), known))
        assert (len(saved) > 20_000) == (mask is later)
        known_then = {"mask": [each.copy() for each in given]}
        state = stored_state.state_from(files.from_json(saved, Path("mark")), None, known_then)
        np.testing.assert_array_equal(state.params["mask"], mask)
