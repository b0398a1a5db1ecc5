"""A worker's Keras leaves out the libraries that it seldom needs, and finds them when it does."""

import importlib.util
import sys

import numpy as np
import pytest

import manyfit
from manyfit.runs.framework import import_keras

SPARED = ["matplotlib", "scipy.signal", "sklearn"]


@pytest.mark.skipif(not all(map(importlib.util.find_spec, SPARED[::2])), reason="needs both")
def test_keras_imports_a_seldom_needed_library_when_it_is_used(tmp_path):
    def use_keras():
        import_keras()
        at_first = [name for name in SPARED if name in sys.modules]
        import keras

        keras.visualization.plot_image_gallery(np.zeros((1, 4, 4, 3)), path=tmp_path / "seen.png")
        return at_first, [base.__module__ for base in keras.wrappers.SKLearnRegressor.__mro__]

    with manyfit.Pool(1, devices="cpu") as pool:
        at_first, bases = pool.apply(use_keras)
    assert at_first == []
    assert (tmp_path / "seen.png").exists()
    assert "sklearn.base" in bases
