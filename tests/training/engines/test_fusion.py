"""Trials that share a program or a group end as they do alone."""

import functools
import os
import sys
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kit
import manyfit
from kit import X, Y, classifier, here, mlp
from manyfit.system.memory import available_memory

#: Whole batches only, for which a trial needs one program.
WHOLE = X[:64], Y[:64]
ANY_DATA_IS_LARGE = {"tuning": {"least_epoch_bytes_to_share": 0}}


@pytest.fixture
def compilations():
    from manyfit.training.engines.programs import programs

    before = programs.compilations
    return lambda: programs.compilations - before


class Fate(keras.callbacks.LearningRateScheduler):
    """What happens as the second epoch begins depends on the trial's `fate`."""

    def __init__(self):
        super().__init__(self.decide)

    def decide(self, epoch, rate):
        fate = manyfit.current().params["fate"] if epoch == 1 else None
        self.model.stop_training = fate == 0.1
        if fate == 0.3:
            raise KeyError("doomed")
        return np.nan if fate == 0.2 else rate


@pytest.mark.every_backend
@pytest.mark.usefixtures("compiles")
def test_members_that_stop_diverge_or_fail_leave_the_others_untouched():
    def build(fate, lr):
        return mlp(lr)

    points = [{"fate": n / 10, "lr": 0.01 + n / 100} for n in (0, 1, 2, 3, 4)]
    options = {"params": points, "epochs": 3, "callbacks": [Fate()], "verbose": 0}
    with manyfit.Pool(1, devices="cpu") as pool, pytest.warns(RuntimeWarning, match="doomed"):
        fused, alone = [
            manyfit.fit(build, *WHOLE, engine=engine, pool=pool, **options)
            for engine in ("fused", "auto")
        ]

    assert [len(trial.history["loss"]) for trial in fused] == [3, 2, 3, 1, 3]
    assert np.isnan(fused[2].history["loss"][-1])
    assert [trial.status for trial in fused] == [trial.status for trial in alone]
    for n in (0, 1, 4):
        assert (fused[n].engine, alone[n].engine) == ("fused", "compiled")
        assert kit.way_of(fused[n]) == "stacked into one program, in a group of 5"
        kit.assert_same_history(fused[n].history, alone[n].history)
        kit.assert_same_weights(fused[n].load_model(), alone[n].load_model())


@pytest.mark.every_backend
@pytest.mark.usefixtures("compiles")
@pytest.mark.engine_may_raise
def test_a_stack_that_fails_half_way_is_dropped_and_its_members_take_turns(monkeypatch):
    from manyfit.training.engines import stacked_steps

    def run(self, chunks, count):
        calls.extend([count] * (chunks[0].form.rows == 32))
        if len(calls) == 4:  # The second of the second epoch.
            raise MemoryError
        stock(self, chunks, count)

    calls, stock = [], stacked_steps.StackedSteps.run
    monkeypatch.setattr(stacked_steps.StackedSteps, "run", run)
    options = {"epochs": 3, "validation_data": (X[:8], Y[:8])}
    points = manyfit.grid(lr=[0.1, 0.01])
    last = here(
        mlp,
        *WHOLE,
        params=points,
        engine="fused",
        shuffle=False,
        tuning={"longest_chunk": 1},
        **options,
    )[-1]
    assert len(calls) == 4
    kit.assert_matches(last, kit.stock(last, mlp, *WHOLE, **options))


@pytest.mark.every_backend_in_soak
@pytest.mark.usefixtures("compiles")
def test_a_stack_validates_too_and_a_wrong_label_raises_keras_own_error():
    options = {"epochs": 2, "validation_data": WHOLE}
    sweep = {"params": manyfit.grid(lr=[0.1, 0.03, 0.01]), "engine": "fused", "shuffle": False}
    last = here(mlp, *WHOLE, **sweep, **options)[-1]
    assert kit.way_of(last) == "stacked into one program, in a group of 3"
    kit.assert_matches(last, kit.stock(last, mlp, *WHOLE, **options))
    if kit.backend() != "jax":  # Which takes any label.
        with pytest.raises(Exception, match=r"label value of 3|Target 3 is out of bounds"):
            here(mlp, X[:64], Y[:64] + 1, **sweep)


def test_groups_that_form_unasked_change_no_bit():
    options = ANY_DATA_IS_LARGE | {"params": manyfit.grid(lr=[0.1, 0.03, 0.01]), "epochs": 2}
    grouped, timed = here(mlp, X, Y, **options), here(mlp, X, Y, timeout=600, **options)
    assert [trial.engine for trial in (*grouped, *timed)] == ["fused"] * 3 + ["compiled"] * 3
    assert "each batch read once for a group of 3" in grouped[0].engine_reason
    for one, other in zip(grouped, timed, strict=True):
        assert one.history == other.history
        np.testing.assert_equal(one.load_model().get_weights(), other.load_model().get_weights())


@pytest.mark.parametrize("role", ["after", "hook", "schedule"])
def test_the_users_code_gets_the_globals_that_its_builder_left(role):
    def build(lr):
        os.environ["LAST_BUILT"] = str(lr)
        return mlp(lr)

    def look(*given):
        assert os.environ.pop("LAST_BUILT") == str(manyfit.current().params["lr"])

    scheduler = keras.callbacks.LearningRateScheduler(lambda *_: look() or 0.1)
    code = {
        "after": {"after": look},
        "hook": {"callbacks": [keras.callbacks.LambdaCallback(on_train_end=look)]},
        "schedule": {"callbacks": [scheduler]},
    }
    trials = here(
        build, *WHOLE, params=manyfit.grid(lr=[0.1, 0.01]), **code[role], **ANY_DATA_IS_LARGE
    )
    assert [(trial.status, trial.engine) for trial in trials] == [("completed", "compiled")] * 2


@pytest.mark.parametrize(
    ("more", "groups"),
    [
        ("pass", True),
        ("import tqdm", False),
        ("if model is None: import tensorflow", False),
        ("if model is None: model.load_weights('best.weights.h5')", False),
    ],
)
def test_the_users_code_keeps_a_trial_alone_only_if_it_may_have_state_elsewhere(fit, more, groups):
    exec(
        f"""if True:
        def build(lr):
            global RATE
            RATE = lr
            return mlp(lr)
        def note(epoch, logs):
            logs["rate"] = RATE
        def after(model):
            {more}
            return dict(rate_after=RATE)
        """,
        cell := {"mlp": mlp},
    )
    trials = fit(
        cell["build"],
        *WHOLE,
        params=manyfit.grid(lr=[n / 64 for n in range(1, 7)]),
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=cell["note"])],
        after=cell["after"],
        engine="fused",
    )
    assert ("fused" in {trial.engine for trial in trials}) == groups
    for trial in trials:
        assert trial.history["rate"] == [trial.metrics["rate_after"]] == [trial.params["lr"]]


def test_a_member_validates_with_the_globals_that_its_own_builder_left(monkeypatch):
    monkeypatch.setitem(sys.modules, "config", types.ModuleType("config"))

    def loss(labels, predicted):
        return sys.modules["config"].scale * keras.losses.get(kit.LOSS)(labels, predicted)

    def build(scale):
        sys.modules["config"].scale = scale
        model = classifier()
        model.compile("sgd", loss)
        return model

    options = ANY_DATA_IS_LARGE | {
        "params": manyfit.grid(scale=[0.25, 0.75]),
        "validation_data": WHOLE,
    }
    grouped, timed = here(build, *WHOLE, **options), here(build, *WHOLE, timeout=600, **options)
    assert grouped[0].engine == "fused" or kit.backend() != "jax"
    for one, other in zip(grouped, timed, strict=True):
        kit.assert_same_history(one.history, other.history)


def test_a_group_is_no_larger_than_its_share_of_the_hosts_memory():
    state = 3 * sum(weight.nbytes for weight in mlp().get_weights())  # With Adam's two moments.
    tuning = {"share_of_memory_for_a_group": 2.5 * state / available_memory(with_swap=False)[0]}
    trials = here(mlp, *WHOLE, repeats=4, engine="fused", tuning=tuning)
    assert {*map(kit.way_of, trials)} == {"stacked into one program, in a group of 2"}


def test_a_group_is_judged_as_one_and_its_losers_are_saved_at_once():
    ended = []

    def note_end(model):
        ended.append((manyfit.current().params["lr"], int(model.optimizer.iterations)))

    points = manyfit.grid(lr=[1e-5, 0.1, 1e-4])
    options = {"epochs": 3, "engine": "fused"}
    trials = here(mlp, *WHOLE, params=points, pruner="asha", after=note_end, **options)
    assert [trial.stop_reason for trial in trials] == ["pruned", None, "pruned"]
    assert ended == [(1e-5, 2), (1e-4, 2), (0.1, 6)]
    (alone,) = here(mlp, *WHOLE, params=points[1:2], **options)
    kit.assert_same_history(trials[1].history, alone.history)


def test_a_group_that_was_cut_off_goes_on_from_its_checkpoints():
    def schedule(epoch, rate):
        with open("epochs", "a") as begun:
            begun.write(str(epoch))
        if epoch == 1 and not os.path.exists("cut"):
            os.mkdir("cut")
            raise KeyboardInterrupt
        return rate / 2

    callbacks = [keras.callbacks.LearningRateScheduler(schedule)]
    options = {"params": manyfit.grid(lr=[0.1, 0.01]), "epochs": 3, "callbacks": callbacks}
    options["engine"] = "fused"
    with pytest.raises(KeyboardInterrupt):
        here(mlp, *WHOLE, directory="run", **options)
    resumed = here(mlp, *WHOLE, directory="run", **options)
    assert Path("epochs").read_text() == "001" + "1122"
    assert [trial.engine for trial in resumed] == ["fused"] * 2
    assert [t.history for t in resumed] == [t.history for t in here(mlp, *WHOLE, **options)]


def test_a_stacked_population_evolves_as_one_that_is_not():
    options = {"params": manyfit.grid(lr=[0.1, 0.03, 1e-3, 1e-4]), "generations": 3, "verbose": 0}
    fused, apart = (
        manyfit.evolve(mlp, *WHOLE, method="pbt", engine=engine, processes=0, **options)
        for engine in ("fused", "auto")
    )
    assert [trial.engine for trial in (*fused, *apart)] == ["fused"] * 4 + ["compiled"] * 4
    for one, other in zip(fused, apart, strict=True):
        assert one.params == other.params
        kit.assert_same_history(one.history, other.history)


@pytest.mark.soak
@pytest.mark.every_backend
def test_one_worker_and_four_give_the_same_bits_where_groups_form():
    generator = np.random.default_rng(0)
    x, y = generator.random((4100, 1024), "float32"), generator.integers(3, size=4100)

    def build(lr):
        body = [layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((1024,)), *body])
        model.compile(keras.optimizers.Adam(lr), kit.LOSS)
        return model

    options = {"params": manyfit.grid(lr=[1e-4, 3e-4, 1e-3, 3e-3]), "epochs": 2, "batch_size": 16}
    one, four = (manyfit.fit(build, x, y, processes=n, verbose=0, **options) for n in (1, 4))
    assert [trial.engine for trial in (*one, *four)] == ["fused"] * 4 + ["compiled"] * 4
    assert [trial.history for trial in one] == [trial.history for trial in four]


@pytest.mark.every_backend
def test_models_that_share_a_metric_take_turns(monkeypatch):
    shared = types.ModuleType("shared")
    shared.metric = keras.metrics.SparseCategoricalAccuracy(name="accuracy")
    monkeypatch.setitem(sys.modules, "shared", shared)

    def build(lr):
        metrics = [sys.modules["shared"].metric]
        return classifier(optimizer=keras.optimizers.SGD(lr), metrics=metrics)

    options = ANY_DATA_IS_LARGE | {"params": manyfit.grid(lr=[0.9, 0.001]), "epochs": 2}
    grouped, timed = here(build, *WHOLE, **options), here(build, *WHOLE, timeout=600, **options)
    assert [trial.history for trial in grouped] == [trial.history for trial in timed]


def test_rates_momenta_and_penalties_share_one_program_on_jax(compilations):
    kit.only_on("jax")

    def build(rate, momentum, penalty):
        dense = layers.Dense(7, kernel_regularizer=keras.regularizers.L2(penalty))
        optimizer = keras.optimizers.SGD(0.1, momentum)
        return classifier(dense, layers.Dropout(rate), optimizer=optimizer)

    points = manyfit.grid(rate=[0.1, 0.5], momentum=[0.5, 0.9], penalty=[0.01, 0.1])[1::3]
    options = {"params": points, "epochs": 2, "shuffle": False}
    alone = here(build, *WHOLE, **options)
    assert compilations() == 1
    fused = here(build, *WHOLE, engine="fused", **options)
    assert compilations() == 2
    for one, other in zip(alone, fused, strict=True):
        kit.assert_same_history(one.history, other.history)
    last = fused[-1]
    kit.assert_matches(last, kit.stock(last, lambda: build(**last.params), *WHOLE, epochs=2))


def test_only_programs_that_are_equal_but_for_scalars_have_one_form():
    kit.only_on("jax")
    import jax
    import jax.numpy as jnp

    from manyfit.training.engines.jax.passes.reading import listing_of
    from manyfit.training.engines.listings.formula import Step

    def lifted(function):
        return Step.of(listing_of(jax.make_jaxpr(function)(X[0], X[1]), 0), None)

    if len({jax.make_jaxpr(lambda a: a.astype(int))(X[0]).eqns[0].ctx for _ in range(2)}) > 1:
        pytest.skip("This JAX has no two equal forms, so each trace is lowered.")
    families = [
        lambda c: lambda a, b: a.astype(int) * np.arange(c, c + 6, dtype="int32"),
        lambda c: lambda a, b: a.astype(int) * c,
        lambda c: lambda a, b: a**c,
        lambda c: lambda a, b: a ** (c + 0.5),
        lambda c: lambda a, b: jnp.roll(a, c),
        lambda c: lambda a, b: a - b if c == 2 else b - a,
        lambda c: lambda a, b: (a, b) if c == 2 else (b, a),
        lambda c: lambda a, b: jax.lax.cond(a[0] > 0, lambda: b * (c + 0.5), lambda: b),
    ]
    for family in families:
        assert lifted(family(2)).formula == lifted(family(2)).formula != lifted(family(3)).formula

    one, other = (lifted(lambda a, b, c=c: jax.nn.relu(a) / c + b * c) for c in (0.3, 0.7))
    assert one.formula == other.formula
    (got,) = one.formula(other.constants, [], X[:2])
    np.testing.assert_allclose(got, np.maximum(X[0], 0) / 0.7 + X[1] * 0.7, rtol=1e-6)


@pytest.mark.every_backend
@pytest.mark.oracle
def test_tensorflows_steps_are_replayed_for_xla_with_the_plain_graphs_masks_and_errors(monkeypatch):
    kit.only_on("tensorflow")
    from manyfit.training.engines.tensorflow.formula_trace import FormulaTrace

    here = functools.partial(kit.here, tuning={"steps_to_replay_for_xla": 2})
    replayed, stock = [], FormulaTrace.compile
    monkeypatch.setattr(FormulaTrace, "compile", lambda *given: replayed.append(1) or stock(*given))

    def build(xla="auto"):
        return classifier(layers.BatchNormalization(), layers.Dropout(0.4), jit_compile=xla)

    here(lambda: build(xla=False), *WHOLE)
    assert not replayed
    options = {"epochs": 3, "shuffle": False, "repeats": 2}
    second = here(build, *WHOLE, **options)[1]
    assert second.jit_compile is False
    wanted = kit.stock(second, build, *WHOLE, epochs=3)
    kit.assert_matches(second, wanted)
    with pytest.raises(Exception, match="label value of 3 which is outside the valid range"):
        here(build, X[:64], Y[:64] + 1)
    assert len(replayed) == 1

    stacked = here(build, *WHOLE, engine="fused", **options)[1]
    assert stacked.engine_reason.startswith("stacked")
    kit.assert_matches(stacked, wanted)
    with pytest.raises(Exception, match="label value of 3 which is outside the valid range"):
        here(build, X[:64], Y[:64] + 1, engine="fused", repeats=2)
