"""What some sweeps derive from Keras's classes. Only those sweeps import this, and so Keras."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import ops


class Pictures(keras.utils.PyDataset):
    """Scales a batch of bytes when it is asked for, and may shuffle the rows after each epoch."""

    def __init__(self, x: Any, y: Any, batch_size: int, shuffles: bool) -> None:
        super().__init__()
        self.x, self.y, self.batch_size, self.shuffles = x, y, batch_size, shuffles
        self.order = np.arange(len(x))

    def __len__(self) -> int:
        return math.ceil(len(self.x) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return self.x[rows].astype("float32") / 255, self.y[rows]

    def on_epoch_end(self) -> None:
        if self.shuffles:
            np.random.shuffle(self.order)


class GatedResidual(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight(shape=(shape[-1], 2 * shape[-1]))

    def call(self, x: Any) -> Any:
        value, gate = ops.split(ops.matmul(x, self.kernel), 2, axis=-1)
        return x + ops.elu(value) * ops.sigmoid(gate)


class RmsNorm(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x: Any) -> Any:
        return x * self.scale * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class CosineRate(keras.callbacks.Callback):
    """Sets the learning rate before each batch, and notes the loss after it."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.losses: list[float] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.highest = float(self.model.optimizer.learning_rate.numpy())

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        angle = math.pi * len(self.losses) / self.steps
        self.model.optimizer.learning_rate.assign(self.highest * (1 + math.cos(angle)) / 2)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.losses.append(float(logs["loss"]))
