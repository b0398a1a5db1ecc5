"""What the reference pages take for granted: small stand-ins for the reader's models and files.

A function named for a page makes that page's files in the current folder, and returns its names.
"""

import gzip
import struct
from pathlib import Path

import numpy as np

import manyfit

X = np.random.default_rng(0).random((40, 4), dtype="float32")
Y = (X[:, 0] > 0.5).astype("int64")


def mlp(units=4, lr=0.01, dropout=0.0):
    import keras

    hidden = [keras.layers.Dense(units), keras.layers.Dropout(dropout)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2, "softmax")])
    optimizer = keras.optimizers.Adam(lr)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def every_page():
    return {"manyfit": manyfit, "np": np, "x": X, "y": Y, "build": mlp}


def images_and_records():
    import tensorflow as tf

    jpeg = tf.io.encode_jpeg(tf.zeros((8, 8, 3), tf.uint8)).numpy()
    Path("data").mkdir()
    with tf.io.TFRecordWriter("data/0.tfrecord") as writer:
        for label in (0, 1):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(jpeg)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    features = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }
    return {"tf": tf, "features": features}


def loading():
    import h5py

    idx = struct.pack(">4i", 0x803, 2, 3, 3) + bytes(18)
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx))
    with h5py.File("data.h5", "w") as file:
        file.update({"train/x": X, "LOW": X, "HIGH": Y})
    return {}


def search():
    import joblib
    import keras
    import optuna
    from sklearn.model_selection import GridSearchCV

    def build(X=None, y=None, lr=0.01, units=4):
        """scikit-learn's wrapper passes the data, with one-hot labels."""
        model = mlp(units, lr)
        if y is not None:
            model.compile("adam", "categorical_crossentropy")
        return model

    return {
        "joblib": joblib,
        "keras": keras,
        "optuna": optuna,
        "GridSearchCV": GridSearchCV,
        "build": build,
        "grid": {"model_kwargs": [{"units": 2}]},
    }


def what_travels():
    Path("config.py").write_text("LR = 1.0\n")
    Path("trainer.py").write_text("import config\ndef train(seed): assert config.LR == 0.1\n")
    return {"pool": manyfit.Pool(1), "seeds": [0]}
