"""The sweeps that are timed against peers, and their targets.

All but `quick` are meant to be so long that the start is under a tenth of the fastest peer's time.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from benchmarks import frozen, models
from benchmarks.workloads import (
    Hooked,
    OnPyDataset,
    OnTfData,
    Synthetic,
    Table,
    Upsampling,
    Workload,
)


def _rates(count: int) -> list[dict[str, Any]]:
    return [{"lr": float(lr)} for lr in np.geomspace(1e-4, 1e-2, count)]


def _grid(**axes: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _random_points(count: int) -> list[dict[str, Any]]:
    generator = np.random.default_rng(0)

    def between(low: float, high: float) -> float:
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    return [
        {
            "widths": (round(between(16, 256)), round(between(16, 256))),
            "dropout": float(generator.uniform(0.05, 0.5)),
            "lr": between(1e-3, 1e-2),
        }
        for _ in range(count)
    ]


def _best(jax: int, tensorflow: int, *, xla: bool = False) -> dict[str, dict[str, Any]]:
    """The `steps_per_execution` and the `jit_compile` that `benchmarks.tuning` has found."""
    return {
        "jax": {"steps_per_execution": jax},
        "tensorflow": {"steps_per_execution": tensorflow, "jit_compile": xla},
    }


_HEADS = _grid(lr=[3e-3, 1e-3, 3e-4, 1e-4], dropout=[0.1, 0.3])
_SHAPES = _grid(lr=[1e-3], widths=[(32,), (128,), (64, 32), (96, 48)])
_GRID = _grid(widths=[(32,), (64,), (128,)], dropout=[0.1, 0.25, 0.5], lr=[1e-3, 3e-3])
_KERNELS = _grid(k1=[3, 5, 7, 9, 11], k2=[3, 5])
_OPTIMIZERS = _grid(optimizer=["Adam", "RMSprop", "Adamax", "Nadam"])

SUITE: dict[str, Workload] = {
    "quick": Workload("4 differing MLPs", models.mlp, _SHAPES, 10_000, _best(1, 64)),
    "mlp128": Workload("128 MLPs", models.mlp, _rates(128), 50_000, _best(64, 512)),
    "grid": Workload("A grid of 18 MLPs", models.mlp, _GRID, 50_000, _best(64, 512), epochs=8),
    "cnn": Workload("12 CNNs", models.cnn, _rates(12), 40_000, _best(1, 64)),
    "lstm": Workload("22 LSTMs", models.lstm, _rates(22), 40_000, _best(64, 64, xla=True)),
    "transformer": Workload(
        "16 transformers", models.transformer, _rates(16), 40_000, _best(8, 64)
    ),
    "kernels": Upsampling(
        "10 upsamplers", models.upsampler, _KERNELS, 12_000, _best(64, 512), batch_size=1
    ),
    "alexnet": Workload("4 AlexNets", models.alexnet, _OPTIMIZERS, 2_000, batch_size=100),
    "tf.data": OnTfData("48 MLPs on tf.data", models.mlp, _rates(48), 30_000, _best(64, 512)),
    "pydataset": OnPyDataset(
        "80 MLPs on a PyDataset", models.mlp, _rates(80), 30_000, _best(8, 64)
    ),
    "stock": OnTfData(
        "28 MLPs in Keras's loop", models.mlp, _rates(28), 30_000, _best(64, 512), engine="keras"
    ),
    "layers": Workload(
        "48 MLPs with their own layers", models.gated, _rates(48), 50_000, _best(512, 512)
    ),
    "hook": Hooked("40 MLPs with a batch hook", models.mlp, _rates(40), 30_000, _best(1, 1)),
    "table": Table(
        "16 random MLPs x 5 folds",
        models.tabular,
        _random_points(16),
        4_012,
        _best(512, 64),
        epochs=40,
    ),
    "frozen": frozen.Pictures(
        "8 heads on a frozen MobileNetV2", frozen.transfer, _HEADS, 1_600, epochs=5
    ),
    "flips": frozen.Pictures(
        "8 heads behind random flips",
        functools.partial(frozen.transfer, flips=True),
        _HEADS,
        640,
        epochs=5,
    ),
}

#: How many times as fast as the fastest tuned peer manyfit means to be, on JAX, TensorFlow and
#: PyTorch. On the other sweeps it means never to be behind.
TARGETS = {
    "mlp128": (4, 5, 12),
    "cnn": (2.5, 2, 1.75),
    "tf.data": (3, 3, 3),
    "pydataset": (3, 3, 3),
    "layers": (1, 1, 3),
    "hook": (1.5, 1.5, 1.5),
    "table": (5, 10, 10),
    "frozen": (15, 15, 15),
    "flips": (4, 4, 4),
}
TARGET_OF_THE_MEAN = 4

#: What the benchmarks of other features train.
MLPS = Workload("16 MLPs", models.mlp, _rates(16), 50_000, _best(64, 64))
#: Their data is made up, since a GPU's machine may have no data set.
ON_A_GPU = {
    "mlp64": Synthetic("64 MLPs, 2 epochs", models.mlp, _rates(64), 50_000, _best(64, 64)),
    "mlp64 long": Synthetic(
        "64 MLPs, 20 epochs", models.mlp, _rates(64), 50_000, _best(64, 64), epochs=20
    ),
    "cnn8": Synthetic("8 CNNs, 20 epochs", models.cnn, _rates(8), 50_000, _best(64, 64), epochs=20),
}
