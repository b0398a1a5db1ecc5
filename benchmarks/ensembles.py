"""An ensemble against the best single model, on test rows: `python -m benchmarks.ensembles`.

Each data set gets 12 random MLPs on 4 folds of three quarters of its rows. The single models are
the run's `best`, and its point trained again on all those rows for its best epoch.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import datasets

import manyfit
from benchmarks.races import verdict
from benchmarks.workloads import Table

TARGET = 4 / 5


def _bundled(load: Any) -> Any:
    return functools.partial(load, return_X_y=True)


#: Each with its number of classes, or 0 for a regression.
DATA_SETS = {
    "breast cancer": (_bundled(datasets.load_breast_cancer), 2),
    "diabetes": (_bundled(datasets.load_diabetes), 0),
    "digits": (_bundled(datasets.load_digits), 10),
    "iris": (_bundled(datasets.load_iris), 3),
    "wine": (_bundled(datasets.load_wine), 3),
    "Fashion-MNIST, 7x7": (lambda: Table("", print, [], 3_000).load()[:2], 10),
}


def build(features: int, classes: int, units: int, depth: int, dropout: float, lr: float) -> Any:
    import keras
    from keras import layers

    body = [n for _ in range(depth) for n in (layers.Dense(units, "relu"), layers.Dropout(dropout))]
    head = layers.Dense(classes, "softmax") if classes else layers.Dense(1)
    model = keras.Sequential([keras.Input((features,)), *body, head])
    model.compile(
        keras.optimizers.Adam(lr), "sparse_categorical_crossentropy" if classes else "mse"
    )
    return model


def compare(name: str, points: int, epochs: int, pool: manyfit.Pool, folder: str) -> bool:
    """Print the test losses, and return whether the ensemble beats both single models."""
    load, classes = DATA_SETS[name]
    x, y = load()
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 4])
    x = (x - x[train].mean(0)) / (x[train].std(0) + 0.1 * x[train].std(0).mean())
    y = y if classes else (y - y[train].mean()) / y[train].std()
    axes = {"units": [32, 64, 128], "depth": [1, 2], "dropout": manyfit.uniform(0.05, 0.4)}
    params = manyfit.sample(points, lr=manyfit.log_uniform(1e-3, 2e-2), **axes)
    builder = functools.partial(build, x.shape[1], classes)
    fit = functools.partial(manyfit.fit, builder, x[train], y[train], pool=pool, verbose=0)
    options = {"folds": 4, "restore_best_weights": True, "directory": f"{folder}/folds"}
    results = fit(params=params, epochs=epochs, overwrite=True, **options)
    best = results.best
    again = fit(params=best.params, epochs=best.best_epoch, directory=folder, overwrite=True).best
    began = time.perf_counter()
    ensemble = results.ensemble(x[train], y[train], pool=pool)
    seconds = time.perf_counter() - began
    models = best.load_model(), again.load_model(), ensemble
    losses = [model.evaluate(x[test], y[test], verbose=0) for model in models]
    members = sum(layer.name.startswith("member") for layer in ensemble.layers)
    print(
        f"{name:<20}",
        *(f"{loss:9.4f}" for loss in losses),
        f"{members:8} {seconds:8.1f}",
        flush=True,
    )
    return losses[2] < min(losses[:2])


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA_SETS, default=tuple(DATA_SETS))
    parser.add_argument("--points", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=30)
    given = parser.parse_args(arguments)
    print(f"{'Test loss':<20}      best retrained  ensemble  members  seconds")
    with manyfit.Pool() as pool, tempfile.TemporaryDirectory() as folder:
        wins = [compare(name, given.points, given.epochs, pool, folder) for name in given.data]
    is_met = sum(wins) >= TARGET * len(wins)
    print(f"The ensemble wins on {sum(wins)} of {len(wins)}  [target 4 of 5: {verdict(is_met)}]")


if __name__ == "__main__":
    main(sys.argv[1:])
