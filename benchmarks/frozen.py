"""Heads on a frozen MobileNetV2, against tuned joblib: `python -m benchmarks.frozen [--help]`.

The backbone has random weights, which are written to a file beforehand. Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ways
from benchmarks.races import ALLOCATOR, Run, one_thread_each, report, timed
from benchmarks.workloads import Workload

BACKENDS = ("jax", "tensorflow", "torch")
SHAPE = (96, 96, 3)
PEER, BY_HAND = "tuned joblib", "by hand"
#: How many times as fast as tuned joblib manyfit means to be.
TARGETS = {"plain": 15, "flips": 4}
#: The variable that names the folder with the backbone's weights and the peer's times.
_FOLDER = "FROZEN_FOLDER"
_WEIGHTS, _TIMES = "backbone.weights.h5", "times.json"
#: The first epoch compiles, and the second is like all the others.
_EPOCHS_OF_A_PART = 2


class Pictures(Workload):
    """Fashion-MNIST as colour images of the backbone's size."""

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        def enlarged(flat: Any) -> Any:
            images = flat.reshape(-1, 28, 28, 1).repeat(3, 1).repeat(3, 2).repeat(3, 3)
            return np.pad(images, [(0, 0), (6, 6), (6, 6), (0, 0)])

        x, y, (x_val, y_val) = self.load_bytes()
        return enlarged(x), y, (enlarged(x_val), y_val)


class Features(Pictures):
    """What a user gets who computes the features once, in a pool."""

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        x, y, (x_val, y_val) = super().load()
        parts = np.array_split(np.concatenate([x, x_val]), os.cpu_count() or 1)
        features = np.concatenate(_pool().map(_features_of, parts))
        return features[: len(x)], y, (features[len(x) :], y_val)

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        return super().arguments(x, y, validation) | {"pool": _pool()}


@functools.cache
def _pool() -> Any:
    import manyfit

    return manyfit.Pool()


def backbone(*, is_loaded: bool = True) -> Any:
    import keras

    weights = str(Path(os.environ[_FOLDER], _WEIGHTS)) if is_loaded else None
    return keras.applications.MobileNetV2(SHAPE, include_top=False, weights=weights, pooling="avg")


def transfer(lr: float, dropout: float, *, flips: bool = False) -> Any:
    import keras

    base = backbone()
    base.trainable = False
    x = inputs = keras.Input(SHAPE)
    if flips:
        x = keras.layers.RandomFlip("horizontal")(x)
    x = base(keras.applications.mobilenet_v2.preprocess_input(x))
    return _with_head(inputs, x, lr, dropout)


def head(lr: float, dropout: float) -> Any:
    import keras

    inputs = keras.Input((1280,))
    return _with_head(inputs, inputs, lr, dropout)


def _with_head(inputs: Any, features: Any, lr: float, dropout: float) -> Any:
    import keras

    outputs = keras.layers.Dense(10, "softmax")(keras.layers.Dropout(dropout)(features))
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.Adam(lr), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def _features_of(images: Any) -> Any:
    return backbone().predict(images.astype("float32") / 127.5 - 1, verbose=0)


_POINTS = [
    {"lr": float(lr), "dropout": dropout}
    for lr in np.geomspace(3e-3, 1e-4, 8)
    for dropout in (0.1, 0.3)
]
WORKLOADS = {
    "plain": Pictures("16 heads on a frozen MobileNetV2", transfer, _POINTS, 3200, 640, epochs=10),
    "flips": Pictures(
        "16 heads on a frozen MobileNetV2 behind random flips",
        functools.partial(transfer, flips=True),
        _POINTS,
        640,
        128,
        epochs=10,
    ),
}


def main(
    workloads: Sequence[str] = tuple(WORKLOADS),
    backends: Sequence[str] = BACKENDS,
    peer: str = "whole",
    runs: int = 1,
    toy: bool = False,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = {_FOLDER: folder}
        timed(__spec__.name, ["--as", "plain", "backbone"], backends[0], **variables)
        for backend in backends:
            for name in workloads:
                _race(name, backend, peer, runs, ["--toy"] * toy, variables)


def _race(
    name: str, backend: str, peer: str, runs: int, flags: list[str], variables: dict[str, str]
) -> None:
    workload = WORKLOADS[name].toy() if flags else WORKLOADS[name]
    measured: dict[str, list[Run]] = {"manyfit": []}
    notes = []
    for _ in range(runs):
        for way in ("manyfit", *[BY_HAND] * (name == "plain"), *[PEER] * (peer != "none")):
            arguments = ["--as", name, way, "--peer", peer, *flags]
            allocator = ALLOCATOR if way == PEER else {}
            seconds, accuracy = timed(__spec__.name, arguments, backend, **variables, **allocator)
            if way == PEER and peer == "part":
                epochs = json.loads(Path(variables[_FOLDER], _TIMES).read_text())
                left = len(workload.points) * workload.epochs - len(epochs) * _EPOCHS_OF_A_PART
                notes.append(
                    f"  {PEER} is extrapolated: {len(epochs)} points took {seconds:.1f} s for "
                    f"{_EPOCHS_OF_A_PART} epochs. The other {left} epochs count as "
                    f"{statistics.mean(epochs):.1f} s each on one of {len(epochs)} workers, and "
                    "building and compiling the other points as nothing."
                )
                seconds += left * statistics.mean(epochs) / len(epochs)
            measured.setdefault(way, []).append((seconds, accuracy))
    print(f"\n{workload.about}, on {backend}: median of {runs}{', as a toy' * bool(flags)}")
    report(measured, {} if flags else {PEER: TARGETS[name]})
    print(*notes, sep="\n", end="\n" * bool(notes), flush=True)


def _write_backbone(workload: Workload) -> float:
    """Fit the normalizations to the images, without which all features would be about zero."""
    import keras

    keras.utils.set_random_seed(0)
    model, images = backbone(is_loaded=False), workload.load()[0][:128] / np.float32(127.5) - 1
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    model.save_weights(Path(os.environ[_FOLDER], _WEIGHTS))
    spread = float(keras.ops.convert_to_numpy(model(images)).std(axis=0).mean())
    assert spread > 0.01, "The features do not tell the images apart."
    return spread


def _with_joblib(workload: Workload) -> float:
    import joblib

    one_thread_each()
    data, train = workload.load(), joblib.delayed(_timed_trial)
    trials = joblib.Parallel(n_jobs=-1)(train(workload, p, data) for p in workload.points)
    accuracies, last_epochs = zip(*trials, strict=True)
    Path(os.environ[_FOLDER], _TIMES).write_text(json.dumps(last_epochs))
    return max(accuracies)


def _timed_trial(workload: Workload, point: dict[str, Any], data: Any) -> tuple[float, float]:
    """Return a trial's accuracy, and the seconds of its last epoch."""
    import keras

    starts: list[float] = []
    clock = keras.callbacks.LambdaCallback(lambda *_: starts.append(time.perf_counter()))
    options = {"epochs": workload.epochs, "callbacks": [clock], "verbose": 0}
    history = workload.build(**point).fit(**workload.arguments(*data), **options).history
    return history["val_accuracy"][-1], time.perf_counter() - starts[-1]


def _one_way(name: str, way: str, peer: str, *, toy: bool) -> float:
    workload = WORKLOADS[name]
    if way == "backbone":
        return _write_backbone(workload)
    workload = workload.toy() if toy else workload
    if way == PEER:
        with tempfile.TemporaryDirectory() as cache:
            # As for every model that convolves, many steps to a call would gain nothing.
            tuned = ways.tuned(workload, cache)
            tuned = replace(tuned, points=workload.points)
            if peer == "part":
                tuned = replace(
                    tuned, points=tuned.points[: os.cpu_count()], epochs=_EPOCHS_OF_A_PART
                )
            return _with_joblib(tuned)
    if way == BY_HAND:
        with _pool():
            return ways.with_manyfit(Features(**vars(workload) | {"build": head}))
    return ways.with_manyfit(workload)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=tuple(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument(
        "--peer",
        choices=("whole", "part", "none"),
        default="whole",
        help="with `part`, time two epochs on each core and extrapolate, in the peer's favour",
    )
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--toy", action="store_true", help="two points and two batches of each")
    parser.add_argument("--as", nargs=2, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if one := options.pop("as"):
        print(_one_way(*one, options["peer"], toy=options["toy"]))
        sys.exit()
    main(**options)
