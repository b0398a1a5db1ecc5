"""The peak memory of one large model: `python -m benchmarks.large_model [--help]`.

It is that of all of manyfit's processes together, as a ratio to stock `fit` and `save`. Each
process counts with its own highest resident size. That errs against manyfit, whose processes need
not peak at once, but no peak can slip between two samples. Files in the page cache do not count.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.races import BACKENDS, verdict

TARGET = 1.25
_LAYERS, _ROWS, _EPOCHS, _TOY_MEGABYTES = 4, 64, 2, 4


class Usage(NamedTuple):
    peak_bytes: int
    cpu_seconds: float


def main(backends: Sequence[str] = BACKENDS, megabytes: int = 150, *, toy: bool = False) -> None:
    megabytes = _TOY_MEGABYTES if toy else megabytes
    print(f"\nPeak memory for a model of {megabytes} MB with Adam, against stock `fit` and `save`")
    for backend in backends:
        stock, ours = (measure(way, backend, megabytes) for way in ("stock", "manyfit"))
        ratio = ours.peak_bytes / stock.peak_bytes
        print(
            f"  {backend:<11}{ours.peak_bytes / 1e9:.2f} GB / {stock.peak_bytes / 1e9:.2f} GB = "
            f"{ratio:.2f}x  [target {TARGET}: {verdict(ratio <= TARGET)}]  "
            f"CPU {ours.cpu_seconds:.0f} s / {stock.cpu_seconds:.0f} s",
            flush=True,
        )


def measure(way: str, backend: str, megabytes: int) -> Usage:
    script = f"from benchmarks.large_model import train; train({way!r}, {megabytes})"
    seen: dict[int, Usage] = {}
    environment = {**os.environ, "KERAS_BACKEND": backend}
    with psutil.Popen([sys.executable, "-c", script], env=environment) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in process, *process.children(recursive=True):
                    seen[member.pid] = _usage_of(member) or seen.get(member.pid, Usage(0, 0))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, script)
    return Usage(*map(sum, zip(*seen.values(), strict=True)))


def _usage_of(process: psutil.Process) -> Usage | None:
    """Return None for a process that has ended. Only Linux keeps the highest resident size."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return Usage(int(line.split()[1]) * 1024, sum(process.cpu_times()[:2]))
    return None


def build(width: int) -> Any:
    import keras

    layers = [keras.layers.Dense(width, "relu") for _ in range(_LAYERS)]
    model = keras.Sequential([keras.Input([width]), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def train(way: str, megabytes: int) -> None:
    width = math.isqrt(megabytes * 10**6 // (4 * _LAYERS))
    x = np.random.default_rng(0).random((_ROWS, width), "float32")
    y, options = x[:, :1], {"epochs": _EPOCHS, "verbose": 0}
    with tempfile.TemporaryDirectory() as folder:
        if way == "stock":
            model = build(width)
            model.fit(x, y, **options)
            model.save(Path(folder, "model.keras"))
        else:
            import manyfit

            params = [{"width": width}]
            (trial,) = manyfit.fit(build, x, y, params=params, directory=folder, **options)
            assert trial.status == "completed", trial.error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--megabytes", type=int, default=150)
    parser.add_argument("--toy", action="store_true", help="a model of a few megabytes")
    main(**vars(parser.parse_args()))
