"""The builders of the sweeps. They import Keras themselves, so only workers pay for it."""

from __future__ import annotations

from typing import Any


def mlp(
    lr: float, widths: tuple[int, ...] = (64,), dropout: float = 0.2, **compile_options: Any
) -> Any:
    from keras import layers

    hidden = [layers.Dense(width, activation="relu") for width in widths]
    return _classifier([*hidden, layers.Dropout(dropout)], lr, compile_options)


def tabular(lr: float, widths: tuple[int, ...], dropout: float, **compile_options: Any) -> Any:
    import keras
    from keras import layers

    body = [each for n in widths for each in (layers.Dense(n, "relu"), layers.Dropout(dropout))]
    model = keras.Sequential([keras.Input((49,)), *body, layers.Dense(10, "softmax")])
    return compiled(model, lr, compile_options)


def gated(lr: float, **compile_options: Any) -> Any:
    """An MLP with two layers that are not Keras's."""
    from keras import layers

    from benchmarks.subclasses import GatedResidual, RmsNorm

    body = [layers.Dense(64, activation="relu"), GatedResidual(), RmsNorm(), layers.Dropout(0.2)]
    return _classifier(body, lr, compile_options)


def cnn(lr: float, **compile_options: Any) -> Any:
    from keras import layers

    body = [
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(8, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
    ]
    return _classifier(body, lr, compile_options)


def lstm(lr: float, **compile_options: Any) -> Any:
    """Reads an image row by row."""
    from keras import layers

    return _classifier([layers.Reshape((28, 28)), layers.LSTM(32)], lr, compile_options)


def transformer(lr: float, **compile_options: Any) -> Any:
    """One block over an image's 14 pairs of rows. The flat head knows their positions."""
    import keras
    from keras import layers

    pixels = keras.Input((784,))
    tokens = layers.Dense(32)(layers.Reshape((14, 56))(pixels))
    attended = layers.MultiHeadAttention(2, 16)(tokens, tokens)
    tokens = layers.LayerNormalization()(tokens + attended)
    mixed = layers.Dense(32)(layers.Dense(64, "gelu")(tokens))
    tokens = layers.LayerNormalization()(tokens + layers.Dropout(0.1)(mixed))
    classes = layers.Dense(10, "softmax")(layers.Flatten()(tokens))
    return compiled(keras.Model(pixels, classes), lr, compile_options)


def upsampler(k1: int, k2: int, **compile_options: Any) -> Any:
    """For each pixel of a coarse image, finds which of its four fine ones are bright."""
    import keras
    from keras import layers

    body = [
        layers.Conv2D(8, k1, padding="same", activation="relu"),
        layers.Conv2D(4, k2, padding="same", activation="sigmoid"),
    ]
    model = keras.Sequential([keras.Input((14, 14, 1)), *body])
    accuracy = keras.metrics.BinaryAccuracy("accuracy")
    model.compile("adam", "binary_crossentropy", metrics=[accuracy], **compile_options)
    return model


def alexnet(optimizer: str, **compile_options: Any) -> Any:
    """At its full width, on images of 64x64."""
    from keras import layers

    def convolution(filters: int, size: int, strides: int = 1) -> Any:
        return layers.Conv2D(filters, size, strides, "same", activation="relu")

    body = [layers.Reshape((28, 28, 1)), layers.Resizing(64, 64)]
    for stage in ([(96, 11, 4)], [(256, 5)], [(384, 3), (384, 3), (256, 3)]):
        body += [*(convolution(*sizes) for sizes in stage), layers.MaxPooling2D(3, 2, "same")]
    body.append(layers.Flatten())
    for _ in range(2):
        body += [layers.Dense(4096, "relu"), layers.Dropout(0.5)]
    return _classifier(body, 3e-4, compile_options, optimizer)


def _classifier(
    body: list[Any], lr: float, compile_options: dict[str, Any], optimizer: str = "Adam"
) -> Any:
    import keras

    model = keras.Sequential([keras.Input((784,)), *body, keras.layers.Dense(10, "softmax")])
    return compiled(model, lr, compile_options, optimizer)


def compiled(
    model: Any, lr: float, compile_options: dict[str, Any], optimizer: str = "Adam"
) -> Any:
    import keras

    model.compile(
        getattr(keras.optimizers, optimizer)(lr),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        **compile_options,
    )
    return model
