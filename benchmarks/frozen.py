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
    peer_points: int = len(_POINTS),
    runs: int = 1,
    toy: bool = False,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = {_FOLDER: folder}
        timed(__spec__.name, ["--as", "plain", "backbone"], backends[0], **variables)
        for backend in backends:
            for name in workloads:
                _race(name, backend, peer_points, runs, ["--toy"] * toy, variables)


def _race(
    name: str, backend: str, points: int, runs: int, flags: list[str], variables: dict[str, str]
) -> None:
    workload = WORKLOADS[name].toy() if flags else WORKLOADS[name]
    measured: dict[str, list[Run]] = {"manyfit": []}
    notes = []
    for _ in range(runs):
        for way in ("manyfit", *[BY_HAND] * (name == "plain"), *[PEER] * (points > 0)):
            arguments = ["--as", name, way, "--peer-points", str(points), *flags]
            allocator = ALLOCATOR if way == PEER else {}
            seconds, accuracy = timed(__spec__.name, arguments, backend, **variables, **allocator)
            if way == PEER and (left := len(workload.points) - points) > 0:
                each, workers = _later_trials(Path(variables[_FOLDER], _TIMES))
                notes.append(
                    f"  {PEER} is extrapolated: {points} points took {seconds:.1f} s, and each of "
                    f"the other {left} counts as {each:.1f} s on one of {workers} workers, as the "
                    "trials after a worker's first did. Its accuracy is of those points."
                )
                seconds += left * each / workers
            measured.setdefault(way, []).append((seconds, accuracy))
    print(f"\n{workload.about}, on {backend}: median of {runs}{', as a toy' * bool(flags)}")
    report(measured, {} if flags else {PEER: TARGETS[name]})
    print(*notes, sep="\n", end="\n" * bool(notes), flush=True)


def _later_trials(path: Path) -> tuple[float, int]:
    """The seconds of a trial that did not start its worker, and the number of workers."""
    by_worker: dict[int, list[float]] = {}
    for worker, seconds in json.loads(path.read_text()):
        by_worker.setdefault(worker, []).append(seconds)
    if not (later := [seconds for each in by_worker.values() for seconds in each[1:]]):
        raise SystemExit("No worker had a second trial. Give the peer two points for each core.")
    return statistics.mean(later), len(by_worker)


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
    Path(os.environ[_FOLDER], _TIMES).write_text(json.dumps([trial[1:] for trial in trials]))
    return max(trial[0] for trial in trials)


def _timed_trial(workload: Workload, point: dict[str, Any], data: Any) -> tuple[float, int, float]:
    began = time.perf_counter()
    return ways._train(workload, point, *data), os.getpid(), time.perf_counter() - began


def _one_way(name: str, way: str, peer_points: int, *, toy: bool) -> float:
    workload = WORKLOADS[name]
    if way == "backbone":
        return _write_backbone(workload)
    workload = workload.toy() if toy else workload
    if way == PEER:
        with tempfile.TemporaryDirectory() as cache:
            # As for every model that convolves, many steps to a call would gain nothing.
            tuned = ways.tuned(workload, cache)
            return _with_joblib(replace(tuned, points=workload.points[:peer_points]))
    if way == BY_HAND:
        with _pool():
            return ways.with_manyfit(Features(**vars(workload) | {"build": head}))
    return ways.with_manyfit(workload)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=tuple(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument(
        "--peer-points",
        type=int,
        default=len(_POINTS),
        help="time the peer on so many points, two or more for each core, and extrapolate from "
        "its later trials; 0 leaves it out",
    )
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--toy", action="store_true", help="two points and two batches of each")
    parser.add_argument("--as", nargs=2, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if one := options.pop("as"):
        print(_one_way(*one, options["peer_points"], toy=options["toy"]))
        sys.exit()
    main(**options)
