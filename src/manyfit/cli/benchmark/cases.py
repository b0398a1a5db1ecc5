"""The sweeps of the benchmark: a model of each usual kind, on made-up data that it can learn."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

CLASSES = 10


class Case(NamedTuple):
    #: Takes the input, and returns the features that the last layer classifies.
    body: Callable[[Any], Any]
    row: tuple[int, ...]
    batch_size: int
    models: int
    is_stream: bool = False

    def build(self, lr: float) -> Any:
        rows = keras.Input(self.row)
        model = keras.Model(rows, layers.Dense(CLASSES, "softmax")(self.body(rows)))
        optimizer = keras.optimizers.Adam(lr)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    def data(self, steps: int) -> dict[str, Any]:
        """Return the arguments of `fit` for so many whole batches, and a last one of half."""
        generator, rows = np.random.default_rng(0), steps * self.batch_size + self.batch_size // 2
        y = generator.integers(CLASSES, size=rows)
        x = generator.standard_normal((rows, *self.row), "float32")
        x += generator.standard_normal((CLASSES, *self.row), "float32")[y] / 16
        validation = x[: rows // 5], y[: rows // 5]
        if self.is_stream:
            train, test = (Stream(*part, self.batch_size) for part in ((x, y), validation))
            return {"x": train, "validation_data": test}
        return {"x": x, "y": y, "batch_size": self.batch_size, "validation_data": validation}


class Stream(keras.utils.PyDataset):
    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        super().__init__()
        self.x, self.y, self.batch_size = x, y, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.x) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return self.x[rows], self.y[rows]


def _mlp(rows: Any) -> Any:
    return layers.Dropout(0.2)(layers.Dense(128, "relu")(rows))


def _wide_mlp(rows: Any) -> Any:
    for _ in range(2):
        rows = layers.Dropout(0.2)(layers.Dense(1024, "relu")(rows))
    return rows


def _convolutions(images: Any, *, trainable: bool = True) -> Any:
    for filters in (32, 64, 64):
        images = layers.Conv2D(filters, 3, activation="relu", trainable=trainable)(images)
        images = layers.MaxPooling2D()(images)
    return layers.Flatten()(images)


def _lstm(series: Any) -> Any:
    return layers.LSTM(64)(series)


def _transformer(series: Any) -> Any:
    tokens = layers.Dense(64)(series)
    tokens = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(4, 16)(tokens, tokens))
    mixed = layers.Dense(64)(layers.Dense(128, "gelu")(tokens))
    return layers.Flatten()(layers.LayerNormalization()(tokens + layers.Dropout(0.1)(mixed)))


def _frozen_backbone(images: Any) -> Any:
    return _mlp(_convolutions(images, trainable=False))


CASES = {
    "MLP": Case(_mlp, (784,), 32, 64),
    "wide MLP": Case(_wide_mlp, (784,), 256, 8),
    "CNN": Case(_convolutions, (32, 32, 3), 128, 8),
    "LSTM": Case(_lstm, (28, 28), 64, 8),
    "transformer": Case(_transformer, (28, 28), 64, 8),
    "frozen backbone": Case(_frozen_backbone, (32, 32, 3), 128, 8),
    "stream": Case(_mlp, (784,), 32, 16, is_stream=True),
}
