"""Time series and text."""

import itertools

import keras
import numpy as np
from keras import callbacks, layers, ops

from corpus.made_up import WORDS, measurements, sentences, slices


def signal_classifier():
    def build():
        inputs = keras.Input((6, 1))
        x = layers.Conv1D(4, 3, padding="same", use_bias=False)(inputs)
        x = layers.GlobalAveragePooling1D()(layers.ReLU()(layers.BatchNormalization()(x)))
        model = keras.Model(inputs, layers.Dense(2, activation="softmax")(x))
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    x, y = measurements(32)
    return build, {
        "x": x[..., None],
        "y": (y[:, 0] > 0).astype("int32"),
        "batch_size": 8,
        "epochs": 3,  # The third has the reduced rate.
        "validation_split": 0.25,
        "callbacks": [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.5),
            callbacks.EarlyStopping(patience=5),
        ],
    }


def forecast():
    def build():
        model = keras.Sequential([keras.Input((4, 6)), layers.LSTM(4), layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    series, target = measurements(36)
    windows = keras.utils.timeseries_dataset_from_array(series[:-1], target[4:], 4, batch_size=8)
    path = "checkpoints/{epoch}-{batch}.weights.h5"
    every_third_step = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
    return build, {"x": windows, "callbacks": [every_third_step]}


def sentiment_in_buckets():
    import tensorflow as tf

    def build():
        inputs = keras.Input((None,), dtype="int32")
        x = layers.Bidirectional(layers.LSTM(2))(layers.Embedding(WORDS, 4)(inputs))
        model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
        model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy")
        return model

    words, labels = sentences([2, 5, 3, 6] * 4)
    rows = slices((tf.ragged.constant(words), labels)).map(lambda words, label: (words, label))
    batches = rows.bucket_by_sequence_length(
        lambda words, label: tf.shape(words)[0], [4, 7], [4, 4, 4], pad_to_bucket_boundary=True
    )
    return build, {"x": batches}


class TransformerBlock(layers.Layer):
    def __init__(self, width, **options):
        super().__init__(**options)
        self.attention = layers.MultiHeadAttention(2, width // 2, dropout=0.1)
        self.norm, self.dense = layers.LayerNormalization(), layers.Dense(width, "gelu")

    def call(self, tokens, training=False):
        tokens = self.norm(tokens + self.attention(tokens, tokens, training=training))
        return tokens + self.dense(tokens)


def text_transformer():
    def build():
        inputs = keras.Input((5,), dtype="int64")
        x = TransformerBlock(4)(layers.Embedding(WORDS + 2, 4)(inputs))
        model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
        model.compile(keras.optimizers.SGD(0.01), keras.losses.BinaryCrossentropy(True))
        return model

    words, labels = sentences([3, 4, 5, 6] * 4)
    texts = [" ".join(f"word{word}" for word in each) for each in words]
    vocabulary = [f"word{word}" for word in range(WORDS)]
    vectorize = layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=5)
    batches = slices((texts, labels)).batch(8).map(lambda text, label: (vectorize(text), label))
    return build, {"x": batches.cache().prefetch(2)}


class Perplexity(keras.metrics.Metric):
    def __init__(self, name="perplexity", **options):
        super().__init__(name=name, **options)
        self.total = self.add_weight(name="total", initializer="zeros")
        self.count = self.add_weight(name="count", initializer="zeros")

    def update_state(self, wanted, found, sample_weight=None):
        self.total.assign_add(ops.mean(ops.sparse_categorical_crossentropy(wanted, found)))
        self.count.assign_add(1)

    def result(self):
        return ops.exp(self.total / self.count)


class Prompt(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        chances = self.model.predict(np.array([[1, 2, 3]]), verbose=0)
        logs["confidence"] = float(chances.max())


def next_word():
    def build():
        body = [layers.Embedding(WORDS, 4), layers.GRU(4), layers.Dense(WORDS, "softmax")]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *body])
        optimizer = keras.optimizers.SGD(1.0, clipnorm=0.2)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=[Perplexity()])
        return model

    def batches():
        for seed in itertools.count():
            words = np.random.default_rng(seed).integers(WORDS, size=(8, 4))
            yield words[:, :3], words[:, 3]

    return build, {"x": batches(), "steps_per_epoch": 3, "callbacks": [Prompt()]}


class LossOfWords(keras.losses.Loss):
    """Leaves the padding out."""

    def call(self, tags, scores):
        losses = ops.sparse_categorical_crossentropy(tags, scores, from_logits=True)
        is_word = ops.cast(tags > 0, losses.dtype)
        return ops.sum(losses * is_word) / ops.sum(is_word)


class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedding, self.dropout = layers.Embedding(WORDS, 4), layers.SpatialDropout1D(0.25)
        self.context = layers.Conv1D(4, 3, padding="same")

    def call(self, words, training=False):
        return self.context(self.dropout(self.embedding(words), training=training))


def tagger():
    def build():
        model = Tagger()
        schedule = keras.optimizers.schedules.CosineDecay(0.05, decay_steps=6)
        model.compile(keras.optimizers.Adam(schedule), LossOfWords())
        return model

    words = keras.utils.pad_sequences(sentences([3, 4, 5] * 8)[0], padding="post")
    batches = slices((words, np.where(words, words % 3 + 1, 0))).repeat().batch(8)
    return build, {"x": batches, "steps_per_epoch": 2}


PROGRAMS = [signal_classifier, forecast, sentiment_in_buckets, text_transformer, next_word, tagger]
