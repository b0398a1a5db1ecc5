"""The kinds of sweep that are timed, and their data, which is mostly Fashion-MNIST."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
#: The variable that names the folder for what a workload prepares.
FILES = "SWEEP_FILES"


@dataclass(frozen=True)
class Workload:
    about: str
    build: Callable[..., Any]
    points: list[dict[str, Any]]
    train_rows: int
    #: For each backend, the options of `compile` with which stock Keras is fastest.
    tuned: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    epochs: int = 2
    batch_size: int = 32
    engine: str = "auto"
    stops_early: ClassVar[bool] = False
    #: The points that each of a peer's workers trains, however soon it is cut short.
    least_points: ClassVar[int] = 2

    @property
    def validation_rows(self) -> int:
        return self.train_rows // 5

    def toy(self) -> Workload:
        """Enough to show that a way works."""
        rows = max(5, 2 * self.batch_size)
        return replace(self, points=self.points[:2], train_rows=rows, epochs=1)

    def prepare(self) -> None:
        """Make the files that a user would have beforehand."""

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        x, y, (x_val, y_val) = self.load_bytes()
        return x.astype("float32") / 255, y, (x_val.astype("float32") / 255, y_val)

    def load_bytes(self) -> tuple[Any, Any, tuple[Any, Any]]:
        """The first rows of Fashion-MNIST's training set, and its last ones for validation."""
        images = read_idx("train-images-idx3-ubyte.gz", header=16).reshape(-1, 784)
        labels = read_idx("train-labels-idx1-ubyte.gz", header=8)
        train, validation = slice(self.train_rows), slice(-self.validation_rows, None)
        return images[train], labels[train], (images[validation], labels[validation])

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        """Those of `fit` but `epochs`, from what `load` gave. Peers make them in their workers."""
        return {"x": x, "y": y, "batch_size": self.batch_size, "validation_data": validation}

    def folds_of(self, x: Any, y: Any, validation: Any) -> Iterator[tuple[Any, Any, Any]]:
        yield x, y, validation

    def accuracy_in(self, history: dict[str, list[float]]) -> float:
        return history["val_accuracy"][-1]


class OnTfData(Workload):
    load = Workload.load_bytes

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        import tensorflow as tf

        def scale(image: Any, label: Any) -> tuple[Any, Any]:
            return tf.cast(image, "float32") / 255, label

        def batched(rows: Any) -> Any:
            rows = rows.map(scale, num_parallel_calls=tf.data.AUTOTUNE)
            return rows.batch(self.batch_size).prefetch(tf.data.AUTOTUNE)

        slices = tf.data.Dataset.from_tensor_slices
        train = slices((x, y)).shuffle(10_000)
        return {"x": batched(train), "validation_data": batched(slices(validation))}


class OnPyDataset(Workload):
    load = Workload.load_bytes

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        from benchmarks.subclasses import Pictures

        return {
            "x": Pictures(x, y, self.batch_size, shuffles=True),
            "validation_data": Pictures(*validation, self.batch_size, shuffles=False),
        }


class Hooked(Workload):
    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        from benchmarks.subclasses import CosineRate

        hook = CosineRate(steps=self.epochs * math.ceil(len(x) / self.batch_size))
        return super().arguments(x, y, validation) | {"callbacks": [hook]}


@dataclass(frozen=True)
class Table(Workload):
    """Each image as a row of 49 means. It is cross-validated, with early stopping."""

    folds: int = 5
    stops_early = True

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        x, y, validation = super().load()
        return x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49), y, validation

    def splits(self) -> list[tuple[Any, Any]]:
        fold = np.arange(self.train_rows) % self.folds
        return [(np.flatnonzero(fold != n), np.flatnonzero(fold == n)) for n in range(self.folds)]

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        import keras

        stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        return super().arguments(x, y, validation) | {"callbacks": [stop]}

    def folds_of(self, x: Any, y: Any, validation: Any) -> Iterator[tuple[Any, Any, Any]]:
        return ((x[own], y[own], (x[others], y[others])) for own, others in self.splits())

    def accuracy_in(self, history: dict[str, list[float]]) -> float:
        return history["val_accuracy"][np.argmin(history["val_loss"])]


class Upsampling(Workload):
    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        def pairs(flat: Any) -> tuple[Any, Any]:
            fine = flat.reshape(-1, 14, 2, 14, 2).swapaxes(2, 3).reshape(-1, 14, 14, 4)
            return fine.mean(axis=-1, keepdims=True), (fine > 0.5).astype("float32")

        x, _, (x_val, _) = super().load()
        return *pairs(x), pairs(x_val)


class Synthetic(Workload):
    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        generator, rows = np.random.default_rng(0), self.train_rows
        x = generator.standard_normal((rows + self.validation_rows, 784), dtype="float32")
        y = (x @ generator.standard_normal((784, 10), dtype="float32")).argmax(axis=1)
        return x[:rows], y[:rows], (x[rows:], y[rows:])


def read_idx(name: str, header: int) -> Any:
    if not (FASHION_MNIST / name).exists():
        raise SystemExit(
            f"{FASHION_MNIST / name} is missing. Install Debian's `dataset-fashion-mnist`, or set "
            "FASHION_MNIST to a folder with the data set's IDX files."
        )
    return np.frombuffer(
        gzip.decompress((FASHION_MNIST / name).read_bytes()), "uint8", offset=header
    )
