"""Small data and models for the tests of `fit`, and the oracle that every engine must match."""

import numpy as np
import pytest
from packaging.version import Version

_generator = np.random.default_rng(0)
#: 70 rows: in batches of 32 or 16, the last one is partial.
X = _generator.normal(size=(70, 6)).astype("float32")
Y = (X[:, 0] > 0).astype("int64") + (X[:, 1] > 0.5)
VALIDATION = (_generator.normal(size=(40, 6)).astype("float32"), _generator.integers(3, size=40))
LOSS = "sparse_categorical_crossentropy"


def classifier(*between, optimizer="adam", metrics=("accuracy",), **compile_options):
    import keras

    layers = [keras.layers.Dense(8, "tanh"), *between, keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6,)), *layers])
    model.compile(optimizer, LOSS, metrics=list(metrics) or None, **compile_options)
    return model


def mlp(lr=0.01, dropout=0.25):
    import keras

    return classifier(keras.layers.Dropout(dropout), optimizer=keras.optimizers.Adam(lr))


def here(build, *data, **options):
    """`fit` in this process."""
    return fit_tuned(build, *data, **options | {"processes": 0, "verbose": 0})


def fit_tuned(build, *data, tuning=None, **options):
    """`fit`, with these fields of a `Tuning` in place of their defaults."""
    import manyfit
    from manyfit.training.run.fit import arguments_of
    from manyfit.training.run.run import Run
    from manyfit.training.spec.plan import points_of
    from manyfit.training.spec.tuning import Tuning

    if tuning is None:
        return manyfit.fit(build, *data, **options)
    arguments = arguments_of(build, *data, **options)
    arguments.tuning = Tuning(**tuning)
    with Run(arguments, points_of(arguments.params)) as run:
        run.wait()
    return run.results()


def stock(trial, build, x=X, y=Y, **options):
    """The model that plain Keras trains with the trial's seed."""
    import keras

    keras.utils.set_random_seed(trial.seed)
    model = build()
    model.fit(x, y, shuffle=False, verbose=0, **options)
    return model


def assert_same_history(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=1e-5, atol=1e-6, err_msg=name)


def assert_same_weights(got, wanted):
    for mine, theirs in zip(got.get_weights(), wanted.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-5)


def assert_matches(trial, model):
    assert trial.status == "completed", trial.error
    assert_same_history(trial.history, model.history.history)
    assert_same_weights(trial.load_model(), model)


def way_of(trial):
    """How the trial has trained, without what it has shared."""
    return trial.engine_reason.partition(";")[0]


def backend():
    import keras

    return keras.backend.backend()


def fast_engine():
    """The engine that `engine="auto"` gives a plain model."""
    import keras

    first = "3.14" if backend() == "torch" else "3"
    return "compiled" if Version(keras.__version__) >= Version(first) else "keras"


def only_on(*backends):
    if backend() not in backends:
        pytest.skip(f"only on {' and '.join(backends)}")
