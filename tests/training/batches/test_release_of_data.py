"""The caller's data is free as soon as a call returns, without the garbage collector's help."""

import gc
import weakref

import keras
import numpy as np
import pytest
from levels import levels, line

import manyfit

SMALL = {"params": levels(1, 2), "steps_per_epoch": 1, "verbose": 0}


class Batches(keras.utils.Sequence):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.x[:4], self.x[:4]


CALLS = {
    "arrays": lambda x, pool: manyfit.fit(line, x, x, batch_size=4, pool=pool, **SMALL),
    "in this process": lambda x, pool: manyfit.fit(line, x, x, batch_size=4, processes=0, **SMALL),
    "a data set": lambda x, pool: manyfit.fit(line, Batches(x), pool=pool, **SMALL),
    "evolve": lambda x, pool: manyfit.evolve(
        line, x, x, batch_size=4, generations=1, pool=pool, **SMALL
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_lets_go_of_the_data(pool, name):
    CALLS[name](np.ones((8, 1), "float32"), pool)  # What is imported on the way may keep frames.
    x = np.ones((400_000, 1), "float32")
    alive = weakref.ref(x)
    gc.disable()
    try:
        results = CALLS[name](x, pool)
        del x
        assert alive() is None
    finally:
        gc.enable()
    assert results.best.status == "completed"
