"""One failed trial never stops the rest, and is never silent."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import keras
import pytest

import manyfit
from kit import X, Y, classifier, mlp


def fragile(fault):
    if fault == "raise":
        raise KeyError("no such layer")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exit":
        sys.exit(3)
    return classifier(keras.layers.Reshape((5,))) if fault == "shape" else mlp()


def test_the_rest_finish_and_each_failure_has_its_cause(fit):
    points = manyfit.grid(fault=["raise", None, "kill", "shape", "exit", None])
    with pytest.warns(RuntimeWarning, match=r"(?s)4 of 6 trials failed.*no such layer"):
        results = fit(fragile, X, Y, params=points)
    raised, fine, killed, shape, exited, also_fine = results
    assert fine.status == also_fine.status == "completed"
    assert {trial.status for trial in (raised, killed, shape, exited)} == {"failed"}
    assert 'raise KeyError("no such layer")' in raised.error
    assert "trial fault=kill" in killed.error
    assert "SIGKILL" in killed.error
    assert "SystemExit: 3" in exited.error
    assert results.best is fine
    assert [t.error for t in manyfit.open_run(results.directory)] == [t.error for t in results]
    with pytest.raises(RuntimeError, match=r"(?s)saved no model.*no such layer"):
        raised.load_model()


def test_a_callback_that_raises_an_interrupt_fails_its_trial_once(fit):
    def callbacks(interrupts):
        def on_epoch_end(epoch, logs):
            if interrupts:
                with open("attempts", "a") as attempts:
                    attempts.write("x")
                raise KeyboardInterrupt

        return [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]

    with pytest.warns(RuntimeWarning, match="KeyboardInterrupt"):
        results = fit(mlp, X, Y, params=manyfit.grid(interrupts=[True, False]), callbacks=callbacks)
    assert [trial.status for trial in results] == ["failed", "completed"]
    assert Path("attempts").read_text() == "x"


def test_a_trial_that_fails_late_keeps_its_history(fit):
    def callbacks(last):
        return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (last - epoch))]

    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        results = fit(mlp, X, Y, params=manyfit.grid(last=[2, 9]), epochs=3, callbacks=callbacks)
    assert results[0].history["loss"] == results[1].history["loss"][:2]


def test_a_failure_in_after_does_not_cost_the_trained_model(fit):
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        failed, fine = fit(
            mlp, X, Y, params=manyfit.grid(d=[0, 1]), after=lambda model, d: {"ratio": 1 / d}
        )
    assert (failed.status, failed.score) == ("failed", None)
    assert (failed.load_model().get_weights()[0] == fine.load_model().get_weights()[0]).all()


def test_if_all_fail_the_first_error_is_raised(fit):
    with pytest.raises(KeyError, match="no such layer") as caught:
        fit(fragile, X, Y, params=manyfit.grid(fault=["raise", "shape"]))
    assert "in fragile" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: keras.Sequential([keras.layers.Dense(1)]), "not compiled"),
        (lambda: None, "Is its `return` missing"),
    ],
)
def test_a_builder_without_a_compiled_model_ends_the_run_at_its_first_trial(build, message):
    with pytest.raises(ValueError, match=message):
        manyfit.fit(build, X, Y, repeats=1000, processes=1, verbose=0, directory="run")
    assert len(os.listdir("run/trials")) == 1


def test_a_cached_trainable_layer_is_refused_not_trained_twice():
    @functools.cache
    def trunk():
        return keras.layers.Dense(8, name="trunk")

    def build():
        model = keras.Sequential([trunk()])
        model.compile("sgd", "mse")
        return model

    with pytest.raises(RuntimeError, match="an earlier trial has trained"):
        manyfit.fit(build, X[:32], X[:32, :1], repeats=2, processes=0, verbose=0)


@pytest.mark.parametrize("engine", ["auto", "keras"])
def test_a_trial_past_its_timeout_is_stopped_with_its_model(fit, engine):
    fit(mlp, X, Y, repeats=2)  # So that no time goes to compiling.
    with pytest.warns(RuntimeWarning, match="timeout"):
        (trial,) = fit(mlp, X, Y, epochs=10**9, timeout=8, engine=engine)
    assert trial.status == "stopped"
    assert trial.history["loss"]
    assert trial.load_model().predict(X, verbose=0).shape == (70, 3)


def test_a_stuck_trial_is_killed_and_the_pool_goes_on(fit, pool):
    with pytest.warns(RuntimeWarning, match="its worker was killed"):
        (trial,) = fit(lambda: time.sleep(600), X, Y, timeout=0.1)
    assert (trial.status, trial.model_path) == ("stopped", None)
    assert pool.map(abs, [-1, -2, -3]) == [1, 2, 3]


def test_among_several_builders_only_the_one_without_the_monitored_metric_fails(fit):
    builders = {"without": lambda: classifier(metrics=[]), "with": mlp}
    with pytest.warns(RuntimeWarning, match="'accuracy' is no metric"):
        results = fit(builders, X, Y, monitor="accuracy")
    assert [trial.status for trial in results] == ["failed", "completed"]
