"""Which files become which rows, under which numbers. No image is opened here."""

import math
from pathlib import Path

import numpy as np
import pytest

from manyfit.decoding.catalog import catalog_of
from manyfit.decoding.classes import spread_evenly
from manyfit.training.spec.missing_classes import missing_classes


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def with_classes(folder, *names):
    return touch(folder, *(f"{name}/1.jpg" for name in names))


def listed(source, labels=None, class_names=None, shuffle=False):
    """The label of each file's name, the classes, and the warnings."""
    notes = []
    paths, y, names = catalog_of(source, labels, class_names, shuffle, notes)
    y = [None] * len(paths) if y is None else y.tolist()
    short = ["/".join(Path(path).parts[-2:]) for path in paths]
    return dict(zip(short, y, strict=True)), names, "\n".join(notes)


def test_stray_entries_are_no_images_and_no_classes(tmp_path):
    strays = [".DS_Store", "Thumbs.db", ".ipynb_checkpoints/1.jpg", "__MACOSX/._1.jpg", "a.txt"]
    touch(tmp_path, *strays, "@eaDir/1.jpg", "dog/2.jpeg", "cat/A.JPG", "cat/young/b.png")
    touch(tmp_path / "cat", *strays, "._A.JPG")
    files = {"cat/A.JPG": 0, "young/b.png": 0, "dog/2.jpeg": 1}
    assert listed(tmp_path) == (files, ["cat", "dog"], "")


def test_what_is_left_out_or_empty_is_told(tmp_path):
    touch(tmp_path, "ant/notes.txt", "bee/1.jpg", "loose.jpg")
    files, names, notes = listed(tmp_path)
    assert (files, names) == ({"bee/1.jpg": 1}, ["ant", "bee"])
    assert "no image of 'ant'" in notes
    assert "loose.jpg" in notes


def test_files_that_may_be_images_are_counted_when_left_out(tmp_path):
    touch(tmp_path, "ant/1.jpg", "ant/IMG.HEIC", "ant/README", "bee/z.jpe", "bee/young/photo")
    for labels in (None, [0]):
        notes = listed(tmp_path, labels)[2]
        assert "3 of the files" in notes
        assert all(name in notes for name in ("IMG.HEIC", "z.jpe", "photo'"))


@pytest.mark.parametrize(
    ("counts", "lack"), [([6, 6, 1], "class 2."), ([3] * 10, "classes"), ([6, 6, 2], None)]
)
def test_a_split_that_has_no_room_for_a_class_is_told(counts, lack):
    labels = np.repeat(np.arange(len(counts)), counts)
    y = labels[spread_evenly(labels)]
    doubt = missing_classes(y, *np.split(np.arange(len(y)), [math.floor(len(y) * 0.8)]))
    assert doubt is None if lack is None else f"validation part has no row of {lack}" in doubt


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_with_room_for_the_classes_has_them_all_on_both_sides(seed):
    generator = np.random.default_rng(seed)
    counts = generator.choice([2, 3, 10, 200], size=generator.integers(2, 8))
    labels = np.repeat(np.arange(len(counts)), counts)
    order = spread_evenly(labels)
    assert sorted(order) == list(range(len(labels)))
    y, classes = labels[order], set(labels)
    assert set(y[: len(counts)]) == set(y[-len(counts) :]) == classes
    cut = math.floor(len(y) * 0.8)
    held_out = np.bincount(y[cut:], minlength=len(counts))
    assert np.abs(held_out - 0.2 * counts).max() <= len(counts)


def test_only_class_folders_are_shuffled_unasked(tmp_path):
    names = [f"{label}/{number}.jpg" for label in "ab" for number in range(5)]
    paths, labels = [touch(tmp_path, *names) / name for name in names], [0] * 5 + [1] * 5
    assert list(listed(paths, labels, shuffle=None)[0]) == names
    assert list(listed(tmp_path, labels, shuffle=None)[0]) == names
    shuffled = listed(tmp_path, shuffle=None)[0]
    assert list(shuffled) != names
    assert shuffled == dict(zip(names, labels, strict=True))
    assert list(listed(paths, labels, shuffle=True)[0].items()) == list(shuffled.items())


@pytest.mark.parametrize(
    ("train", "held_out"), [("train", "val"), ("seg_train", "seg_test"), ("Training", "Validation")]
)
def test_a_validation_folder_without_a_class_keeps_the_numbers(tmp_path, train, held_out):
    with_classes(tmp_path / train, "ant", "bee", "cat")
    files, names, notes = listed(with_classes(tmp_path / held_out, "ant", "cat"))
    assert (files, names) == ({"ant/1.jpg": 0, "cat/1.jpg": 2}, ["ant", "bee", "cat"])
    assert "no folder for 'bee'" in notes
    assert listed(tmp_path / train)[2] == ""


def test_a_validation_folder_with_another_class_keeps_the_numbers(tmp_path):
    with_classes(tmp_path / "train", "ant", "cat")
    files, names, notes = listed(with_classes(tmp_path / "val", "ant", "bee", "cat"))
    assert files == {"ant/1.jpg": 0, "cat/1.jpg": 1, "bee/1.jpg": 2}
    assert names == ["ant", "cat", "bee"]
    assert f"numbered as in {tmp_path / 'train'}, and 'bee'" in notes


def test_folders_of_other_names_keep_keras_numbers_and_a_shift_is_warned_of(tmp_path):
    with_classes(tmp_path / "monday", "ant", "bee", "cat")
    fewer = with_classes(tmp_path / "tuesday", "ant", "cat")
    assert listed(tmp_path / "monday")[2] == ""
    assert listed(with_classes(tmp_path / "unrelated", "cat", "dog", "eel"))[2] == ""
    files, _, notes = listed(fewer)
    assert files == {"ant/1.jpg": 0, "cat/1.jpg": 1}
    assert "only one of them has 'bee'" in notes
    assert "class_names" in notes


def test_class_names_fix_the_numbers_and_choose_the_folders(tmp_path):
    with_classes(tmp_path, "ant", "cat")
    names = ["cat", "bee", "ant"]
    assert listed(tmp_path, class_names=names) == ({"cat/1.jpg": 0, "ant/1.jpg": 2}, names, "")
    assert listed(tmp_path, class_names=["cat"]) == ({"cat/1.jpg": 0}, ["cat"], "")
    assert "Check the spelling" in listed(tmp_path, class_names=["ant", "Cat"])[2]


def test_labels_may_be_numbers_rows_names_or_absent(tmp_path):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"file": ["b", "a"], "kind": ["dog", "cat"]}, index=[7, 3])
    assert listed(table.file, table.kind) == ({"b": 1, "a": 0}, ["cat", "dog"], "")
    assert listed("ba"[i] for i in range(2)) == ({"b": None, "a": None}, None, "")
    assert listed(["b", "a"], [7, 3]) == ({"b": 7, "a": 3}, None, "")
    assert listed(["b", "a"], np.array([[0.5, 1], [2, 3]], object))[0]["b"] == [0.5, 1]
    assert listed(["a"], [b"dog"], ["cat", "dog"])[0] == {"a": 1}
    assert "'dog' is class 0" in listed(["a"], ["dog"])[2]
    assert listed(touch(tmp_path / "flat", "1.png")) == ({"flat/1.png": None}, None, "")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["nowhere"], FileNotFoundError, "nowhere is no folder"),
        (["ant/1.jpg"], NotADirectoryError, "a list of image files"),
        (["bee"], ValueError, "bee holds no image"),
        ([[]], ValueError, "is empty"),
        ([["a", "b"], [0]], ValueError, "2 images and 1 labels"),
        ([["a", "b"], ["cat", float("nan")]], ValueError, "label of b is nan"),
        ([["a", "b"], [1, None]], ValueError, "must be all numbers"),
        ([["a"], ["cat"], ["dog"]], ValueError, "'cat', which `class_names` lacks"),
        ([".", None, ["dog"]], ValueError, "are 'ant', 'bee'"),
        ([".", None, ["ant", "ant"]], ValueError, "more than once"),
        ([".", None, {"ant", "bee"}], TypeError, "must be a list"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.chdir(touch(tmp_path, "ant/1.jpg", "bee/notes.txt"))
    with pytest.raises(error, match=message):
        listed(*arguments)
