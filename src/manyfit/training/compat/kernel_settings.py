"""PyTorch's switches that choose its kernels, such as TF32. Each trial has its own."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from manyfit.serialization.inheritance.frameworks import TORCH_KERNELS
from manyfit.training.compat.keras_api import BACKEND

Values = dict[str, object]


def read() -> Values:
    values: Values = {}
    for setting in TORCH_KERNELS if BACKEND == "torch" else ():
        with contextlib.suppress(AttributeError):  # An older PyTorch lacks it.
            values[setting.name] = setting.read(sys.modules["torch"])
    return values


def install(values: Values, present: Values) -> None:
    for setting in TORCH_KERNELS if values != present else ():
        if setting.write and values.get(setting.name) != present.get(setting.name):
            setting.write(sys.modules["torch"], values[setting.name])


@contextlib.contextmanager
def installed(values: Values) -> Iterator[None]:
    install(values, before := read())
    try:
        yield
    finally:
        install(before, values)
