"""A second call on one directory ends as one uninterrupted call would have."""

import contextlib
import functools
import os
import re
import shutil
import signal
import time
import warnings
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import VALIDATION, X, Y, classifier, mlp

#: For calls that are refused, which would cost the pool its warm workers.
inline = functools.partial(manyfit.fit, processes=0, verbose=0)


def note(word):
    with open("notes", "a") as notes:
        print(word, file=notes)


def notes():
    """Return what was noted since the last look."""
    path = Path("notes")
    words = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(words)


def noted(lr=0.01):
    note(lr)
    if Path(f"fail-{lr}").exists():
        raise KeyError("not today")
    return mlp(lr)


def averaged(skips):
    if skips:
        raise manyfit.SkipTrial("not needed")
    optimizer = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
    return classifier(
        keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), optimizer=optimizer
    )


class Epochs(keras.callbacks.Callback):
    """Notes each epoch, and has state of several kinds."""

    def __init__(self):
        super().__init__()
        self.generator, self.seen = np.random.default_rng(1), []

    def on_train_begin(self, logs=None):
        self.layer = self.model.layers[0]

    def on_epoch_end(self, epoch, logs):
        note(epoch)
        self.seen.append(self.generator.random() + np.random.random())
        logs["luck"] = sum(self.seen)


def assert_same(got, wanted):
    assert (got.history, got.score) == (wanted.history, wanted.score)
    kit.assert_same_weights(got.load_model(), wanted.load_model())


@pytest.mark.every_backend
def test_more_epochs_continue_a_finished_trial_also_after_a_move(fit):
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True),
        Epochs(),
    ]
    # A second trial, so that callbacks write to each trial's own folder.
    points = manyfit.grid(skips=[False, True])
    options = {"callbacks": callbacks, "validation_data": VALIDATION, "params": points}
    straight = fit(averaged, X, Y, epochs=5, **options)[0]
    fit(averaged, X, Y, epochs=3, directory="old", **options)
    os.rename("old", "new")
    notes()
    continued = fit(averaged, X, Y, epochs=5, directory="new", **options)[0]

    assert notes() == ["3", "4"]
    assert_same(continued, straight)
    logs = [(trial.directory / "log.csv").read_text() for trial in (continued, straight)]
    assert logs[0] == logs[1]
    assert not Path("old").exists()
    with pytest.raises(ValueError, match=r"`epochs` has changed to 4.* already trained for 5"):
        inline(averaged, X, Y, epochs=4, directory="new", **options)


def test_a_trial_that_stopped_itself_in_its_last_epoch_stays_stopped(fit):
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
    for epochs in (2, 5, 9):
        (trial,) = fit(noted, X, Y, epochs=epochs, callbacks=[stopping, Epochs()], directory="run")
        assert len(trial.history["loss"]) == 2
    assert notes() == ["0", "0.01", "0.01", "1"]


@pytest.mark.old_stack
def test_only_what_is_new_or_failed_is_trained_and_nothing_is_lost(fit):
    def call(models, rates, **options):
        return fit(models, X, Y, params=manyfit.grid(lr=rates), directory="run", **options)

    Path("fail-0.2").touch()
    with pytest.warns(RuntimeWarning, match="not today"):
        first = call(noted, [0.1, 0.2])
    Path("fail-0.2").unlink()
    notes()
    grown = call(noted, [0.3, 0.2, 0.1], monitor="loss")
    assert notes() == ["0.2", "0.3"]
    assert grown[2].history == first[0].history
    assert [t.name for t in manyfit.open_run("run")] == [t.name for t in grown]

    assert [t.name for t in call(noted, [0.2])] == ["lr=0.2"]
    assert (notes(), len(manyfit.open_run("run"))) == ([], 3)

    more = call([noted, mlp], [0.1], repeats=2)
    assert notes() == ["0.1"]
    assert more[0].directory == first[0].directory
    assert {t.name for t in more} < {t.name for t in manyfit.open_run("run")}


@pytest.mark.old_stack
def test_each_change_is_named_and_leaves_the_run_as_it_was(fit, monkeypatch):
    def scaled(factor):
        return lambda: mlp(0.01 * factor)

    call = {"models": scaled(1), "x": X, "y": Y, "directory": "run"}
    fit(**call)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.json")}
    other = X.copy()
    other[41, 3] += 1e-3
    for change, words in [
        ({"x": other}, "the data in `x` has changed, to other values"),
        ({"x": X[:60], "y": Y[:60]}, r"`y` has changed from int64\[70\] to int64\[60\]"),
        ({"models": scaled(2)}, r"the builder `lambda` has changed \(through `factor`\)"),
        ({"batch_size": 16}, "`batch_size` has changed from None to 16"),
        ({"seed": 1, "params": [{"batch_size": 8}]}, "`seed` has changed from 0 to 1"),
        ({"monitor": "accuracy"}, "`monitor` has changed from loss to accuracy"),
        ({"callbacks": [keras.callbacks.TerminateOnNaN()]}, "`callbacks` has changed"),
        ({"after": lambda model: {}}, "`after` has changed"),
        ({"rows": slice(50)}, "`rows` has changed"),
    ]:
        with pytest.raises(ValueError, match=f"{words}.*another `directory`"):
            inline(**call | change)
    assert before == {path: path.read_bytes() for path in before}

    fit(**call | {"x": np.asfortranarray(X), "callbacks": [keras.callbacks.CSVLogger("log")]})
    monkeypatch.setenv("MANYFIT_ACCEPT_CHANGES", "0")
    with pytest.raises(ValueError, match="`batch_size` has changed"):
        inline(**call | {"batch_size": 16})
    monkeypatch.setenv("MANYFIT_ACCEPT_CHANGES", "1")
    with pytest.warns(RuntimeWarning, match="although `batch_size` has changed"):
        inline(**call | {"batch_size": 16})


def test_a_pruner_is_the_same_by_its_name_and_with_its_defaults(fit):
    fit(noted, X, Y, pruner="asha", epochs=2, directory="run")
    fit(noted, X, Y, pruner=manyfit.ASHA(), epochs=2, directory="run")
    assert notes() == ["0.01"]


def test_large_parameters_are_known_by_their_values_and_kept_by_their_size(fit):
    def build(table, words, path):
        return noted(float(table[0, 0]))

    others = {"words": [[f"word {n}" for n in range(20_000)]], "path": ["folder/" * 50 + "a.npy"]}
    tables = [np.full((500, 100), rate) for rate in (0.25, 0.5)]
    (first,) = fit(build, X, Y, params=manyfit.grid(table=tables[:1], **others), directory="run")
    assert re.fullmatch(
        r"table=ndarray\[500x100]~\w{8},words=list\[20000]~\w{8},"
        r"path=folder/.{33}\.{3}.{35}a\.npy~\w{8}",
        first.name,
    )
    assert (first.directory / "trial.json").stat().st_size < 5000
    assert manyfit.open_run("run")[0].params["table"] == first.name[6:31]

    both = fit(build, X, Y, params=manyfit.grid(table=tables[::-1], **others), directory="run")
    assert notes() == ["0.25", "0.5"]
    assert (both[1].name, both[1].history) == (first.name, first.history)
    assert both[0].name.partition(",")[0] != first.name.partition(",")[0]
    assert both[1].params["table"] is tables[0]


def test_a_mended_builder_may_follow_one_that_trained_nothing(fit):
    with pytest.raises(ZeroDivisionError):
        fit(lambda: 1 / 0, X, Y, directory="run")
    assert fit(lambda: mlp(), X, Y, directory="run")[0].status == "completed"


def test_a_mended_after_costs_no_training(fit):
    def call(after, directory="run"):
        return fit(mlp, X, Y, epochs=3, callbacks=[Epochs()], after=after, directory=directory)[0]

    with pytest.raises(ValueError, match=r"\.weights\.h5"):
        call(lambda model: model.save_weights("misnamed.h5"))
    assert notes() == ["0", "1", "2"]
    mended = call(lambda model: {"layers": len(model.layers)})
    assert (notes(), mended.status) == ([], "completed")
    assert mended.metrics["layers"] > 1
    assert_same(mended, call(None, "straight"))


def test_a_builder_of_another_name_is_no_silent_neighbour(fit):
    fit(mlp, X, Y, params=[{"lr": 0.1}], directory="run")
    with pytest.warns(RuntimeWarning, match="another trial named lr=0.1: the builder has changed"):
        fit(noted, X, Y, params=[{"lr": 0.1}], directory="run")
    assert (notes(), len(manyfit.open_run("run"))) == (["0.1"], 2)


def test_a_changed_file_that_a_function_reads_is_named(fit):
    np.save("x.npy", X)
    fit(mlp, lambda: np.load("x.npy"), Y, directory="run")
    np.save("x.npy", X + 1)
    with pytest.raises(ValueError, match=r"x\.npy"):
        fit(mlp, lambda: np.load("x.npy"), Y, directory="run")


@pytest.mark.soak
@pytest.mark.parametrize(
    "options",
    [
        {"engine": "fused", "repeats": 2, "validation_data": VALIDATION},
        {"folds": 2, "restore_best_weights": True},
        {"steps_per_epoch": 2, "validation_split": 0.2},
        {"engine": "keras", "initial_epoch": 1},
    ],
    ids=lambda options: "+".join(options),
)
def test_more_epochs_and_points_end_as_one_call_would(fit, options):
    def call(rates, epochs, directory):
        points, callbacks = manyfit.grid(lr=rates), [Epochs()]
        given = {"epochs": epochs, "callbacks": callbacks, "directory": directory, **options}
        return fit(mlp, X, Y, params=points, **given)

    straight = call([0.3, 0.01], 4, "straight")
    half = call([0.01], 2, "run")
    notes()
    continued = call([0.3, 0.01], 4, "run")
    assert notes().count("1") == len(half)
    for got, wanted in zip(continued, straight, strict=True):
        kit.assert_same_history(got.history, wanted.history)
        assert got.score == pytest.approx(wanted.score, rel=1e-5)


class Scored(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["auc"] = manyfit.current().params["scores"][epoch]


def test_asha_judges_a_trial_that_goes_on_at_a_rung_and_by_what_the_others_had_reached():
    # The second is ahead at the rung after epoch 1, and behind at the next, after epoch 2.
    points = manyfit.grid(scores=[(1, 5, 5, 5), (2, 4, 9, 9)])
    pruner = manyfit.ASHA(reduction_factor=2)
    options = {"params": points, "pruner": pruner, "callbacks": [Scored()], "monitor": "auc"}
    first = inline(lambda scores: mlp(), X, Y, epochs=2, directory="run", **options)
    assert [trial.status for trial in first] == ["completed", "completed"]
    ahead, behind = inline(lambda scores: mlp(), X, Y, epochs=4, directory="run", **options)
    assert (ahead.status, ahead.history["auc"]) == ("completed", [1, 5, 5, 5])
    assert (behind.stop_reason, behind.history, behind.score) == ("pruned", first[1].history, 4)


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index * 32 :][:32], Y[index * 32 :][:32]


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.parametrize("is_long", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_on_a_data_set_a_short_trial_starts_over_and_a_long_one_goes_on(is_long):
    options = {
        "callbacks": [Epochs()],
        "tuning": {"most_seconds_to_repeat": 0} if is_long else None,
    }
    call = functools.partial(kit.here, lambda: mlp(dropout=0), Batches(), **options)
    (straight,) = call(epochs=2)
    call(epochs=1, directory="run")
    notes()
    warning = pytest.warns(RuntimeWarning, match="lacks the data set's random state.* may differ")
    with warning if is_long else contextlib.nullcontext():
        (continued,) = call(epochs=2, directory="run")
    assert notes() == (["1"] if is_long else ["0", "1"])
    kit.assert_same_history(continued.history, straight.history)


@pytest.mark.soak
def test_only_a_longer_timeout_takes_up_a_trial_that_ran_past_it(fit):
    def stalling():
        def stall(epoch, logs):
            if epoch == 1 and Path("slow").exists():
                time.sleep(2)

        return [Epochs(), keras.callbacks.LambdaCallback(on_epoch_end=stall)]

    call = functools.partial(fit, mlp, X, Y, epochs=3, callbacks=stalling)
    (straight,) = call()
    Path("slow").touch()
    with pytest.warns(RuntimeWarning, match="timeout"):
        (stopped,) = call(timeout=2, directory="run")
    notes()
    with pytest.warns(RuntimeWarning, match="timeout"):
        assert call(timeout=2, directory="run")[0].history == stopped.history
    assert notes() == []
    Path("slow").unlink()
    assert_same(call(directory="run")[0], straight)


def test_a_later_call_takes_up_what_the_time_budget_stopped_or_never_began(fit):
    def stall(epoch, logs):
        if epoch == 2 and Path("slow").exists():
            time.sleep(max(float(Path("slow").read_text()) - time.time(), 0))

    options = {"callbacks": [Epochs(), keras.callbacks.LambdaCallback(on_epoch_begin=stall)]}
    options |= {"params": manyfit.grid(lr=[0.1, 0.2, 0.3]), "epochs": 4}
    began = time.time()
    straight = fit(mlp, X, Y, **options)
    budget = min(time.time() - began, 3) + 1
    Path("slow").write_text(str(time.time() + budget + 0.5))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # On a busy machine none may have trained.
        stopped = fit(mlp, X, Y, time_budget=budget, directory="run", **options)
    assert {trial.stop_reason for trial in stopped} == {"time_budget"}
    notes()
    resumed = fit(mlp, X, Y, directory="run", **options)
    # The last epoch in a stopped trial's history may be a part of one.
    assert notes().count("0") <= sum(len(trial.history.get("loss", ())) < 2 for trial in stopped)
    for got, wanted in zip(resumed, straight, strict=True):
        assert (got.status, got.stop_reason) == ("completed", None)
        assert_same(got, wanted)


def test_a_later_call_may_drop_the_callback_or_the_switch_that_cut_a_trial(fit):
    class Cutting(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyError("cut")

    def builder(broken):
        def build(lr):
            if lr == broken:
                raise KeyError("broken")
            return mlp(lr)

        return build

    options = {"params": manyfit.grid(lr=[0.1]), "epochs": 2}
    (straight,) = fit(mlp, X, Y, callbacks=[Epochs()], **options)
    with pytest.raises(KeyError, match="cut"):
        fit(builder(0.2), X, Y, callbacks=[Epochs(), Cutting()], directory="run", **options)
    notes()
    named = r"raising in the builder `build` have changed \(through `broken`\); the `callbacks`"
    with pytest.warns(RuntimeWarning, match=named):
        (resumed,) = fit(builder(None), X, Y, callbacks=[Epochs()], directory="run", **options)
    assert notes() == ["1"]
    assert_same(resumed, straight)


def test_a_continuation_that_fails_does_not_cost_the_finished_trial(fit):
    (first,) = fit(noted, X, Y, directory="run")
    Path("fail-0.01").touch()
    with pytest.raises(KeyError):
        fit(noted, X, Y, epochs=2, directory="run")
    assert_same(manyfit.open_run("run")[0], first)


@pytest.mark.filterwarnings("ignore:None of the")
@pytest.mark.old_stack
def test_parameters_of_every_kind_are_matched_whatever_their_order(fit):
    def skipping(value, other):
        note(len(str(manyfit.current().directory)))
        raise manyfit.SkipTrial("enough")

    def values():
        adams = [keras.optimizers.Adam(rate) for rate in (0.1, 0.2)]
        odd = ["a/b", "../x", "CON", "<b>", "=1+1", "x" * 500, "relu", "ReLU"]
        code = [lambda x: x, lambda x: -x, np.tanh, keras.layers.GRU, keras.layers.LSTM]
        return [1, 1.0, "1", True, None, (1,), [1], np.int8(1), *odd, *code, *adams]

    first = fit(skipping, X, Y, params=manyfit.grid(value=values(), other=[0]), directory="run")
    folders = [trial.directory for trial in first]
    assert len({str(folder).lower() for folder in folders}) == len(notes()) == len(folders)
    assert {folder.parent for folder in folders} == {Path("run/trials").absolute()}

    backwards = values()[::-1]
    again = fit(skipping, X, Y, params=manyfit.grid(other=[0], value=backwards), directory="run")
    assert (notes(), [trial.directory for trial in again]) == ([], folders[::-1])
    assert all(t.params["value"] is value for t, value in zip(again, backwards, strict=True))

    (new,) = fit(skipping, X, Y, params=[{"value": "RELU", "other": 0}], directory="run")
    assert str(new.directory).lower() not in {str(folder).lower() for folder in folders}


def test_truncated_files_are_named_and_cost_no_epoch_while_one_is_left_to_go_on_from(fit):
    options = {"params": manyfit.grid(lr=[0.1]), "callbacks": [Epochs()], "epochs": 2}
    (whole,) = fit(mlp, X, Y, directory="whole", **options)
    for names, trained in [
        (["manyfit.json"], []),
        (["trial.json"], []),
        (["model.keras"], []),
        (["trial.json", "checkpoint.zip"], ["0", "1"]),
    ]:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("whole", "run")
        for path in (path for name in names for path in Path("run").rglob(name)):
            os.truncate(path, path.stat().st_size // 2)
        notes()
        with pytest.warns(RuntimeWarning, match="is damaged") as caught:
            (trial,) = fit(mlp, X, Y, directory="run", **options)
        assert all(any(name in str(w.message) for w in caught) for name in names)
        assert notes() == trained
        assert_same(manyfit.open_run("run")[0], whole)
    with zipfile.ZipFile(trial.directory / "checkpoint.zip") as archive:
        assert archive.namelist() == ["about.json", "state.json", "arrays.bin"]


def test_only_the_best_models_are_kept_also_over_two_calls(fit):
    def call(rates):
        options = {"after": lambda model, lr: {"rate": lr}, "monitor": "rate", "mode": "max"}
        points = manyfit.grid(lr=rates)
        return fit(noted, X, Y, params=points, keep_best=2, directory="run", **options)

    call([0.2, 0.1, 0.3])
    notes()
    results = call([0.2, 0.1, 0.3, 0.4])
    assert notes() == ["0.4"]
    for trials in results, manyfit.open_run("run"):
        assert [t.model_path is not None for t in trials] == [False, False, True, True]
    assert [os.listdir(results[n].directory).count("checkpoint.zip") for n in (0, 3)] == [0, 1]
    assert len(list(Path("run").rglob("*.keras"))) == 2
    results.best.load_model()
    with pytest.raises(RuntimeError, match="not among the `keep_best`"):
        results[0].load_model()


def test_the_kept_model_is_that_of_the_best_trial_also_with_repeats(fit):
    scores = {"steady,repeat=0": 5, "steady,repeat=1": 6, "lucky,repeat=0": 9, "lucky,repeat=1": 0}
    options = {"after": lambda model: {"auc": scores[manyfit.current().name]}, "monitor": "auc"}
    results = fit({"steady": mlp, "lucky": mlp}, X, Y, repeats=2, keep_best=1, **options)
    assert [trial for trial in results if trial.model_path] == [results.best] == [results[1]]


def test_each_compiled_model_keeps_the_file_that_a_later_call_fills_it_from(fit):
    def models():
        keras.utils.set_random_seed(3)
        return {"good": mlp(0.1), "bad": mlp(1e-4)}

    trained, fresh = models(), models()
    for each in trained, fresh:
        fit(each, X, Y, keep_best=1, directory="run")
    kit.assert_same_weights(fresh["bad"], trained["bad"])


class Doubled(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.dense = keras.layers.Dense(units, "softmax")

    def call(self, x):
        return self.dense(2 * x)

    def get_config(self):
        raise NotImplementedError


def test_kept_trials_that_need_the_users_code_load_but_not_from_the_directory_alone(fit):
    def subclassed():
        model = Doubled(3)
        model.compile("adam", kit.LOSS)
        return model

    builders = [subclassed, lambda: classifier(keras.layers.Lambda(lambda x: x * 2))]
    first, kept = (fit(builders, X, Y, directory="run") for _ in range(2))
    for one, other in zip(first, kept, strict=True):
        np.testing.assert_array_equal(one.load_model()(X), other.load_model()(X))
    with pytest.raises(ValueError, match="safe_mode"):
        manyfit.open_run("run")[1].load_model()


def test_a_compiled_model_gets_the_weights_of_its_kept_trial_and_goes_on(fit):
    def seeded():
        keras.utils.set_random_seed(3)
        return mlp()

    trained, fresh, straight = seeded(), seeded(), seeded()
    fit(trained, X, Y, directory="run")
    fit(fresh, X, Y, directory="run")
    kit.assert_same_weights(fresh, trained)
    assert fresh.history.history == trained.history.history
    assert int(fresh.optimizer.iterations) == 3

    fit(trained, X, Y, epochs=2, directory="run")
    fit(straight, X, Y, epochs=2)
    kit.assert_same_weights(trained, straight)
    with pytest.warns(RuntimeWarning, match="the weights of `sequential` have changed"):
        fit(mlp(), X, Y, epochs=2, directory="run")
    with pytest.raises(ValueError, match="the model `sequential` has changed"):
        inline(mlp(dropout=0.5), X, Y, epochs=2, directory="run")


def test_ctrl_c_says_how_to_resume_and_gives_the_signals_back(capsys):
    counts = {"epochs": 0}  # A run's own changes to what its code refers to are no change.

    def on_epoch_begin(self, epoch, logs=None):
        counts["epochs"] += 1
        if counts["epochs"] == 3:
            signal.raise_signal(signal.SIGINT)

    pressing = type("Pressing", (keras.callbacks.Callback,), {"on_epoch_begin": on_epoch_begin})
    options = {"callbacks": [pressing(), Epochs()], "epochs": 3, "processes": 0, "verbose": 0}
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        manyfit.fit(mlp, X, Y, **options)
    (folder,) = Path("manyfit-runs").absolute().iterdir()
    assert f"To resume, run it again with `directory` set to {folder}" in capsys.readouterr().err
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers

    notes()
    (trial,) = manyfit.fit(mlp, X, Y, directory=folder, **options)
    assert "0" not in notes()
    assert len(trial.history["loss"]) == 3
