"""The sweeps that are timed. Those of the suite are on Fashion-MNIST."""

from __future__ import annotations

import gzip
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import alexnet, cnn, gated, lstm, mlp, tabular, transformer, upsampler

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@dataclass(frozen=True)
class Workload:
    about: str
    build: Callable[..., Any]
    points: list[dict[str, Any]]
    train_rows: int
    validation_rows: int
    epochs: int = 2
    batch_size: int = 32
    convolves: bool = False
    engine: str = "auto"

    def toy(self) -> Workload:
        """Enough to show that a way works."""
        rows = {"train_rows": 2 * self.batch_size, "validation_rows": self.batch_size}
        return replace(self, points=self.points[:2], epochs=1, **rows)

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        x, y, (x_val, y_val) = self.load_bytes()
        return x.astype("float32") / 255, y, (x_val.astype("float32") / 255, y_val)

    def load_bytes(self) -> tuple[Any, Any, tuple[Any, Any]]:
        """The first rows of Fashion-MNIST's training set, and its last ones for validation."""
        images = _read_idx("train-images-idx3-ubyte.gz", header=16).reshape(-1, 784)
        labels = _read_idx("train-labels-idx1-ubyte.gz", header=8)
        train, validation = slice(self.train_rows), slice(-self.validation_rows, None)
        return images[train], labels[train], (images[validation], labels[validation])

    def arguments(self, x: Any, y: Any, validation: Any) -> dict[str, Any]:
        """Those of `fit` but `epochs`, from what `load` gave. Peers make them in their workers."""
        return {"x": x, "y": y, "batch_size": self.batch_size, "validation_data": validation}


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


def _read_idx(name: str, header: int) -> Any:
    if not (FASHION_MNIST / name).exists():
        raise SystemExit(
            f"{FASHION_MNIST / name} is missing. Install Debian's `dataset-fashion-mnist`, or set "
            "FASHION_MNIST to a folder with the data set's IDX files."
        )
    return np.frombuffer(
        gzip.decompress((FASHION_MNIST / name).read_bytes()), "uint8", offset=header
    )


def _rates(count: int) -> list[dict[str, Any]]:
    return [{"lr": float(lr)} for lr in np.geomspace(1e-4, 1e-2, count)]


def _random_points(count: int) -> list[dict[str, Any]]:
    generator = np.random.default_rng(0)

    def between(low: float, high: float) -> float:
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    return [
        {
            "widths": (round(between(16, 256)), round(between(16, 256))),
            "dropout": float(generator.uniform(0.05, 0.5)),
            "lr": between(1e-3, 1e-2),
        }
        for _ in range(count)
    ]


def _grid(**axes: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


WORKLOADS = {
    "mlp": Workload("16 MLPs, 16 learning rates", mlp, _rates(16), 50_000, 10_000),
    "mlp128": Workload("128 MLPs, 128 learning rates", mlp, _rates(128), 50_000, 10_000),
    "grid": Workload(
        "18 MLPs, 3 widths x 3 dropout rates x 2 learning rates",
        mlp,
        _grid(widths=[(32,), (64,), (128,)], dropout=[0.1, 0.25, 0.5], lr=[1e-3, 3e-3]),
        50_000,
        10_000,
    ),
    "cnn": Workload("6 CNNs, 6 learning rates", cnn, _rates(6), 5_000, 1_000, convolves=True),
    "lstm": Workload("6 LSTMs, 6 learning rates", lstm, _rates(6), 10_000, 2_000),
    "transformer": Workload(
        "6 transformers, 6 learning rates", transformer, _rates(6), 10_000, 2_000
    ),
    "mixed": Workload(
        "4 MLPs, 4 architectures",
        mlp,
        _grid(lr=[1e-3], widths=[(32,), (128,), (64, 32), (96, 48)]),
        10_000,
        2_000,
    ),
    "kernels": Upsampling(
        "10 upsamplers, 5 x 2 kernel sizes, in batches of 1",
        upsampler,
        _grid(k1=[3, 5, 7, 9, 11], k2=[3, 5]),
        2_000,
        400,
        batch_size=1,
        convolves=True,
    ),
    "alexnet": Workload(
        "4 AlexNets, 4 optimizers",
        alexnet,
        _grid(optimizer=["Adam", "RMSprop", "Adamax", "Nadam"]),
        2_000,
        400,
        batch_size=100,
        convolves=True,
    ),
}
#: With data sets, and with code of the user's.
BEYOND_ARRAYS = {
    "tf.data": OnTfData("32 MLPs on a tf.data pipeline", mlp, _rates(32), 30_000, 6_000),
    "pydataset": OnPyDataset("32 MLPs on a PyDataset", mlp, _rates(32), 30_000, 6_000),
    "stock": OnTfData(
        "12 MLPs on tf.data in Keras's loop", mlp, _rates(12), 30_000, 6_000, engine="keras"
    ),
    "layers": Workload("16 MLPs with layers of their own", gated, _rates(16), 30_000, 6_000),
    "hook": Hooked("16 MLPs with a hook on every batch", mlp, _rates(16), 30_000, 6_000),
}
#: Trials that have work in common.
SHARING = {
    "table": Table(
        "32 random MLPs x 5 folds on a table", tabular, _random_points(32), 4_012, 1, epochs=40
    ),
}
#: Their data is made up, since a GPU's machine may have no data set.
ON_A_GPU = {
    "mlp64": Synthetic("64 MLPs, 2 epochs", mlp, _rates(64), 50_000, 10_000),
    "mlp64 long": Synthetic("64 MLPs, 20 epochs", mlp, _rates(64), 50_000, 10_000, epochs=20),
    "cnn8": Synthetic("8 CNNs, 20 epochs", cnn, _rates(8), 50_000, 10_000, epochs=20),
}
