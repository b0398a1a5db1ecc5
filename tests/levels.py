"""A model whose loss a parameter sets, for the tests of searches."""

import numpy as np

import manyfit


def line(level):
    """Return a model that is cheap to build, and whose loss stays about `level ** 2`."""
    import keras

    if level < 0:
        raise manyfit.SkipTrial(f"{level} is below 0")
    if level == 13:
        raise ArithmeticError("unlucky")
    start = keras.initializers.Constant(level)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    return model


ONES, ZEROS = np.ones((8, 1), "float32"), np.zeros(8, "float32")


def levels(*values):
    return [{"level": level} for level in values]


def epochs_of(results):
    return [len(trial.history.get("loss", ())) for trial in results]
