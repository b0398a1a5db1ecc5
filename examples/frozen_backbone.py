"""Train many heads on one frozen backbone, whose features are computed once.

A frozen backbone gives the same features in every epoch of every head. manyfit finds that part of
the model, and computes it once for each image. Each trial still saves a whole model. The builder
runs in the workers: this process imports no framework and takes no GPU.

    python examples/frozen_backbone.py                        # Seconds on a CPU; downloads nothing.
    python examples/frozen_backbone.py --backbone mine.keras  # From 32x32 RGB images to vectors.
"""

import argparse

import numpy as np

import manyfit

SIDE = 32
CLASSES = {"colour": 3, "direction": 2, "width": 2}


def striped_images(count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Stand-ins for your data: noisy stripes, with one label for each question in `CLASSES`."""
    rng = np.random.default_rng(0)
    labels = {question: rng.integers(n, size=count) for question, n in CLASSES.items()}
    positions = np.indices((SIDE, SIDE))[labels["direction"]] + rng.integers(8, size=(count, 1, 1))
    stripes = positions // np.where(labels["width"], 4, 2)[:, None, None] % 2
    colours = 180 * np.eye(3, dtype="uint8")[labels["colour"]]
    noise = rng.integers(75, size=(count, SIDE, SIDE, 3), dtype="uint8")
    return stripes.astype("uint8")[..., None] * colours[:, None, None] + noise, labels


def load_backbone(path: str | None):  # noqa: ANN201
    import keras

    if path is not None:
        return keras.models.load_model(path, compile=False)
    keras.utils.set_random_seed(0)  # Random filters, the same in each worker, will do for stripes.
    return keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 3)),
            keras.layers.Rescaling(1 / 127.5, offset=-1),
            keras.layers.Conv2D(64, 5, strides=3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
        ]
    )


def build(question: str, lr: float):  # noqa: ANN201
    import keras

    backbone = load_backbone(options.backbone)
    backbone.trainable = False
    head = [
        keras.layers.BatchNormalization(momentum=0.8),
        keras.layers.Dense(CLASSES[question], "softmax"),
    ]
    model = keras.Sequential([backbone, *head])
    model.compile(
        keras.optimizers.Adam(lr), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--backbone", help="a saved Keras model; by default, one layer of random filters"
)
parser.add_argument("--images", type=int, default=1000, help="how many images to make")
options = parser.parse_args()

images, labels = striped_images(options.images)

results = manyfit.fit(
    build,
    images,
    lambda question: labels[question],
    params=manyfit.grid(question=list(CLASSES), lr=[0.003, 0.03]),
    epochs=5,
    validation_split=0.2,
    monitor="val_accuracy",
)
print(results.best.engine_reason)

for question in CLASSES:
    heads = [t for t in results if t.params["question"] == question and t.status == "completed"]
    best = max(heads, key=lambda trial: trial.score)
    print(f"{question} (lr={best.params['lr']}): accuracy {best.score:.3f}")
