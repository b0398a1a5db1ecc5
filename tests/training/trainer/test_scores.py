"""A score describes the weights that are saved, and the best score wins."""

import math

import keras
import numpy as np
import pytest
from levels import ONES, ZEROS, levels, line

import manyfit
from kit import VALIDATION, X, Y, classifier, mlp
from manyfit.runs.direction import mode_by_name

#: The validation labels are random, so its loss is at its lowest long before the last epoch.
OVERFIT = {"epochs": 8, "validation_data": VALIDATION, "params": [{"lr": 0.05}]}


def loss_of_saved(trial, data=VALIDATION):
    return trial.load_model().evaluate(*data, verbose=0, return_dict=True)["loss"]


def test_by_default_the_last_validation_loss_counts_and_else_the_loss(fit):
    points = manyfit.grid(lr=[1e-5, 0.05])
    validated = fit(mlp, X, Y, params=points, epochs=3, validation_data=VALIDATION)
    assert [t.score for t in validated] == [t.history["val_loss"][-1] for t in validated]
    assert validated.best.score == min(trial.score for trial in validated)
    unvalidated = fit(mlp, X, Y, params=points, epochs=3)
    assert unvalidated.best is unvalidated[1]
    assert unvalidated.best.score == unvalidated[1].history["loss"][-1]


@pytest.mark.old_stack
@pytest.mark.parametrize(
    "restoring",
    [
        lambda: {"restore_best_weights": True},
        lambda: {
            "callbacks": [keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)]
        },
    ],
    ids=["manyfit", "EarlyStopping"],
)
def test_restored_weights_get_the_score_of_their_epoch(fit, restoring):
    (trial,) = fit(mlp, X, Y, **OVERFIT, **restoring())
    losses = trial.history["val_loss"]
    assert trial.score == min(losses) < losses[-1]
    assert trial.metrics["loss"] == trial.history["loss"][np.argmin(losses)]
    assert loss_of_saved(trial) == pytest.approx(trial.score, rel=1e-5)


def averaged(lr, wrap=lambda optimizer: optimizer):
    return classifier(optimizer=wrap(keras.optimizers.Adam(lr, use_ema=True, ema_momentum=0.9)))


def test_averaged_weights_which_no_epoch_measured_are_measured(fit):
    def wrapped(lr):
        return averaged(lr, keras.optimizers.LossScaleOptimizer)

    for trial in fit([averaged, wrapped], X, Y, **OVERFIT):
        assert trial.score != pytest.approx(trial.history["val_loss"][-1], rel=1e-3)
        assert loss_of_saved(trial) == pytest.approx(trial.score, rel=1e-5)


def test_weights_that_a_callback_swapped_in_for_validation_are_the_ones_restored(fit):
    swap = [keras.callbacks.SwapEMAWeights()]
    (trial,) = fit(averaged, X, Y, **OVERFIT, callbacks=swap, restore_best_weights=True)
    assert loss_of_saved(trial) == pytest.approx(trial.score, rel=1e-5)


def test_a_last_epoch_that_skipped_validation_is_measured(fit):
    (trial,) = fit(mlp, X, Y, **OVERFIT, validation_freq=3)
    assert len(trial.history["val_loss"]) == 2
    assert loss_of_saved(trial) == pytest.approx(trial.score, rel=1e-5)


@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_a_diverged_trial_is_never_best(fit, monitor):
    # NaN weights always guess class 0, which here is always right.
    points = manyfit.grid(lr=[math.nan, 1e-6])
    results = fit(mlp, X, Y * 0, params=points, epochs=2, monitor=monitor)
    assert math.isnan(results[0].metrics["loss"])
    assert results.best is results[1]


def test_a_metric_that_should_rise_is_ranked_highest_first(fit):
    def build(lr):
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, "sigmoid")])
        metrics = [keras.metrics.AUC(name="area")]
        model.compile(keras.optimizers.Adam(lr), "binary_crossentropy", metrics=metrics)
        return model

    points = manyfit.grid(lr=[1e-6, 0.5])
    results = fit(build, X[:64], X[:64, :1] > 0, params=points, epochs=3, monitor="area")
    assert results.best is results[1]
    assert results.best.score > results[0].score


def test_a_callback_or_after_may_bring_the_monitored_metric(fit):
    class Logs(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["f1"] = manyfit.current().params["lr"]
            logs["per_class"] = np.arange(3.0)

    points = manyfit.grid(lr=[0.1, 0.3, 0.2])
    logged = fit(mlp, X, Y, params=points, callbacks=[Logs()], monitor="f1")
    assert logged.best is logged[1]
    reopened = manyfit.open_run(logged.directory)[0]
    np.testing.assert_array_equal(reopened.history["per_class"], [[0, 1, 2]])

    results = fit(
        mlp, X, Y, params=points, after=lambda model, lr: {"cost": lr}, monitor="cost", mode="min"
    )
    assert (results.best, results.best.score) == (results[0], 0.1)


@pytest.mark.every_backend_in_soak
@pytest.mark.parametrize("engine", ["auto", "keras"])
def test_an_unknown_monitor_is_refused_before_any_epoch(fit, engine):
    with pytest.raises(ValueError, match=r"'val_acuracy' is no metric.*val_accuracy, val_loss"):
        fit(
            mlp,
            X,
            Y,
            validation_data=VALIDATION,
            monitor="val_acuracy",
            engine=engine,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)],
        )


def test_a_metric_of_unknown_direction_asks_for_mode(fit):
    def spread(y_true, y_pred):
        return keras.ops.std(y_pred, axis=-1)

    with pytest.raises(ValueError, match='Pass mode="max" or mode="min"'):
        fit(lambda: classifier(metrics=[spread]), X, Y, monitor="spread")


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("neg_mean_squared_error", "max"),
        ("val_neg_log_loss", "max"),
        ("test_neg_brier_score", "max"),
        ("dice_loss", "min"),
        ("top-5-accuracy", "max"),
        ("negative_log_likelihood_loss", "min"),
        ("false_negative_error", "min"),
        *[(name, None) for name in ("neg_loss", "negative_auc", "one_minus_dice", "-mse")],
        *[(name, None) for name in ("1-accuracy", "val_1 - f1", "1/loss", "inverse_rmse")],
    ],
)
def test_a_name_that_negates_is_never_taken_at_its_word(name, mode):
    assert mode_by_name(name) == mode


def test_a_negated_error_is_maximized_and_its_winner_kept(fit):
    def call(name):
        after = lambda model, level: {name: -level}  # noqa: E731
        return fit(line, ONES, ZEROS, params=levels(2, 1), after=after, monitor=name, keep_best=1)

    results = call("neg_mean_squared_error")
    assert results.best is results[1]
    assert results.best.model_path.exists()
    with pytest.raises(ValueError, match='Pass mode="max" or mode="min"'):
        call("neg_loss")


def tuned_then_scored(model):
    model.set_weights([np.full((1, 1), 0.5)])
    return {"own_loss": float(np.mean(keras.ops.convert_to_numpy(model(ONES)) ** 2))}


def scored_then_tuned(model):
    score = float(np.mean(model.predict(ONES, verbose=0) ** 2))
    model.set_weights([np.full((1, 1), 0.5)])
    return {"own_loss": score}


def scored_twice(model):
    before = model.evaluate(ONES, ZEROS, verbose=0)
    model.set_weights([np.full((1, 1), 0.5)])
    return {"before": before, "own_loss": model.evaluate(ONES, ZEROS, verbose=0)}


def called_then_tuned(model):
    score = float(np.mean(keras.ops.convert_to_numpy(model(ONES)) ** 2))
    model.set_weights([np.full((1, 1), 0.5)])
    return {"own_loss": score}


def tuned_beside_a_baseline(model):
    return {"before": model.evaluate(ONES, ZEROS, verbose=0)} | tuned_then_scored(model)


def test_a_score_that_may_be_of_the_old_or_the_new_weights_is_refused(fit):
    def after(model):
        return scored_then_tuned(model) | {"pruned": float(model.predict(ONES, verbose=0).sum())}

    with pytest.raises(ValueError, match="unclear which weights 'own_loss' describes"):
        fit(line(2), ONES, ZEROS, after=after, monitor="own_loss")


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("after", "loss"),
    [
        *[(after, 4) for after in (scored_then_tuned, called_then_tuned)],
        *[(after, 0.25) for after in (tuned_then_scored, scored_twice, tuned_beside_a_baseline)],
    ],
)
def test_a_score_from_after_describes_the_saved_weights(fit, after, loss):
    model, data = line(2), (ONES, ZEROS)
    (trial,) = fit(model, *data, validation_data=data, after=after, monitor="own_loss")
    in_place = model.evaluate(*data, verbose=0)
    found = trial.score, trial.metrics["val_loss"], loss_of_saved(trial, data), in_place
    assert found == pytest.approx([loss] * 4, rel=1e-3)


def test_a_callback_scores_the_averaged_weights_that_are_saved(fit):
    def build():
        model = line(2)
        model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
        return model

    class Size(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["error"] = float(self.model.get_weights()[0][0, 0])

    (trial,) = fit(build, ONES, ZEROS, epochs=3, callbacks=[Size()], monitor="error")
    assert trial.score == trial.load_model().get_weights()[0] != trial.history["error"][-1]


def test_a_model_that_keep_best_removed_is_trained_again_when_it_is_needed(fit):
    def have_models(*values, **options):
        results = fit(line, ONES, ZEROS, params=levels(*values), directory="run", **options)
        return [trial.model_path is not None for trial in results]

    assert have_models(1, 2, 3, 4, keep_best=1) == [True, False, False, False]
    assert have_models(1, 2, 3, 4, keep_best=1) == [True, False, False, False]
    assert have_models(3, 4, keep_best=1) == [True, False]
    assert have_models(1, 2, 3, 4) == [True] * 4
