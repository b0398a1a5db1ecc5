"""Train one CNN per GPU on JPEG files, from a class that hands out GPUs through a queue.

This was written for `multiprocessing.Pool(2)`, and only the pool was changed. manyfit pins each
worker to a GPU, so the queue is no longer needed; where there are GPUs, a warning says so.

    python examples/cnn_per_gpu.py photos/        # One subfolder of JPEG files per class.
    python examples/cnn_per_gpu.py                # Draws a few images of its own.
    python examples/cnn_per_gpu.py --estimator    # With tf.estimator, up to TensorFlow 2.15.
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import numpy as np
import tensorflow as tf
from tensorflow import keras

import manyfit

SIZE = 300
GPU_IDS = [0, 1]


class Trainer:
    def __init__(self, folder: Path, manager: "multiprocessing.managers.SyncManager") -> None:
        files = sorted(folder.glob("*/*.jpg"))
        self.classes = sorted({file.parent.name for file in files})
        self.paths = [str(file) for file in files]
        self.labels = [self.classes.index(file.parent.name) for file in files]
        self.accuracies = manager.dict()
        self.free_gpus = manager.Queue()
        for gpu in GPU_IDS:
            self.free_gpus.put(gpu)

    def dataset(self) -> tf.data.Dataset:
        def decode(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
            return tf.image.resize(image, (SIZE, SIZE)) / 255, label

        files = tf.data.Dataset.from_tensor_slices((self.paths, self.labels))
        return files.shuffle(len(self.paths), seed=0).map(decode).batch(8).prefetch(1)

    def network(self, filters: int) -> keras.Model:
        return keras.Sequential(
            [
                keras.Input((SIZE, SIZE, 3)),
                keras.layers.Conv2D(filters, 5, strides=5, activation="relu"),
                keras.layers.MaxPooling2D(4),
                keras.layers.Conv2D(filters, 3, activation="relu"),
                keras.layers.GlobalAveragePooling2D(),
                keras.layers.Dense(len(self.classes)),
            ]
        )

    def train(self, filters: int, estimator: bool) -> None:
        gpu = self.free_gpus.get()
        try:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)
            keras.utils.set_random_seed(0)
            fit = self.fit_estimator if estimator else self.fit_keras
            self.accuracies[filters] = float(fit(filters))
        finally:
            self.free_gpus.put(gpu)

    def fit_keras(self, filters: int) -> float:
        model = self.network(filters)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
        model.fit(self.dataset(), epochs=10, shuffle=False, verbose=0)
        return model.evaluate(self.dataset(), verbose=0)[1]

    def fit_estimator(self, filters: int) -> float:
        v1 = tf.compat.v1

        def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str) -> object:
            logits = self.network(filters)(features)
            loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
            step = v1.train.AdamOptimizer(0.02).minimize(loss, v1.train.get_global_step())
            accuracy = v1.metrics.accuracy(labels, tf.argmax(logits, 1))
            return tf.estimator.EstimatorSpec(mode, None, loss, step, {"accuracy": accuracy})

        with tempfile.TemporaryDirectory() as checkpoints:
            config = tf.estimator.RunConfig(checkpoints, tf_random_seed=0)
            model = tf.estimator.Estimator(model_fn, config=config)
            model.train(lambda: self.dataset().repeat(10))
            return model.evaluate(self.dataset)["accuracy"]


def draw_images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir()
        for number in range(8):
            pixels = rng.integers(128, size=(SIZE, SIZE, 3), dtype="uint8")
            pixels[..., channel] += 100
            tf.io.write_file(str(folder / name / f"{number}.jpg"), tf.io.encode_jpeg(pixels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--estimator", action="store_true")
    arguments = parser.parse_args()

    with multiprocessing.Manager() as manager, tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            draw_images(Path(scratch))
        trainer = Trainer(arguments.folder or Path(scratch), manager)
        with manyfit.Pool(len(GPU_IDS)) as pool:  # Was: multiprocessing.Pool(len(GPU_IDS))
            pool.starmap(trainer.train, [(filters, arguments.estimator) for filters in (8, 12, 16)])
        for filters, accuracy in sorted(trainer.accuracies.items()):
            print(f"{filters} filters: accuracy {accuracy:.3f}")


if __name__ == "__main__":  # For the manager, which may run this script again. The pool does not.
    main()
