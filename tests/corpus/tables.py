"""Columns, categories and ratings."""

import keras
import numpy as np
from keras import callbacks, layers, ops

from corpus.made_up import customers, measurements, slices


class Recommender(keras.Model):
    def __init__(self, users, films, **options):
        super().__init__(**options)
        self.tastes = layers.Embedding(users, 4, embeddings_regularizer=keras.regularizers.L2(1e-3))
        self.traits, self.fame = layers.Embedding(films, 4), layers.Embedding(films, 1)

    def call(self, pairs):
        user, film = pairs[:, 0], pairs[:, 1]
        match = ops.sum(self.tastes(user) * self.traits(film), axis=1, keepdims=True)
        return ops.sigmoid(match + self.fame(film))


def recommender():
    def build():
        model = Recommender(users=6, films=6)
        model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy())
        return model

    pairs = np.random.default_rng(0).integers(6, size=(32, 2))
    ratings = pairs.sum(axis=1) / 10
    return build, {
        "x": pairs[:24],
        "y": ratings[:24],
        "batch_size": 8,
        "validation_data": (pairs[24:], ratings[24:]),
        "callbacks": [callbacks.ReduceLROnPlateau(), callbacks.EarlyStopping(patience=3)],
    }


def lookups_in_the_model():
    columns, has_left = customers(16)
    del columns["plan"]  # Only TensorFlow's models take text.
    rows = slices((columns, has_left)).batch(8)

    def lookup():
        return layers.IntegerLookup(vocabulary=[10, 20, 30], output_mode="one_hot")

    is_inside = keras.backend.backend() != "jax"  # Where Keras cannot fit a model that has one.
    if not is_inside:
        encode = lookup()
        rows = rows.map(lambda x, y: ({"age": x["age"], "region": encode(x["region"])}, y))

    def build():
        age = keras.Input((1,), name="age")
        region = keras.Input((1 if is_inside else 4,), dtype="int64", name="region")
        scale = layers.Normalization()
        scale.adapt(columns["age"])
        one_hot = ops.cast(lookup()(region) if is_inside else region, "float32")
        chance = layers.Dense(1, "sigmoid")(layers.concatenate([scale(age), one_hot]))
        model = keras.Model({"age": age, "region": region}, chance)
        model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
        return model

    return build, {"x": rows}


class GatedResidual(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 2 * shape[-1]), name="kernel")

    def call(self, x):
        value, gate = ops.split(ops.matmul(x, self.kernel), 2, axis=-1)
        return x + ops.elu(value) * ops.sigmoid(gate)


def lookups_in_the_pipeline():
    def build():
        inputs = {"age": keras.Input((1,)), "plan": keras.Input((1,), dtype="int64")}
        plan = layers.Flatten()(layers.Embedding(4, 3)(inputs["plan"]))
        x = GatedResidual()(layers.concatenate([inputs["age"], plan]))
        model = keras.Model(inputs, layers.Dense(1, "sigmoid")(x))
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
        return model

    lookup = layers.StringLookup(vocabulary=["free", "basic", "full"])

    def encode(columns, has_left):
        return {"age": columns["age"] / 80, "plan": lookup(columns["plan"])}, has_left

    rows = slices(customers(28))
    return build, {
        "x": rows.take(20).batch(8).map(encode),
        "validation_data": rows.skip(20).batch(8).map(encode),
        "callbacks": [callbacks.EarlyStopping(patience=1)],
    }


def fraud():
    def build():
        body = [layers.Dense(8, "relu"), layers.Dropout(0.3), layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((6,)), *body])
        metrics = [keras.metrics.Recall(name="recall"), keras.metrics.AUC(10, name="auc")]
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=metrics)
        return model

    x, y = measurements(32)
    return build, {
        "x": x,
        "y": (y > 1).astype("uint8"),
        "batch_size": 8,
        "class_weight": {0: 0.6, 1: 4.0},
        "callbacks": [callbacks.TerminateOnNaN(), callbacks.CSVLogger("log.csv")],
    }


def wide_and_deep():
    def build():
        inputs = {"wide": keras.Input((2,)), "deep": keras.Input((4,))}
        x = layers.concatenate([inputs["wide"], layers.Dense(4, "relu")(inputs["deep"])])
        outputs = {"price": layers.Dense(1)(x), "sold": layers.Dense(1, "sigmoid")(x)}
        model = keras.Model(inputs, outputs)
        losses = {"price": "huber", "sold": "binary_crossentropy"}
        model.compile("rmsprop", losses, loss_weights={"price": 1.0, "sold": 0.3})
        return model

    x, price = measurements(24)
    return build, {
        "x": {"wide": x[:, :2], "deep": x[:, 2:]},
        "y": {"price": price, "sold": (price < 0).astype("float32")},
        "batch_size": 8,
        "callbacks": [callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)],
    }


class Uncertain(keras.Model):
    """Predicts a mean and the logarithm of a variance."""

    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(2)
        self.error = keras.metrics.Mean(name="error")

    def call(self, x):
        return self.head(self.hidden(x))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        mean, spread = ops.split(y_pred, 2, axis=1)
        self.error.update_state(ops.abs(y - mean))
        return ops.mean(spread + ops.square(y - mean) * ops.exp(-spread))


def regression_with_error_bars():
    def build():
        model = Uncertain()
        model.compile(keras.optimizers.Adam(0.01))
        return model

    def batches():
        return slices(measurements(24)).batch(8).prefetch(1)

    return build, {"x": batches}


PROGRAMS = [
    recommender,
    lookups_in_the_model,
    lookups_in_the_pipeline,
    fraud,
    wide_and_deep,
    regression_with_error_bars,
]
