"""Heads on a frozen MobileNetV2. Its weights are random, so nothing is downloaded."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import compiled
from benchmarks.workloads import FILES, Workload

SHAPE = (96, 96, 3)


class Pictures(Workload):
    """Fashion-MNIST as colour images of the backbone's size."""

    least_points = 1  # Each takes a peer minutes, which are nearly all in its epochs.

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        def enlarged(flat: Any) -> Any:
            images = flat.reshape(-1, 28, 28, 1).repeat(3, 1).repeat(3, 2).repeat(3, 3)
            return np.pad(images, [(0, 0), (6, 6), (6, 6), (0, 0)])

        x, y, (x_val, y_val) = self.load_bytes()
        return enlarged(x), y, (enlarged(x_val), y_val)

    def prepare(self) -> None:
        """Write the backbone, with normalizations that fit the images. Else all features are 0."""
        if _weights().exists():
            return
        import keras

        keras.utils.set_random_seed(0)
        model, images = _backbone(None), self.load()[0][:128] / np.float32(127.5) - 1
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
        model(images, training=True)
        spread = keras.ops.convert_to_numpy(model(images)).std(axis=0).mean()
        assert spread > 0.01, "The features do not tell the images apart."
        model.save_weights(_weights())


def transfer(lr: float, dropout: float, *, flips: bool = False, **compile_options: Any) -> Any:
    import keras
    from keras import layers

    base = _backbone(str(_weights()))
    base.trainable = False
    x = inputs = keras.Input(SHAPE)
    if flips:
        x = layers.RandomFlip("horizontal")(x)
    x = base(keras.applications.mobilenet_v2.preprocess_input(x))
    outputs = layers.Dense(10, "softmax")(layers.Dropout(dropout)(x))
    return compiled(keras.Model(inputs, outputs), lr, compile_options)


def _backbone(weights: str | None) -> Any:
    import keras

    return keras.applications.MobileNetV2(SHAPE, include_top=False, weights=weights, pooling="avg")


def _weights() -> Path:
    return Path(os.environ[FILES], "backbone.weights.h5")
