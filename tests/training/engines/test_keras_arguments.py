"""The arguments of `Model.fit` mean what they mean there."""

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import kit
from kit import VALIDATION, X, Y, assert_matches, mlp, stock

pytestmark = pytest.mark.every_backend

WEIGHTS = np.linspace(0.1, 2, len(X))


@pytest.mark.old_stack
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "options",
    [
        {"validation_split": 0.3, "sample_weight": WEIGHTS, "batch_size": 49},
        {"class_weight": {0: 3.0, 2: 0.5}, "validation_data": VALIDATION, "batch_size": 70},
        {"steps_per_epoch": 2, "batch_size": 14, "initial_epoch": 1, "epochs": 6},
        {
            "steps_per_epoch": 2,
            "validation_data": (*VALIDATION, WEIGHTS[:40]),
            "validation_steps": 1,
            "validation_batch_size": 20,
            "validation_freq": 2,
            "epochs": 4,
        },
    ],
    ids=",".join,
)
def test_both_engines_read_it_as_keras_does(fit, options):
    if "class_weight" in options and not hasattr(keras, "ops"):
        pytest.skip("Keras 2 needs a weight for each class.")
    options = {"epochs": 2, **options}
    trials = [fit(mlp, X, Y, shuffle=False, engine=e, **options)[0] for e in ("auto", "keras")]
    assert trials[0].engine == kit.fast_engine()
    wanted = stock(trials[0], mlp, **options)
    for trial in trials:
        assert_matches(trial, wanted)


def two_heads(container):
    inputs = {"left": keras.Input((2,), name="left"), "right": keras.Input((4,), name="right")}
    hidden = layers.Dense(8)(layers.concatenate(list(inputs.values())))
    outputs = {
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
        "size": layers.Dense(1, name="size")(hidden),
    }
    losses = {"kind": kit.LOSS, "size": "mse"}
    model = keras.Model(*(nested(container, each) for each in (inputs, outputs)))
    model.compile("adam", nested(container, losses), metrics=nested(container, METRICS))
    return model


METRICS = {"kind": ["accuracy"], "size": ["mae"]}


def nested(container, items):
    return dict(items) if container is dict else container(items.values())


@pytest.mark.parametrize("container", [dict, tuple, list])
def test_several_inputs_and_outputs(fit, container):
    x = nested(container, {"left": X[:64, :2], "right": X[:64, 2:]})
    y = nested(container, {"kind": Y[:64], "size": X[:64, 3:4]})
    options = {"epochs": 2, "sample_weight": WEIGHTS[:64], "validation_split": 0.5}
    (trial,) = fit(lambda: two_heads(container), x, y, shuffle=False, **options)
    assert trial.engine == kit.fast_engine(), trial.engine_reason
    assert_matches(trial, stock(trial, lambda: two_heads(container), x, y, **options))


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2], Y[index::2]


def test_a_data_set_that_a_function_returns_is_compiled_too(fit):
    options = {"epochs": 2, "validation_data": VALIDATION}
    (trial,) = fit(mlp, lambda: Batches(), shuffle=False, **options)
    assert trial.engine == kit.fast_engine()
    assert_matches(trial, stock(trial, mlp, Batches(), None, **options))


def test_a_sparse_matrix_is_split_for_validation(fit):
    kit.only_on("jax", "tensorflow")
    x, y = scipy.sparse.csr_matrix(X[:64]), Y[:64]
    (trial,) = fit(mlp, x, y, shuffle=False, validation_split=0.5)
    assert_matches(trial, stock(trial, mlp, X[:64], y, validation_split=0.5))


@pytest.mark.old_stack
def test_an_unbuilt_model_is_trained_in_place_on_a_data_set(fit):
    class LogSteps(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["steps"] = self.params["steps"]

    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile("sgd", kit.LOSS)
    (trial,) = fit(model, Batches(), callbacks=[LogSteps()])
    assert trial.history["steps"] == [2]
    kit.assert_same_weights(model, trial.load_model())


def test_keras_2s_workers_are_ignored_with_a_warning(fit):
    with pytest.warns(UserWarning, match="ignores Keras 2's `workers` and `use_multiprocessing`"):
        (trial,) = fit(mlp, X, Y, workers=4, use_multiprocessing=True)
    assert trial.status == "completed"
