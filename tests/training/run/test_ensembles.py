"""Out-of-fold predictions and ensembles, against what the trials' own models give."""

import dataclasses
import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import manyfit
from kit import LOSS, VALIDATION, X, Y, classifier, here, mlp
from manyfit.training.run import greedy

INLINE = {"processes": 0}


def outputs_of(trial, x=X):
    return np.asarray(trial.load_model().predict_on_batch(x))


def constant(level):
    """Predicts its `level` for every row, and never learns."""
    import keras

    start = keras.initializers.Constant(level)
    layer = keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer=start)
    model = keras.Sequential([keras.Input((6,)), layer], name="same")
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
    return model


def constants(levels, y, **options):
    return here(constant, X, y, params=manyfit.grid(level=levels), **options)


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    """Only the first 60 rows take part."""
    options = {
        "folds": 2,
        "repeats": 2,
        "rows": slice(60),
        "directory": tmp_path_factory.mktemp("f"),
    }
    return here(mlp, X, Y, params=manyfit.grid(lr=[0.001, 0.1]), **options)


def test_each_row_is_predicted_by_the_models_that_validated_on_it(folded, pool):
    got = manyfit.open_run(folded.directory).predict_out_of_fold(X, pool=pool)
    assert [point.params["lr"] for point in folded.summary()] == [0.1, 0.001]
    for point, predictions in zip(folded.summary(), got, strict=True):
        wanted = np.zeros((70, 3))
        for trial in point.trials:
            wanted[trial.validation_rows] += outputs_of(trial)[trial.validation_rows] / 2
        wanted[60:] = np.nan
        np.testing.assert_allclose(predictions, wanted, atol=1e-6)


def test_other_rows_than_those_of_fit_are_refused(folded):
    for x in (X[:65], np.concatenate([X, X])):
        with pytest.raises(ValueError, match=f"has {len(x)} rows, but the folds divide the 70"):
            folded.predict_out_of_fold(x, **INLINE)
    with pytest.raises(ValueError, match="has 40 rows"):
        folded.ensemble(*VALIDATION, **INLINE)
    with pytest.raises(TypeError, match=r"no option 'batch'.*batch_size"):
        folded.predict_out_of_fold(X, batch=3)
    with pytest.raises(ValueError, match="do not tell which rows"):
        constants([0], Y, validation_data=VALIDATION).predict_out_of_fold(X)


def test_a_point_without_models_is_nan_and_joins_no_ensemble():
    results = constants([0, 1], np.zeros(70), folds=2, keep_best=2)
    kept, removed = results.predict_out_of_fold(X, **INLINE)
    assert np.all(kept == 0)
    assert removed.shape == (70, 1)
    assert np.isnan(removed).all()
    with pytest.warns(RuntimeWarning, match="2 of the trials are left out"):
        assert np.all(results.ensemble().predict_on_batch(X) == 0)


@pytest.mark.every_backend_in_soak
def test_the_mean_of_the_best_is_a_model_that_loads_without_manyfit(folded, tmp_path):
    top = folded.top(1)
    assert [trial.params["lr"] for trial in top] == [0.1] * 4
    assert top[0] is top.best is folded.best
    model, wanted = top.ensemble(), np.mean([outputs_of(trial) for trial in top], axis=0)
    accuracy = model.evaluate(X, Y, verbose=0, return_dict=True)["accuracy"]
    assert accuracy == pytest.approx(np.mean(wanted.argmax(1) == Y))

    model.save(tmp_path / "all.keras")
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys; sys.modules['manyfit'] = None; import keras, numpy, warnings\n"
        "warnings.simplefilter('error', UserWarning)\n"
        "model = keras.models.load_model('all.keras')\n"
        "numpy.save('y', model.predict_on_batch(numpy.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), wanted, atol=1e-6)


@pytest.mark.every_backend_in_soak
@pytest.mark.old_stack
def test_members_are_chosen_with_repeats():
    results = constants([0, 4, 100], np.ones(70))
    model = results.ensemble(X, np.ones(70), **INLINE)
    assert model.predict_on_batch(X) == pytest.approx(1)  # Three parts of 0, and one of 4.
    assert sum(layer.name.startswith("member") for layer in model.layers) == 2


def test_the_runs_monitor_chooses_and_else_the_loss():
    y = np.where(np.arange(70) < 56, 0.0, 10.0)  # Its median is 0, and its mean 2.

    def level(**options):
        model = constants([0, 4], y, **options).ensemble(X, y, **INLINE)
        return float(model.predict_on_batch(X[:1])[0, 0])

    assert level(monitor="mae") == 0
    assert level(monitor="mine", mode="max", after=lambda model: {"mine": 1.0}) == pytest.approx(2)


def test_after_folds_a_point_joins_with_all_its_models_by_rows_that_they_have_not_seen():
    def build(knows):
        """One that `knows` has learnt its training rows by heart, and is far off on the others."""
        import keras

        table = np.full((70, 1), 50.0 if knows else 0.0)
        rows = manyfit.current().rows if knows else []
        table[rows, 0] = y[rows]
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(70, 1)])
        model.set_weights([table])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    x, y = np.arange(70), -np.abs(X[:, 0]) - 1
    results = here(build, x, y, params=manyfit.grid(knows=[True, False]), folds=3)
    model = results.ensemble(x, y, **INLINE)
    assert sum(layer.name.startswith("member") for layer in model.layers) == 3
    assert np.all(model.predict_on_batch(x) == 0)


@pytest.mark.every_backend_in_soak
def test_inputs_and_outputs_keep_their_names_and_their_nesting(tmp_path):
    import keras

    def build(units):
        inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((), dtype="int32", name="b")}
        both = [inputs["a"], keras.layers.Embedding(3, 2)(inputs["b"])]
        hidden = keras.layers.Dense(units)(keras.layers.Concatenate()(both))
        heads = [keras.layers.Dense(3, "softmax", name="kind"), keras.layers.Dense(1, name="size")]
        model = keras.Model(inputs, [head(hidden) for head in heads])
        model.compile("adam", {"kind": LOSS, "size": "mse"}, metrics={"kind": ["accuracy"]})
        return model

    x, y = {"a": X, "b": Y}, {"kind": Y, "size": X[:, :1]}
    results = here(build, x, y, params=manyfit.grid(units=[2, 3]), validation_split=0.3)
    results.ensemble().save(tmp_path / "all.keras")
    got = keras.models.load_model(tmp_path / "all.keras").predict_on_batch(x)
    each = [trial.load_model().predict_on_batch(x) for trial in results]
    for mean, *own in zip(got, *each, strict=True):
        np.testing.assert_allclose(mean, np.mean(own, axis=0), atol=1e-6)
    chosen = results.ensemble(x, y, **INLINE).evaluate(x, y, verbose=0, return_dict=True)
    assert "kind_accuracy" in chosen
    assert chosen["loss"] <= min(s["loss"] for s in results.evaluate(x, y, **INLINE)) * 1.05
    assert [part.shape for part in results.predict_out_of_fold(x, **INLINE)[0]] == [
        (70, 3),
        (70, 1),
    ]


@pytest.mark.every_backend_in_soak
def test_subclassed_models_are_joined_too():
    import keras

    class Net(keras.Model):
        def __init__(self, units):
            super().__init__(name="net")
            self.hidden, self.head = keras.layers.Dense(units), keras.layers.Dense(3, "softmax")

        def call(self, x):
            return self.head(self.hidden(x))

    def build(units):
        (model := Net(units)).compile("adam", LOSS)
        return model

    results = here(build, X, Y, params=manyfit.grid(units=[2, 3]))
    wanted = np.mean([outputs_of(trial) for trial in results], axis=0)
    np.testing.assert_allclose(results.ensemble().predict_on_batch(X), wanted, atol=1e-6)


@pytest.mark.every_backend_in_soak
def test_a_data_set_brings_its_own_targets(pool):
    endless = ((X[:rows], np.ones((rows, 1))) for rows in itertools.cycle([30, 7]))
    model = constants([0, 4], np.ones(70)).ensemble(endless, steps=3, pool=pool)
    assert model.predict_on_batch(X) == pytest.approx(1)


def tagger(level):
    """Predicts its `level` for every token, and masks the token 0."""
    import keras

    start = keras.initializers.Constant(level)
    layer = keras.layers.Embedding(2, 1, start, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


@pytest.mark.every_backend_in_soak
@pytest.mark.old_stack
@pytest.mark.parametrize("way", ["arrays", "folds", "a data set"])
def test_masked_tokens_do_not_choose(way):
    x = np.tile([[1, 0, 0, 0], [1, 1, 0, 0]], (6, 1))
    y = np.where(x, 1.0, 4.0)[..., None]
    results = here(
        tagger, x, y, params=manyfit.grid(level=[0, 4]), folds=2 if way == "folds" else None
    )
    data = [iter([(x[:5, :2], y[:5, :2]), (x[5:], y[5:])])] if way == "a data set" else [x, y]
    model = results.ensemble(*data, **INLINE)
    assert model.predict_on_batch(x)[:, 0] == pytest.approx(1)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(0)


def test_the_choice_keeps_its_digits_under_mixed_precision():
    import keras

    x, y = np.ones((4, 2), "int32"), np.full((4, 2, 1), 1001.0)
    results = here(tagger, x, y, params=manyfit.grid(level=[1000, 1004]))
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = results.ensemble(x, y, **INLINE)
    finally:
        keras.config.set_dtype_policy("float32")
    assert model.predict_on_batch(x) == pytest.approx(1001)


def test_a_data_sets_sample_weights_count():
    y = np.where(np.arange(70) < 10, 1.0, 4.0)
    model = constants([0, 4], y).ensemble(iter([(X, y, 1.0 * (y == 1))]), **INLINE)
    assert model.predict_on_batch(X) == pytest.approx(1)


def test_what_cannot_be_joined_is_named():
    results = here({"three": classifier, "one": lambda: constant(0)}, X, Y)
    with pytest.raises(ValueError, match=r"shapes \[\(70, .\)\], and another's"):
        results.ensemble(X, Y, **INLINE)
    with pytest.raises(ValueError, match="cannot be joined"):
        results.ensemble()
    with pytest.raises(ValueError, match="needs the targets"):
        results.ensemble(X, **INLINE)
    with pytest.raises(ValueError, match="must be a whole number from 1, not 0"):
        results.top(0)
    other = dataclasses.replace(results[1], _attached={"columns": "other.json"})
    with pytest.raises(ValueError, match="trained on different columns"):
        manyfit.Results([results[0], other], results.directory, "loss", "min").ensemble()


def test_the_choice_holds_only_a_few_outputs_in_memory():
    size, outputs = 1 << 20, greedy.Outputs()
    tracemalloc.start()
    for number in range(24):
        outputs.add(number, np.full(size // 4, number, "float32"))
    tracemalloc.reset_peak()
    shares = greedy.choose(outputs, lambda mean: (abs(float(mean[-1]) - 2.5),))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shares == {2: 0.5, 3: 0.5}
    assert peak < 8 * size
