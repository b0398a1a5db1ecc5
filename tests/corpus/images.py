"""Convolutional networks, and others that look at pictures."""

import keras
import numpy as np
from keras import callbacks, layers, ops

from corpus.made_up import pictures, scaled_pictures, slices

SHAPE = (8, 8, 3)


def _classifier(inputs, features, optimizer):
    model = keras.Model(inputs, layers.Dense(3)(features))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    return model


def convnet():
    def build():
        model = keras.Sequential(
            [
                keras.Input(SHAPE),
                layers.Conv2D(4, 3, activation="relu"),
                layers.MaxPooling2D(),
                layers.Flatten(),
                layers.Dropout(0.5),
                layers.Dense(3, activation="softmax"),
            ]
        )
        model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
        return model

    x, y = scaled_pictures(25)
    return build, {
        "x": x,
        "y": keras.utils.to_categorical(y, 3),
        "batch_size": 8,
        "validation_split": 0.2,
        "callbacks": [
            callbacks.ModelCheckpoint("checkpoints/epoch-{epoch}.keras"),
            callbacks.EarlyStopping(patience=2),
        ],
    }


def separable_residual_network():
    def build():
        inputs = keras.Input(SHAPE)
        x = layers.RandomRotation(0.1)(layers.Rescaling(1 / 255)(inputs))
        shortcut = layers.Conv2D(4, 1, strides=2)(x)
        x = layers.SeparableConv2D(4, 3, padding="same", use_bias=False)(x)
        x = layers.Activation("relu")(layers.BatchNormalization()(x))
        x = layers.add([layers.MaxPooling2D(3, strides=2, padding="same")(x), shortcut])
        return _classifier(inputs, layers.GlobalAveragePooling2D()(x), keras.optimizers.SGD(0.1))

    return build, {
        "x": slices(pictures(16)).batch(8).prefetch(2),
        "callbacks": [callbacks.ModelCheckpoint("checkpoints/{epoch}.keras")],
    }


class Masks(keras.utils.PyDataset):
    def __init__(self, images, batch_size, **options):
        super().__init__(**options)
        self.images, self.batch_size = images, batch_size

    def __len__(self):
        return len(self.images) // self.batch_size

    def __getitem__(self, index):
        batch = self.images[index * self.batch_size : (index + 1) * self.batch_size]
        return batch.astype("float32") / 255, (batch[..., :1] > 127).astype("float32")


def dice_loss(wanted, found):
    overlap = ops.sum(wanted * found, axis=(1, 2, 3))
    return 1 - (2 * overlap + 1) / (ops.sum(wanted + found, axis=(1, 2, 3)) + 1)


def u_net():
    def build():
        inputs = keras.Input(SHAPE)
        fine = layers.Conv2D(2, 3, padding="same", activation="relu")(inputs)
        coarse = layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(fine)
        both = layers.concatenate([layers.UpSampling2D()(coarse), fine])
        model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(both))
        model.compile(keras.optimizers.RMSprop(0.01), dice_loss)
        return model

    return build, {"x": Masks(pictures(24)[0], 8), "validation_data": Masks(pictures(8, 1)[0], 8)}


class Patches(layers.Layer):
    def call(self, images):
        patches = ops.image.extract_patches(images, 4)
        return ops.reshape(patches, (ops.shape(images)[0], 4, 48))


class PatchEncoder(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.projection, self.places = layers.Dense(4), layers.Embedding(4, 4)

    def call(self, patches):
        return self.projection(patches) + self.places(ops.expand_dims(ops.arange(4), 0))


def vision_transformer():
    def build():
        inputs = keras.Input(SHAPE)
        tokens = PatchEncoder()(Patches()(layers.RandomZoom(0.2)(inputs)))
        tokens += layers.MultiHeadAttention(2, 2, use_bias=False)(tokens, tokens)
        return _classifier(inputs, layers.Flatten()(tokens), keras.optimizers.SGD(0.05))

    x, y = scaled_pictures(16)
    best = callbacks.ModelCheckpoint(
        "checkpoints/best.weights.h5", "loss", save_best_only=True, save_weights_only=True
    )
    return build, {"x": x, "y": y, "batch_size": 8, "callbacks": [best]}


def transfer_learning():
    def build():
        body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
        base = keras.Sequential([keras.Input(SHAPE), *body])
        base.trainable = False
        inputs = keras.Input(SHAPE)
        x = base(layers.RandomFlip("horizontal")(inputs), training=False)
        x = layers.Dropout(0.2)(layers.GlobalMaxPooling2D()(x))
        return _classifier(inputs, x, keras.optimizers.Adam(0.01))

    return build, {
        "x": slices(scaled_pictures(24)).batch(8).cache(),
        "validation_data": slices(scaled_pictures(8, 1)).batch(8),
        "callbacks": [callbacks.EarlyStopping("val_accuracy", restore_best_weights=True)],
    }


def denoising_autoencoder():
    def build():
        model = keras.Sequential(
            [
                keras.Input(SHAPE),
                layers.GaussianNoise(0.2),
                layers.Conv2D(4, 3, strides=2, padding="same", activation="relu"),
                layers.Conv2DTranspose(3, 3, strides=2, padding="same", activation="sigmoid"),
            ]
        )
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
        return model

    x, _ = scaled_pictures(24)
    return build, {"x": x, "y": x, "batch_size": 8, "callbacks": [callbacks.TensorBoard("logs")]}


class DropPath(layers.Layer):
    def __init__(self, rate, **options):
        super().__init__(**options)
        self.rate, self.seeds = rate, keras.random.SeedGenerator(7)

    def call(self, x, training=False):
        if not training:
            return x
        draws = keras.random.uniform((ops.shape(x)[0], 1, 1, 1), seed=self.seeds)
        return x * ops.floor(draws + 1 - self.rate) / (1 - self.rate)


def stochastic_depth():
    import torch

    def build():
        inputs = keras.Input(SHAPE)
        x = inputs + DropPath(0.3)(layers.DepthwiseConv2D(3, padding="same")(inputs))
        return _classifier(inputs, layers.Flatten()(x), keras.optimizers.AdamW(weight_decay=0.1))

    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, scaled_pictures(20)))
    return build, {"x": torch.utils.data.DataLoader(rows, batch_size=8)}


class OneCycle(callbacks.Callback):
    def __init__(self, highest, steps):
        super().__init__()
        self.highest, self.steps, self.step, self.losses = highest, steps, 0, []

    def on_train_batch_begin(self, batch, logs=None):
        self.step += 1
        rate = self.highest * np.sin(np.pi * self.step / (self.steps + 1))
        self.model.optimizer.learning_rate.assign(rate)

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(float(logs["loss"]))

    def on_epoch_end(self, epoch, logs=None):
        logs["mean_of_losses"] = np.mean(self.losses)


def one_cycle():
    import tensorflow as tf

    def build():
        inputs = keras.Input(SHAPE)
        x = layers.Flatten()(layers.RandomTranslation(0.1, 0.1)(inputs))
        return _classifier(inputs, x, keras.optimizers.SGD(momentum=0.9))

    def prepare(image, label):
        return tf.image.per_image_standardization(image), label

    rows = slices(pictures(24)).map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
    batches = rows.batch(8).prefetch(tf.data.AUTOTUNE)
    return build, {"x": batches, "callbacks": [OneCycle(0.05, steps=6)]}


PROGRAMS = [
    convnet,
    separable_residual_network,
    u_net,
    vision_transformer,
    transfer_learning,
    denoising_autoencoder,
    stochastic_depth,
    one_cycle,
]
