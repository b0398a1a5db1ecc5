"""Data sets on the compiled engine, in groups too, whatever the forms of their batches."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, here, mlp

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]


class Listed(keras.utils.Sequence):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def in_batches(size=8):
    return [(X[start:][:size], Y[start:][:size]) for start in range(0, len(X), size)]


def of_lengths(lengths):
    return [(np.repeat(X[:8, None], n, axis=1) / n, Y[:8]) for n in lengths]


def pooling(lr=0.01):
    layers = [keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None, 6)), *layers])
    model.compile(keras.optimizers.SGD(lr), kit.LOSS)
    return model


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": {0: 1.0, 1: 3.0}},
        pytest.param({"steps_per_epoch": 4, "validation_steps": 2}, marks=pytest.mark.soak),
    ],
    ids=["class weights", "steps"],
)
@pytest.mark.every_backend_in_soak
def test_a_stack_reads_a_data_set_once_for_training_and_for_validation(options):
    def arguments():
        return {"validation_data": Listed(in_batches(16)), "epochs": 4, **options}

    sweep = {"params": manyfit.grid(lr=[0.1, 0.03, 0.01]), "engine": "fused", "shuffle": False}
    last = here(mlp, Listed(in_batches()), **sweep, **arguments())[-1]
    assert kit.way_of(last) == "stacked into one program, in a group of 3"
    kit.assert_matches(last, kit.stock(last, mlp, Listed(in_batches()), None, **arguments()))


def test_a_few_lengths_are_each_compiled_once():
    from manyfit.training.engines.programs import programs

    batches, before = of_lengths([3, 5, 3, 3, 7, 5, 3]), programs.compilations
    points = manyfit.grid(lr=[0.1, 0.01])
    last = here(pooling, Listed(batches), params=points, epochs=2, shuffle=False)[-1]
    assert last.engine == "fused", last.engine_reason
    assert programs.compilations - before <= 3
    kit.assert_matches(last, kit.stock(last, pooling, Listed(batches), None, epochs=2))


def test_where_shapes_never_repeat_keras_takes_the_steps():
    kit.only_on("torch", "tensorflow")  # JAX would compile each, as it does for Keras.
    batches = of_lengths(range(1, 13))
    (trial,) = here(pooling, Listed(batches), shuffle=False)
    if kit.backend() == "torch":
        assert trial.engine == "keras"
        assert trial.engine_reason == "the shapes of the batches seldom repeat"
    else:  # One graph serves all lengths.
        assert trial.engine == "compiled"
    kit.assert_matches(trial, kit.stock(trial, pooling, Listed(batches), None))


def test_a_step_that_cannot_be_traced_is_keras_own_on_a_data_set_of_the_trials():
    def through_python(x):
        if kit.backend() == "torch":
            return x * float(x.detach().abs().max() > 0)
        if kit.backend() == "jax":
            import jax

            jax.debug.callback(lambda: None)
            return x
        import tensorflow as tf

        return tf.ensure_shape(tf.py_function(lambda t: t, [x], x.dtype), x.shape)

    class Odd(keras.layers.Layer):
        def call(self, inputs, training=False):
            return through_python(inputs) if training else inputs

    def build():
        return kit.classifier(Odd(name="odd"), keras.layers.Dropout(0.5))

    (trial,) = here(build, lambda: Listed(in_batches()), epochs=2, shuffle=False)
    assert trial.engine == "keras"
    assert ("/odd" if kit.backend() == "tensorflow" else "test_streams.py") in trial.engine_reason
    kit.assert_matches(trial, kit.stock(trial, build, Listed(in_batches()), None, epochs=2))


@pytest.mark.every_backend_in_soak
def test_members_whose_programs_part_go_on_where_they_were_in_an_endless_generator():
    class Recompile(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0 and float(self.model.optimizer.learning_rate) < 0.05:
                self.model.layers[1].rate = 0.0
                self.model.make_train_function(force=True)

    def endless():
        while True:
            yield from in_batches(10)

    options = {"epochs": 3, "steps_per_epoch": 3, "callbacks": [Recompile()]}
    trials = here(mlp, endless(), params=manyfit.grid(lr=[0.1, 0.01]), engine="fused", **options)
    for trial in trials:
        assert trial.engine == "fused", trial.engine_reason
        wanted = kit.stock(trial, lambda: mlp(**trial.params), endless(), None, **options)  # noqa: B023
        kit.assert_matches(trial, wanted)


def test_a_generator_may_fill_its_array_again_while_a_step_still_reads_the_last_batch():
    kit.only_on("jax")  # Whose steps run behind the loop.
    from manyfit.training.batches.base import ChunkRequest
    from manyfit.training.batches.from_data import batches_of
    from manyfit.training.spec.inputs import Part

    def refilling():
        x = np.empty((8, 6), "float32")
        for number in range(5):
            x[:] = number
            yield x, Y[:8]

    source = batches_of(Part(refilling(), None, None, None), None, None).chunk_source
    source.open(mlp(), SimpleNamespace(epoch=0))
    chunks = list(source.chunks(ChunkRequest(0, 64, np.asarray, may_read_ahead=False)))
    assert [chunk.leaves[0].max() for chunk in chunks[2:]] == [
        2,
        3,
        4,
    ]  # Keras keeps the first two.


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_an_epoch_without_a_batch_logs_what_keras_logs():
    options = {"epochs": 2, "steps_per_epoch": 3}
    (trial,) = here(mlp, iter(in_batches()[:3]), shuffle=False, **options)
    assert trial.engine == "compiled"
    wanted = kit.stock(trial, mlp, (batch for batch in in_batches()[:3]), None, **options)
    assert [loss for loss in trial.history["loss"] if loss is not None] == pytest.approx(
        wanted.history.history["loss"]
    )
