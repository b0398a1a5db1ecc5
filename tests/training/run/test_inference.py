"""A run's models evaluate and predict in parallel, and give what each gives by itself."""

import dataclasses

import made_up_runs
import numpy as np
import pytest

import manyfit
from kit import VALIDATION, X, Y, classifier, here, mlp, only_on


def two_ways(units):
    import keras

    if not units:
        raise ValueError("no units")
    left, right = keras.Input((6,)), keras.Input((6,))
    hidden = keras.layers.Dense(units)(keras.layers.Add()([left, right]))
    model = keras.Model([left, right], [keras.layers.Dense(n)(hidden) for n in (1, 2)])
    model.compile("sgd", ["mse", "mse"])
    return model


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_each_trial_gets_what_its_own_model_gives_and_one_without_a_model_none(fit, pool):
    x, y = [X, X[::-1].astype("float64")], [X[:, :1], X[:, :2]]
    with pytest.warns(RuntimeWarning, match="1 of 3 trials failed"):
        results = fit(two_ways, x, y, params=manyfit.grid(units=[2, 0, 3]), epochs=0)
    opened = manyfit.open_run(results.directory)
    scores, outputs = opened.evaluate(x, y, pool=pool), opened.predict(x, pool=pool)

    assert scores[1] is outputs[1] is None
    assert scores[0]["loss"] != scores[2]["loss"]
    model = results[2].load_model()
    assert scores[2] == pytest.approx(model.evaluate(x, y, verbose=0, return_dict=True), rel=1e-5)
    for got, wanted in zip(outputs[2], model.predict(x, verbose=0), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_a_model_with_code_of_the_users_works_and_a_damaged_one_costs_only_its_own(fit, pool):
    def build():
        import keras

        return classifier(keras.layers.Lambda(lambda x: 2 * x))

    def only(trial):
        return manyfit.Results([trial], results.directory, "val_loss", "min")

    results = fit({"own": build, "cut": mlp}, X, Y, validation_data=VALIDATION)
    results[1].model_path.write_bytes(b"cut")
    with pytest.warns(RuntimeWarning, match="failed for 1 of 2 models.* The first was cut"):
        own, cut = results.evaluate(*VALIDATION, pool=pool)
    assert own["loss"] == pytest.approx(results[0].score, rel=1e-5)
    assert cut is None
    assert only(results[0]).evaluate(*VALIDATION, processes=0) == [pytest.approx(own)]
    with pytest.raises(ValueError, match="safe_mode"):  # A run on disk runs no code unasked.
        only(manyfit.open_run(results.directory)[0]).predict(X, pool=pool)

    dropped = only(dataclasses.replace(results[0], model_path=None))
    with pytest.raises(ValueError, match="None of the 1 trials has a saved model"):
        dropped.predict(X)
    with pytest.raises(ValueError, match="x has 70, y has 3 rows"):
        results.evaluate(X, Y[:3])


def tf_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(VALIDATION).batch(20)


def torch_rows():
    import torch

    return torch.utils.data.TensorDataset(*map(torch.as_tensor, VALIDATION))


@pytest.mark.every_backend
@pytest.mark.soak
def test_evaluate_and_predict_take_all_that_fit_takes(fit, pool):
    results = fit(mlp, X[:32], Y[:32], params=manyfit.grid(lr=[0.1, 0.2]))
    models = [trial.load_model() for trial in results]
    scores = [model.evaluate(*VALIDATION, verbose=0, return_dict=True) for model in models]
    outputs = [model.predict(VALIDATION[0], verbose=0) for model in models]
    for make in tf_dataset, torch_rows, lambda: iter([VALIDATION]):
        found = results.evaluate(make(), batch_size=20, pool=pool)
        assert found == [pytest.approx(each, rel=1e-5) for each in scores]
        np.testing.assert_allclose(results.predict(make(), pool=pool), outputs, atol=1e-6)

    found = results.predict(lambda lr: VALIDATION[0][: int(10 * lr)], pool=pool)
    assert [len(each) for each in found] == [1, 2]
    with pytest.raises(ValueError, match=r"never ends.* Pass `steps`"):
        results.evaluate(tf_dataset().repeat(), pool=pool)
    assert len(results.predict(tf_dataset().repeat(), steps=3, pool=pool)[0]) == 60


@pytest.mark.soak  # A worker of its own, which has not imported TensorFlow yet.
def test_a_model_whose_layers_need_tensorflow_is_loaded_on_any_backend(tmp_path):
    import keras

    pytest.importorskip("tensorflow")
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Hashing(5)])
    model.save(path := tmp_path / "model.keras")
    trial = made_up_runs.trial("hashing", 0.0, model_path=path)
    rows = np.arange(6)[:, None]
    with manyfit.Pool(1, devices="cpu") as own:
        hashes = own.apply(lambda: np.asarray(trial.load_model()(rows)))
    np.testing.assert_array_equal(hashes, model(rows))


def scaled(factor, lr, steps=1):
    import keras

    scaling, optimizer = keras.layers.Rescaling(factor), keras.optimizers.SGD(lr)
    return classifier(scaling, optimizer=optimizer, steps_per_execution=steps)


@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_on_jax_only_models_with_equal_steps_share_their_programs(steps):
    only_on("jax")
    from manyfit.training.trainer import shared_compiling

    params = [{"factor": 1.0, "lr": 0.1}, {"factor": 1.0, "lr": 0.5}, {"factor": 2.0, "lr": 0.1}]
    x, y = X[: 32 * steps], Y[: 32 * steps]
    results = here(scaled, x, y, params=[point | {"steps": steps} for point in params])
    shared_compiling._programs.clear()
    scores = results.evaluate(x, y, processes=0)
    assert len(shared_compiling._programs) == 2
    for trial, score, output in zip(results, scores, results.predict(x, processes=0), strict=True):
        model = trial.load_model()
        assert score == pytest.approx(model.evaluate(x, y, verbose=0, return_dict=True), rel=1e-6)
        np.testing.assert_allclose(output, model.predict(x, verbose=0), rtol=1e-6)
