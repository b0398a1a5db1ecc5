"""The run directory, and the ranking."""

import errno
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

import manyfit
from manyfit.runs import Results, RunDirectory, Trial, files, names


def trial(name, score, folder=None, **fields):
    defaults = {"params": {}, "status": "completed", "metrics": {"val_loss": score}}
    return Trial(name=name, score=score, seed=0, repeat=0, directory=folder, **defaults | fields)


def write_run(path, **fields):
    with RunDirectory.claim(path, "val_loss") as run:
        run.add(["only"])
        folder = run.folder(0)
        run.commit(
            trial("only", 0.5, folder, model_path=folder / "model.keras", **fields), b"model"
        )
        return run.path


@pytest.mark.parametrize(("mode", "best"), [("min", "low"), ("max", "high")])
def test_the_best_is_finite_and_completed(mode, best, tmp_path):
    trials = [
        trial("nan", math.nan),
        trial("failed", None, status="failed"),
        *(trial("infinite", score) for score in (math.inf, -math.inf)),
        *(trial("stopped", score, status="stopped") for score in (0.0, 9.0)),
        trial("high", 2.0),
        trial("low", 1.0),
    ]
    results = Results(trials, tmp_path, "val_loss", mode)
    assert results.best.name == best
    assert list(results) == trials


def test_without_a_finite_score_there_is_no_best(tmp_path):
    with pytest.raises(ValueError, match="No trial is best"):
        _ = Results([trial("nan", math.nan)], tmp_path, "val_loss", "min").best


def test_results_print_as_a_ranked_table(tmp_path):
    error = 'Traceback (most recent call last):\n  File "a.py"\n    f()\nKeyError: 1\n'
    failed = trial("broken", None, status="failed", error=error)
    results = Results([failed, trial("\x1b[2J", 2.0), trial("b", 1.0)], tmp_path, "val_loss", "min")
    assert str(results).splitlines() == [
        "rank  trial    val_loss  status",
        "1     b        1.0000    completed",
        "2     \\x1b[2J  2.0000    completed",
        "-     broken   -         failed: KeyError: 1",
    ]


def test_the_data_frame_loses_no_parameter_to_a_column_of_the_same_name(tmp_path):
    only = trial("a", 1.0, params={"lr": 0.1, "val_loss": "mse", "name": "x"})
    (row,) = Results([only], tmp_path, "val_loss", "min").to_dataframe().to_dict("records")
    assert (row["lr"], row["param_val_loss"], row["param_name"]) == (0.1, "mse", "x")
    assert (row["name"], row["val_loss"]) == ("a", 1.0)


def test_a_run_is_strict_json_and_opens_after_a_move(tmp_path):
    params = {"a": (1, 2), "b": {0: 1.5}, "c": np.int8(3), "d": len, "e": {"$float": "1"}}
    write_run(tmp_path / "old", params=params, history={"loss": [math.inf, 1.0]})
    (tmp_path / "old").rename(tmp_path / "new")

    (opened,) = manyfit.open_run(tmp_path / "new")
    assert opened.params == params | {"d": "len"}
    assert opened.history == {"loss": [math.inf, 1.0]}
    assert opened.model_path.read_bytes() == b"model"
    json.loads((opened.directory / "trial.json").read_text(), parse_constant=pytest.fail)


def test_nothing_that_a_directory_holds_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_run(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "manyfit.json").unlink()
    with pytest.raises(FileExistsError, match="manyfit did not make it"):
        write_run(tmp_path)


def test_a_directory_takes_one_run_at_a_time(tmp_path):
    with RunDirectory.claim(tmp_path, "loss"), pytest.raises(RuntimeError, match="Another"):
        write_run(tmp_path)
    assert len(manyfit.open_run(write_run(tmp_path))) == 1


def test_a_file_that_a_reader_holds_open_on_windows_is_replaced_once_it_is_free(
    tmp_path, monkeypatch
):
    refusals = [PermissionError(errno.EACCES, "in use")] * 2

    def replace(draft, path):
        if refusals:
            raise refusals.pop()
        os.replace(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    files.write((tmp_path / "a", b"new"), pauses=[0, 0])
    refusals += [PermissionError(errno.EACCES, "denied")] * 3
    with pytest.raises(PermissionError, match="the folder is read-only to you"):
        files.write((tmp_path / "a", b"newer"), pauses=[0, 0])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_damaged_record_is_named_and_a_damaged_model_too(tmp_path):
    (opened,) = manyfit.open_run(write_run(tmp_path))
    with pytest.raises(ValueError, match=r"model\.keras is damaged, or was cut short"):
        opened.load_model()
    os.truncate(opened.directory / "trial.json", 20)
    with pytest.warns(RuntimeWarning, match=r"trial\.json is damaged.* left out"):
        assert len(manyfit.open_run(tmp_path)) == 0


def test_runs_without_a_directory_never_share_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {write_run(None) for _ in range(3)}
    assert [path.parent for path in paths] == [tmp_path / "manyfit-runs"] * 3


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(None, "no run directory"), ('{"format": 99}', "Upgrade manyfit"), ('{"form', "is damaged")],
)
def test_what_is_no_run_is_named(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "manyfit.json").write_text(manifest)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        manyfit.open_run(tmp_path)


def test_values_are_described_readably_and_apart():
    values = [1, 1.0, "1", True, None, "relu", np.float32(0.1), (1, "a"), len, object()]
    described = ["1", "1.0", "'1'", "True", "None", "relu", "0.1", "(1,a)", "len", "object"]
    assert [names.describe(value) for value in values] == described
    assert names.describe("a\x1b[2J") == r"'a\x1b[2J'"


def test_folders_are_safe_on_every_file_system():
    hostile = ["a/b", "a_b", "../x", "..", "CON", "nul.txt", "<b>", "x" * 500, "Adam", "adam", "a."]
    folders = names.folders([*hostile, "k1=32,k2=64"])
    assert folders[-1] == "k1=32,k2=64"
    assert len({folder.lower() for folder in folders}) == len(folders)
    for folder in folders:
        assert len(folder) < 100
        assert not set(folder) & set('/\\<>:"|?*')
        assert folder == folder.strip(". ")
        assert folder.split(".")[0].lower() not in ("con", "nul")


def test_a_run_opens_ranked_by_another_metric_and_stays_as_it_is(tmp_path):
    with RunDirectory.claim(tmp_path, "val_loss") as run:
        run.add(["a", "b", "c"])
        run.set_mode("min")
        for n, accuracy in enumerate([0.5, 0.9, None]):
            metrics = {"val_loss": float(n), "mine": -n, "val_accuracy": accuracy}
            run.commit(trial("abc"[n], float(n), run.folder(n), metrics=metrics))

    results = manyfit.open_run(tmp_path, "val_accuracy")
    assert [(each.name, each.score) for each in results.top(5)] == [("b", 0.9), ("a", 0.5)]
    assert manyfit.open_run(tmp_path, "mine", "min").best.name == "c"
    assert manyfit.open_run(tmp_path, mode="max").best.name == "c"
    assert manyfit.open_run(tmp_path).best.name == "a"
    with pytest.raises(ValueError, match="unknown whether a higher or a lower 'mine'"):
        manyfit.open_run(tmp_path, "mine")
    with pytest.raises(ValueError, match="Choose one of: mine, val_accuracy, val_loss"):
        manyfit.open_run(tmp_path, "val_acc")
