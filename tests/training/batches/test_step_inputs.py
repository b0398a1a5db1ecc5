"""A step gets what Keras's own adapters would give it: the same containers, dtypes and values."""

from collections import OrderedDict, namedtuple

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import kit

pytestmark = pytest.mark.every_backend

Pair = namedtuple("Pair", "right left")
ROWS = 8
VALUES = np.random.default_rng(0).uniform(0, 3, size=(ROWS, 2))


def described(data):
    if isinstance(data, dict):
        return type(data).__name__, [(key, described(item)) for key, item in data.items()]
    if isinstance(data, tuple | list):
        return type(data).__name__, [described(item) for item in data]
    return data is not None and (keras.backend.standardize_dtype(data.dtype), len(data.shape))


def total(data):
    leaves = [leaf for leaf in keras.tree.flatten(data) if leaf is not None]
    rows = (keras.ops.reshape(keras.ops.cast(leaf, "float32"), (4, -1)) for leaf in leaves)
    return sum(keras.ops.sum(row, axis=1, keepdims=True) for row in rows)


class Witness(keras.Model):
    """Takes any batch, and notes its form."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self.dense.build((None, 1))
        self.seen = ""

    def call(self, x):
        return self.dense(total(x))

    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        return keras.ops.mean(y_pred * (1 + total(y)) * (1 + total(sample_weight)))

    def note(self, phase, data):
        if (line := f"{phase} {described(data)}\n") not in self.seen:
            self.seen += line

    def train_step(self, *arguments):
        self.note("train", arguments[-1])
        return super().train_step(*arguments)

    def test_step(self, *arguments):
        self.note("test", arguments[-1])
        return super().test_step(*arguments)


def witness():
    model = Witness()
    model.compile(keras.optimizers.SGD(1e-3))
    return model


def assert_steps_get_the_same(fit, make, engines=("auto", "keras")):
    """`make()` returns the data arguments of `fit`."""
    keras.utils.set_random_seed(0)
    wanted = witness()
    wanted.fit(**make(), shuffle=False, verbose=0)
    for engine in engines:
        after = lambda model: {"seen": model.seen}  # noqa: E731
        (trial,) = fit(witness, **make(), shuffle=False, after=after, engine=engine)
        assert sorted(trial.metrics["seen"].splitlines()) == sorted(wanted.seen.splitlines())
        kit.assert_same_history(trial.history, wanted.history.history)


ARRAYS = st.sampled_from(
    [VALUES.astype(kind) for kind in ("float32", "float64", "float16", "int64", "uint8", "bool")]
    + [VALUES[:, 0], pd.DataFrame(VALUES), pd.Series(VALUES[:, 0].astype("int32"))]
)
CONTAINERS = [
    lambda a, b: a,
    lambda a, b: (a,),
    lambda a, b: [a],
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: Pair(a, b),
    lambda a, b: {"z": a, "a": b},
    lambda a, b: OrderedDict(z=a, a=b),
    lambda a, b: {"z": [a, b], "a": (b,)},
]
NESTS = st.builds(lambda form, a, b: form(a, b), st.sampled_from(CONTAINERS), ARRAYS, ARRAYS)


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@pytest.mark.oracle
@given(x=NESTS, y=st.none() | NESTS, weights=st.sampled_from([None, VALUES[:, 1]]))
@example(x=VALUES, y=None, weights=None)
@example(x=[VALUES, VALUES], y=None, weights=VALUES[:, 1])
@example(x={"z": VALUES, "a": VALUES}, y=None, weights=None)
@pytest.mark.every_backend_in_soak
def test_arrays_reach_a_step_as_in_keras(fit, x, y, weights):
    data = {"x": x, "y": y, "sample_weight": weights, "validation_data": (x, y)}
    assert_steps_get_the_same(fit, lambda: {**data, "batch_size": 4})


class Indexed(keras.utils.Sequence):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.batch


def loader(*columns, **options):
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.as_tensor, columns))
    return torch.utils.data.DataLoader(rows, 4, **options)


def tf_dataset(rows):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(rows).batch(4)


X, LABELS = VALUES[:4], np.arange(4)
DATA_SETS = {
    "PyDataset of arrays": lambda: Indexed(X),
    "PyDataset of lists": lambda: Indexed([{"z": X, "a": LABELS}, LABELS]),
    "generator with a None": lambda: (batch for batch in [((X, X), LABELS, None)] * 2),
    "DataLoader": lambda: loader(VALUES, np.arange(ROWS)),
    "tf.data of arrays": lambda: tf_dataset(VALUES),
}


@pytest.mark.parametrize("name", DATA_SETS)
def test_a_data_set_reaches_a_step_as_in_keras(fit, name):
    assert_steps_get_the_same(fit, lambda: {"x": DATA_SETS[name]()}, ["auto"])


def test_class_weight_may_be_a_series(fit):
    weights = 100 / pd.Series(kit.Y).value_counts()
    (trial,) = fit(kit.mlp, kit.X[:64], kit.Y[:64], class_weight=weights, shuffle=False)
    wanted = kit.stock(trial, kit.mlp, kit.X[:64], kit.Y[:64], class_weight=weights.to_dict())
    kit.assert_matches(trial, wanted)


def test_class_weight_applies_to_each_step_of_a_sequence(fit):
    labels = np.arange(ROWS * 3).reshape(ROWS, 3, 1) % 2
    data = {"x": tf_dataset((VALUES, labels)), "class_weight": {1: 5.0}}
    assert_steps_get_the_same(fit, lambda: data, ["auto"])
