"""A second call is refused if a file that the directory's trials read holds something else."""

import glob
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from levels import ONES, ZEROS, levels, line

import manyfit


def write(value, folder="."):
    """Write the same number in each format, always in as many bytes."""
    Path(folder, "north.txt").write_text(f"{value}\n" * 8)
    with h5py.File(Path(folder, "north.h5"), "w") as file:
        file["value"] = value
    with closing(sqlite3.connect(Path(folder, "north.db"))) as database, database:
        database.execute("create table if not exists shop (value)")
        database.execute("delete from shop")
        database.execute("insert into shop values (?)", [value])


def text(shop):
    return np.loadtxt(f"{shop}.txt")


def hdf5(shop):
    with h5py.File(f"{shop}.h5") as file:
        return file["value"][()]


def query(shop):
    """Reads a file that only SQLite's own C code knows of."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("attach ? as shops", [f"{shop}.db"])
        return ZEROS + database.execute("select value from shop").fetchone()[0]


def connected(level):
    with closing(sqlite3.connect("file:north.db?mode=ro", uri=True)) as database:
        return line(level + database.execute("select value from shop").fetchone()[0])


def read_by_tensorflow(level):
    import tensorflow as tf

    return line(level + len(set(tf.io.read_file("north.txt").numpy())))


def lines(joined=False):
    import tensorflow as tf

    names = tf.data.Dataset.from_tensor_slices(["north" if joined else "north.txt"])
    names = names.map(lambda name: tf.strings.join(["./", name, ".txt"])) if joined else names
    numbers = names.flat_map(tf.data.TextLineDataset).map(tf.strings.to_number)
    return numbers.map(lambda number: ([1.0], number)).batch(8)


def generated(shop="north"):
    yield ONES, text(shop)


class Unseen(keras.utils.Sequence):
    """Reads its file as an image decoder would, past Python."""

    def __init__(self, paths):
        super().__init__()
        self.paths = paths

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return ONES, query(self.paths[index].removesuffix(".db"))


READERS = {
    "a data function": lambda: (line, {"x": ONES, "y": lambda: text("north")}, "north.txt"),
    "the builder": lambda: (lambda level: line(level + hdf5("north")), {}, "north.h5"),
    "SQLite": lambda: (connected, {}, "north.db"),
    "tf.io": lambda: (read_by_tensorflow, {}, "north.txt"),
    "after": lambda: (line, {"after": lambda model: {"sum": text("north").sum()}}, "north.txt"),
    "tf.data": lambda: (line, {"x": lines(), "y": None}, "north.txt"),
    "a function's tf.data": lambda: (line, {"x": lambda: lines(True), "y": None}, "north.txt"),
    "a generator": lambda: (line, {"x": generated(), "y": None}, "north.txt"),
    "a PyDataset": lambda: (line, {"x": Unseen(["north.db"]), "y": None}, "north.db"),
    "a library": lambda: (line, {"y": lambda: query("north")}, "the function for `y`"),
}


@pytest.mark.filterwarnings("ignore:The run in")
@pytest.mark.parametrize(
    "reader",
    [pytest.param(name, marks=[pytest.mark.soak] * ("tf." in name)) for name in READERS],
)
def test_other_contents_are_refused_and_the_same_ones_written_anew_are_not(fit, reader):
    def call(*points):
        build, options, _ = READERS[reader]()
        data = {"x": ONES, "y": ZEROS} | options
        return fit(build, **data, params=levels(*points), directory="run")

    write(1)
    call(1)
    for name in ("north.txt", "north.h5", "north.db"):
        os.utime(name)
    call(1, 2)
    times = os.stat("north.txt")
    write(2)
    os.utime("north.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ValueError, match=f"trained otherwise: .*{READERS[reader]()[2]}"):
        call(1, 2, 3)
    assert len(manyfit.open_run("run")) == 2


@pytest.mark.parametrize(
    ("find", "sees_the_south"),
    [
        (lambda: glob.glob("data/north*.txt"), False),
        (lambda: Path("data").rglob("north*.txt"), False),
        (lambda: [f"data/{name}" for name in os.listdir("data")], True),
    ],
)
def test_a_file_that_a_trial_would_now_find_too_is_a_change(fit, find, sees_the_south):
    def call(*points):
        build = lambda level: line(level + sum(np.loadtxt(path) for path in find()))  # noqa: E731
        return fit(build, ONES, ZEROS, params=levels(*points), directory="run")

    Path("data").mkdir()
    Path("data/north1.txt").write_text("1")
    call(1)
    if not sees_the_south:
        Path("data/south.txt").write_text("1")
    call(1, 2)
    Path("data/north2.txt").write_text("1")
    with pytest.raises(ValueError, match=r"north2\.txt"):
        call(1, 2, 3)


def test_a_file_that_a_parameter_names_counts_however_it_is_read(fit):
    def call():
        build = lambda path: line(query(path.stem)[0])  # noqa: E731
        return fit(build, ONES, ZEROS, params=[{"path": Path("north.db")}], directory="run")

    write(1)
    call()
    write(2)
    with pytest.raises(ValueError, match=r"the contents of north\.db, which they read"):
        call()


@pytest.mark.filterwarnings("ignore:The run in")
def test_a_moved_file_is_no_change_unless_it_has_changed_too(fit, tmp_path):
    def call(folder):
        root = tmp_path / folder / "data"
        return fit(lambda: line(text(root / "north")[0]), ONES, ZEROS, directory="run")

    Path("old/data").mkdir(parents=True)
    write(1, "old/data")
    first = call("old")
    shutil.move("old", "new")
    assert call("new")[0].score == first[0].score
    write(2, "new/data")
    with pytest.raises(ValueError, match=r"new.data.north\.txt"):
        call("new")


def test_what_the_run_writes_or_only_a_watcher_reads_and_random_data_do_not_count(fit):
    def build(level, log):
        count = Path("count.txt")
        count.write_text(str(int(count.read_text()) + 1))
        with h5py.File("count.h5", "a") as file:
            file.attrs["count"] = count.read_text()
        return line(level)

    def call(*points):
        watcher = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: text("north"))
        params = manyfit.grid(level=points, log=["count.txt"])
        noise = lambda: np.random.default_rng().random(8)  # noqa: E731
        return fit(build, ONES, noise, params=params, callbacks=[watcher], directory="run")

    write(1)
    Path("count.txt").write_text("0")
    call(1)
    call(1, 2)
    write(2)
    assert [trial.status for trial in call(1, 2, 3)] == ["completed"] * 3


def test_a_change_can_be_accepted_and_a_trial_without_a_record_resumes(fit, monkeypatch):
    def call():
        return fit(lambda: line(hdf5("north")), ONES, ZEROS, directory="run")[0]

    write(1)
    first = call()
    write(2)
    with monkeypatch.context() as patch:
        patch.setenv("MANYFIT_ACCEPT_CHANGES", "1")
        with pytest.warns(RuntimeWarning, match=r"although the contents of north\.h5"):
            call()
    record = json.loads((first.directory / "trial.json").read_text())
    del record["notes"]["inputs"]
    (first.directory / "trial.json").write_text(json.dumps(record))
    assert call().score == first.score


@pytest.mark.filterwarnings("ignore:The run in")
def test_a_callback_that_was_seen_to_act_on_the_model_may_not_change(fit):
    def call(value, *points):
        class Set(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                self.model.optimizer.nesterov = value

        callbacks = [Set()] if value else []
        return fit(line, ONES, ZEROS, params=levels(*points), callbacks=callbacks, directory="run")

    call(None, 1)
    with pytest.raises(ValueError, match="the `callbacks` that seem only to watch have changed"):
        call(True, 1, 2)


def test_trials_whose_callbacks_would_write_one_file_are_refused(fit):
    def callbacks(level):
        return [keras.callbacks.ModelCheckpoint(f"best-{level}.keras")]

    assert fit(line, ONES, ZEROS, params=levels(1, 2), callbacks=callbacks).best
    with pytest.raises(ValueError, match=r"would overwrite each other's .*best-1\.keras"):
        fit(line, ONES, ZEROS, params=levels(1), repeats=2, callbacks=callbacks)
