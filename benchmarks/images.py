"""Eight small CNNs on 300x300 JPEG files, decoded once or by each: `python -m benchmarks.images`.

Each way is a whole process, which prints its best validation accuracy. Only manyfit also saves its
models. The files are Fashion-MNIST's garments on a grainy background, and are in the page cache.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races import ALLOCATOR, Run, one_thread_each, report, timed
from benchmarks.suite import MLPS

SIZE = (300, 300)
BATCH_SIZE = 32
POINTS = [{"filters": filters, "lr": lr} for filters in (8, 16) for lr in (3e-4, 1e-3, 3e-3, 1e-2)]
#: A run of all ways takes about four minutes on two cores, where JAX's convolutions are slower.
EPOCHS = {"tensorflow": 12, "jax": 3}
#: How many times faster than each peer manyfit means to be.
TARGETS = {"joblib": 2.0, "cached joblib": 1.0, "tuned joblib": None}


def main(
    backends: Sequence[str] = tuple(EPOCHS),
    peers: Sequence[str] = tuple(TARGETS),
    images: int = 1600,
    epochs: int | None = None,
    runs: int = 3,
) -> None:
    ways = ["manyfit", *peers]
    with tempfile.TemporaryDirectory() as folder:
        size = _write_photos(Path(folder), images)
        for backend in backends:
            laps = epochs or EPOCHS[backend]
            # In turns, so that a slow spell of the machine falls on all of them.
            rounds = [[_run(way, folder, laps, backend) for way in ways] for _ in range(runs)]
            print(
                f"\n{len(POINTS)} CNNs, {laps} epochs on {images} JPEG files of "
                f"{size / 1000:.0f} kB, on {backend}: median of {runs}"
            )
            report(dict(zip(ways, zip(*rounds, strict=True), strict=True)), TARGETS)


def build(filters: int, lr: float) -> Any:
    import keras
    from keras import layers

    model = keras.Sequential(
        [
            keras.Input((*SIZE, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(filters, 5, strides=5, activation="relu"),
            layers.MaxPooling2D(4),
            layers.Conv2D(filters, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(lr), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def with_manyfit(folder: Path, epochs: int) -> float:
    import manyfit

    x, y = manyfit.images(folder / "train", size=SIZE)
    validation = manyfit.images(folder / "val", size=SIZE)
    with tempfile.TemporaryDirectory() as run:
        results = manyfit.fit(
            build,
            x,
            y,
            params=POINTS,
            epochs=epochs,
            batch_size=BATCH_SIZE,
            validation_data=validation,
            monitor="val_accuracy",
            directory=run,
            verbose=0,
        )
    assert all(trial.status == "completed" for trial in results)
    return results.best.metrics["val_accuracy"]


def with_joblib(folder: Path, epochs: int, *, cache: bool) -> float:
    import joblib

    one_thread_each()
    train = joblib.delayed(_train)
    return max(joblib.Parallel(n_jobs=-1)(train(point, folder, epochs, cache) for point in POINTS))


def _train(point: dict[str, Any], folder: Path, epochs: int, cache: bool) -> float:
    import keras

    load = partial(keras.utils.image_dataset_from_directory, image_size=SIZE, batch_size=BATCH_SIZE)
    train, validation = load(folder / "train"), load(folder / "val", shuffle=False)
    if cache:  # Caching as uint8, or prefetching after the cache, was no faster.
        train, validation = train.cache(), validation.cache()
    history = build(**point).fit(train, epochs=epochs, validation_data=validation, verbose=0)
    return history.history["val_accuracy"][-1]


WAYS = {
    "manyfit": with_manyfit,
    "joblib": partial(with_joblib, cache=False),
    "cached joblib": partial(with_joblib, cache=True),
    "tuned joblib": partial(with_joblib, cache=True),
}


def _write_photos(folder: Path, count: int) -> float:
    """A fifth of each class is for validation. Returns a file's mean size."""
    from PIL import Image

    garments, labels, _ = MLPS.load()
    rng = np.random.default_rng(0)
    for label in range(10):
        for number, garment in enumerate(garments[labels == label][: count // 10]):
            background = Image.fromarray(rng.integers(90, size=(6, 6, 3), dtype="uint8"))
            shape = np.asarray(Image.fromarray(garment.reshape(28, 28)).resize(SIZE))[..., None]
            pixels = background.resize(SIZE) + shape * rng.uniform(100, 160, 3)
            pixels += rng.normal(0, 6, (*SIZE, 1))  # Without grain, files decode unusually fast.
            path = folder / ("train" if number % 5 else "val") / str(label) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(path, quality=90)
    return statistics.mean(path.stat().st_size for path in folder.rglob("*.jpg"))


def _run(way: str, folder: str, epochs: int, backend: str) -> Run:
    variables = ALLOCATOR if way == "tuned joblib" else {}
    arguments = [f"--epochs={epochs}", "--only", way, folder]
    return timed("benchmarks.images", arguments, backend, **variables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1600)
    parser.add_argument("--epochs", type=int, help=f"by default {EPOCHS}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--backends", nargs="+", choices=EPOCHS, default=tuple(EPOCHS))
    parser.add_argument("--peers", nargs="+", choices=TARGETS, default=tuple(TARGETS))
    parser.add_argument("--only", nargs=2, metavar=("WAY", "FOLDER"), help="one way, untimed")
    options = vars(parser.parse_args())
    if only := options.pop("only"):
        print(WAYS[only[0]](Path(only[1]), options["epochs"]))
    else:
        main(**options)
