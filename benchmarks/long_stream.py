"""Peak memory on a stream, and on one ten times as long: `python -m benchmarks.long_stream`.

The stream makes its batches up, and even the short one is more than manyfit keeps in memory. There
is one trial more than workers, so the last starts when the others are through. Memory is measured
as in `benchmarks.memory`, which leaves out what goes to the temporary folder.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from benchmarks.memory import GIB, measure
from benchmarks.models import mlp
from benchmarks.races import BACKENDS, verdict

#: The long stream's peak, as a multiple of the short one's.
TARGET = 1.2
WORKERS = 2
BATCH_SIZE = 256
SHORT = 400


def main(backends: Sequence[str] = BACKENDS, toy: bool = False) -> None:
    lengths = (2, 20) if toy else (SHORT, 10 * SHORT)
    sizes = " and of ".join(f"{n * BATCH_SIZE * 784 * 4 / GIB:.1f} GiB" for n in lengths)
    print(f"\nPeak memory on a stream of {sizes}, {WORKERS} workers")
    command = [sys.executable, "-m", "benchmarks.long_stream", "--train"]
    for backend in backends:
        short, long = (measure([*command, str(n)], backend).memory / GIB for n in lengths)
        line = f"  {backend:<11}{short:.2f} and {long:.2f} GiB: {long / short:.2f}x"
        print(f"{line}  [target {TARGET}x: {verdict(long / short <= TARGET)}]", flush=True)


def _train(batches: int) -> None:
    import tensorflow as tf

    import manyfit

    x = tf.random.uniform((BATCH_SIZE, 784), seed=0)
    y = tf.range(BATCH_SIZE) % 10

    def batch(number: Any) -> tuple[Any, Any]:
        return x + tf.cast(number, "float32") / batches, y

    stream = tf.data.Dataset.range(batches).map(batch).prefetch(2)
    print("made", flush=True)
    # They differ in width, so that they form no group.
    points = [{"lr": 1e-3, "widths": (8 + n,)} for n in range(WORKERS + 1)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"processes": WORKERS, "directory": folder, "verbose": 0}
        results = manyfit.fit(mlp, stream, params=points, **options)
    assert all(trial.status == "completed" for trial in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--toy", action="store_true", help="2 and 20 batches")
    parser.add_argument("--train", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.train:
        _train(given.train)
    else:
        main(given.backends, given.toy)
