"""The keys, folder names and origins by which a later call recognizes a trial.

`stored_keys.json` holds them as released versions store them. Never change an entry: users' runs
would no longer resume. To add the cases that it lacks, run this file as a script, with JAX.
"""

import collections
import dataclasses
import decimal
import enum
import functools
import importlib.metadata
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import manyfit

PINNED = Path(__file__).with_name("stored_keys.json")
VERSIONS = {
    "Python's version": "{}.{}".format(*sys.version_info),
    "Keras's version": importlib.metadata.version("keras"),
    "Keras's backend": keras.backend.backend(),
}
X = (np.arange(48).reshape(16, 3) % 7 / 4).astype("float32")
Y = np.arange(16, dtype="int64") % 2
SCALE = 3


def build(**params):
    return SCALE * math.tanh(len(params))


def other(depth=2, **params):
    return depth


class Activation(enum.Enum):
    RELU = 1


@dataclasses.dataclass
class Config:
    depth: int = 2


class Freezer(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = epoch > SCALE


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2], Y[index::2]


def compiled():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    return model


def values(*given):
    return {"params": [{"v": value} for value in given]}


#: The arguments of each call, beside those in `stored_by`. Their digests hold for any version.
PORTABLE = {
    "defaults": dict,
    "numbers": lambda: values(1, 1.0, True, None, -0.0, 1e-7, 2**70, math.inf, math.nan, 1j),
    "texts": lambda: values("relu", "ReLU", "1", "", " a", "a/b:c", "größe", "x" * 200, b"\0"),
    "containers": lambda: values((1, 2), [1, 2], (), {"b": 1, "a": [None]}, frozenset({3})),
    "arrays": lambda: values(np.float32(0.1), np.int64(3), X[:2], np.arange(20_000, dtype="int32")),
    "twice the same": lambda: values(1, 1),
    "several names": lambda: {"params": manyfit.grid(units=[8], lr=[0.1], batch_size=[4, 8])},
    "sample": lambda: {
        "params": manyfit.sample(
            3, seed=7, lr=manyfit.log_uniform(1e-4, 0.1), k=manyfit.uniform(1, 9, integer=True)
        )
    },
    "builders": lambda: {"models": [build, other, build]},
    "named builders": lambda: {"models": {"con": build, "wide net": other}},
    "repeats and folds": lambda: {"repeats": 2, "folds": 2, "seed": 5},
    "groups": lambda: {"folds": 2, "groups": np.arange(16, dtype="int64") // 4},
    "given folds": lambda: {"folds": [(Y.cumsum()[1::2], Y[:1])] * 2},
    "validation": lambda: {"validation_data": (X[:4], Y[:4]), "sample_weight": X[:, 0]},
    "rows": lambda: {"rows": np.arange(8, dtype="int64"), "validation_split": 0.25},
    "nested data": lambda: {"x": {"b": X, "a": [X[:, 0], X.astype("float64")]}, "y": (Y, Y)},
    "table": lambda: {"x": pd.DataFrame(X, columns=["a", "b", "c"]), "y": pd.Series(Y)},
    "options": lambda: {
        "batch_size": 4,
        "epochs": 9,
        "initial_epoch": 1,
        "shuffle": "batch",
        "class_weight": {1: 2.0, 0: 1},
        "steps_per_epoch": 2,
        "validation_split": 0.5,
        "validation_steps": 1,
        "validation_batch_size": 2,
        "validation_freq": [2, 4],
    },
    "ranking": lambda: {"monitor": "accuracy", "mode": "max", "restore_best_weights": True},
    "asha by name": lambda: {"pruner": "asha"},
    "asha": lambda: {"pruner": manyfit.ASHA(min_epochs=2, monitor="auc", mode="max")},
    "own objects": lambda: values(
        manyfit.ASHA(),
        manyfit.PBT(),
        manyfit.ESGD(),
        manyfit.uniform(0, 1),
        manyfit.grid(a=[1]),
        manyfit.SkipTrial,
        manyfit.Pool,
        manyfit.Population,
        manyfit.Results,
        manyfit.Trial,
        manyfit.WorkerDied,
        manyfit.current,
        manyfit.evolve,
        manyfit.fit,
        manyfit.load,
    ),
}
#: These have digests of bytecode, of pickles or of Keras's configs.
VERSIONED = {
    "objects": lambda: values(
        Activation.RELU, Config(), decimal.Decimal("0.1"), collections.OrderedDict(a=1), range(3)
    ),
    "functions": lambda: values(other, functools.partial(other, 3), math.tanh, np.mean, Config),
    "keras objects": lambda: values(
        keras.optimizers.Adam(0.1), keras.regularizers.L2(0.5), keras.layers.Dense
    ),
    "builder": lambda: {"models": [build, functools.partial(other, depth=3)]},
    "compiled model": lambda: {"models": {"net": compiled()}},
    "data functions": lambda: {"x": lambda: X * SCALE, "rows": lambda: np.arange(4)},
    "data set": lambda: {"x": Batches(), "y": None},
    "callbacks": lambda: {
        "callbacks": [keras.callbacks.EarlyStopping("loss"), keras.callbacks.History(), Freezer()]
    },
    "callbacks function": lambda: {"callbacks": lambda: [Freezer()]},
    "after": lambda: {"after": lambda model: {"name": manyfit.current().name}},
}


def stored_by(arguments, directory):
    """Return what a call stores whose time is up before any trial has begun."""
    defaults = {"models": build, "x": X, "y": Y, "processes": 0, "verbose": 0}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the .* trials has trained")
        results = manyfit.fit(**defaults | arguments, directory=directory, time_budget=1e-9)
    trials, origin = {}, {}
    for trial in results:
        notes = json.loads((trial.directory / "trial.json").read_text("utf-8"))["notes"]
        trials[trial.directory.name] = f"{notes['key']} seed={trial.seed}"
        origin |= notes["origin"]
    return {"trials": trials, "origin": origin}


@pytest.mark.parametrize("case", [*PORTABLE, *VERSIONED])
def test_a_call_stores_what_released_versions_store(case):
    pinned = json.loads(PINNED.read_text("utf-8"))
    wanted = pinned["defaults"]["origin"] | pinned[case]["origin"]
    wanted = {label: fact for label, fact in wanted.items() if fact is not None}
    got = stored_by((PORTABLE | VERSIONED)[case](), "run")
    if not VERSIONS.items() <= wanted.items():
        if case in VERSIONED:
            pytest.skip("Its digests hold only for the Python and the Keras that stored them.")
        builders = [label for label in wanted if label.startswith("the builder")]
        wanted |= {label: got["origin"][label] for label in (*VERSIONS, *builders)}
    assert got == {"trials": pinned[case]["trials"], "origin": wanted}


def pin_new_cases():
    """Add the missing cases, each with its origin's difference from that of the defaults."""
    pinned = json.loads(PINNED.read_text("utf-8")) if PINNED.exists() else {}
    for case, arguments in (PORTABLE | VERSIONED).items():
        if case not in pinned:
            with tempfile.TemporaryDirectory() as directory:
                stored = stored_by(arguments(), directory)
            usual = pinned["defaults"]["origin"] if pinned else {}
            own = dict.fromkeys(usual) | stored["origin"]
            origin = {label: fact for label, fact in own.items() if fact != usual.get(label)}
            pinned[case] = {**stored, "origin": origin}
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    pin_new_cases()
