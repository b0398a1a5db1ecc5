"""Data that stands in for what the programs would download."""

import numpy as np

WORDS = 20


def pictures(rows, seed=0):
    """Bytes of 8x8 pixels in three colors. The class is the brightest color."""
    x = np.random.default_rng(seed).integers(256, size=(rows, 8, 8, 3), dtype="uint8")
    return x, x.mean(axis=(1, 2)).argmax(axis=1)


def scaled_pictures(rows, seed=0):
    x, y = pictures(rows, seed)
    return x.astype("float32") / 255, y


def measurements(rows, seed=0):
    """Six numbers, and one that depends on them."""
    x = np.random.default_rng(seed).normal(size=(rows, 6)).astype("float32")
    return x, x[:, :1] - x[:, 1:2] * x[:, 2:3]


def sentences(lengths):
    """Lists of words from 1 on, and whether each begins with a rare one."""
    generator = np.random.default_rng(0)
    words = [generator.integers(1, WORDS, length).tolist() for length in lengths]
    return words, [int(each[0] > WORDS // 2) for each in words]


def customers(rows):
    """Columns by name, and who left."""
    generator = np.random.default_rng(0)
    columns = {
        "age": generator.uniform(18, 80, (rows, 1)).astype("float32"),
        "region": generator.choice([10, 20, 30], (rows, 1)),
        "plan": generator.choice(["free", "basic", "full"], (rows, 1)),
    }
    return columns, (columns["age"] < 45).astype("float32")


def slices(data):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(data)
