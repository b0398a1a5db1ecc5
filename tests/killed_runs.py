"""Kills a run again and again, and checks what it leaves: `python killed_runs.py KILLS OPTIONS`.

Each call is a fork of this process, so that Keras is imported once. A moment is counted in the
call's operations on files of the run, and half of the time a few milliseconds are added. So many
kills fall inside a commit, which a clock alone would hardly ever hit.
"""

import io
import itertools
import json
import math
import os
import random
import signal
import sys
import threading
import traceback
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np

import kit
import manyfit
from manyfit.runs.framework import import_keras

RATES = [0.02, 0.3, 0.1]
OPERATIONS = ("open", "os.mkdir", "os.remove", "os.rename")


def build(lr):
    import keras

    with open("built", "a") as built:
        print(manyfit.current().name, file=built)
    layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return kit.classifier(*layers, optimizer=keras.optimizers.Adam(lr))


def make_callbacks():
    import keras

    return [
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.EarlyStopping(patience=3),
    ]


def call(directory, options, moment=(math.inf, 0.0)):
    """Run `fit` in a fork, and return the number of its file operations, or None if killed."""
    Path("built").write_text("")
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        return None if status else int(Path("operations").read_text())
    try:
        counter = die_at(*moment, directory)
        warnings.simplefilter("error", RuntimeWarning)  # As of a file that is damaged.
        points = manyfit.grid(lr=RATES)
        given = {"params": points, "epochs": 5, "directory": directory, "verbose": 0, **options}
        kit.fit_tuned(build, kit.X, kit.Y, **given)
        Path("operations").write_text(str(next(counter)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def die_at(operation, delay, directory):
    counter, pid = itertools.count(), os.getpid()

    def on_event(event, arguments):
        if event in OPERATIONS and directory in str(arguments[0]) and next(counter) == operation:
            if not delay:
                os.kill(pid, signal.SIGKILL)
            threading.Timer(delay, os.kill, (pid, signal.SIGKILL)).start()

    sys.addaudithook(on_event)
    return counter


def finished_in(directory):
    if not Path(directory, "manyfit.json").exists():
        return {}
    return {trial.name: trial for trial in manyfit.open_run(directory)}


def variables_of(trial):
    """Return the values of a trial's saved variables, with those of its optimizer."""
    with zipfile.ZipFile(trial.model_path) as archive:
        content = io.BytesIO(archive.read("model.weights.h5"))
    found = []
    with h5py.File(content) as file:
        file.visititems(lambda _, item: found.append(item) or None)
        return np.concatenate([np.ravel(item) for item in found if isinstance(item, h5py.Dataset)])


def assert_same(got, wanted):
    assert (got.status, got.stop_reason) == (wanted.status, wanted.stop_reason), got.name
    kit.assert_same_history(got.history, wanted.history)
    np.testing.assert_allclose(got.score, wanted.score, rtol=1e-5)
    if got.model_path and wanted.model_path:
        np.testing.assert_allclose(variables_of(got), variables_of(wanted), rtol=1e-4, atol=1e-5)


def models_in(directory):
    return sorted(path.parent.name for path in Path(directory).glob("trials/*/model.keras"))


def main(kills, options):
    options["callbacks"] = make_callbacks
    if options["processes"] == 0:
        import_keras()
        # Every epoch is saved, as if it were long.
        options["tuning"] = {"share_of_time_for_checkpoints": math.inf}
    operations = call("run-straight", options)
    wanted, chance, went_on = finished_in("run-straight"), random.Random(6), 0
    for directory in (f"run-{number}" for number in itertools.count()):
        before, has_ended = {}, False
        while not has_ended:
            moment = chance.randrange(operations), chance.choice([0, chance.uniform(0, 0.05)])
            checkpoints = {p.parent.name for p in Path(directory).glob("trials/*/checkpoint.zip")}
            has_ended = call(directory, options, moment if kills else (math.inf, 0)) is not None
            kills -= not has_ended
            built, now = set(Path("built").read_text().split()), finished_in(directory)
            assert before.keys() <= now.keys(), f"A finished trial was lost at {moment}."
            assert not built & before.keys(), f"A finished trial was repeated at {moment}."
            for name, trial in now.items():
                assert_same(trial, wanted[name])
            before, went_on = now, went_on + len(built & checkpoints)
        assert list(now) == list(wanted)
        assert models_in(directory) == models_in("run-straight")
        if not kills:
            print(json.dumps({"went on": went_on, "ends": [t.status for t in wanted.values()]}))
            return


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
