"""A task may drop the iterator of a `tf.distribute` strategy, where TensorFlow alone fails."""

import os
import time

import pytest

import manyfit

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.old_stack,
    pytest.mark.skipif(os.environ["KERAS_BACKEND"] != "tensorflow", reason="only on tensorflow"),
]


def distributed(dataset):
    import tensorflow as tf

    return tf.distribute.MirroredStrategy().experimental_distribute_dataset(dataset.batch(1))


def test_while_it_reads_ahead(lone):
    """TensorFlow reads ahead in each `fit` on arrays, whose pipeline is not optimized."""

    def first_batches():
        import tensorflow as tf

        def slowly(number):
            time.sleep(0.05)
            return number

        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        dataset = tf.data.Dataset.range(6).with_options(options)
        dataset = dataset.map(lambda n: tf.reshape(tf.numpy_function(slowly, [n], n.dtype), []))
        dataset = distributed(dataset)
        batches = [next(iter(dataset)) for _ in range(10)] + list(dataset)
        return [int(batch[0]) for batch in batches]

    assert lone.apply(first_batches) == [0] * 10 + [0, 1, 2, 3, 4, 5]


@pytest.mark.soak
def test_in_a_graph_one_thread_gets_a_warning_whose_remedy_works(monkeypatch, capfd):
    def spare_a_thread():
        import tensorflow as tf

        tf.config.threading.set_inter_op_parallelism_threads(2)

    def first_batches(count):
        import tensorflow as tf

        dataset = distributed(tf.data.Dataset.range(99).map(lambda n: n + 1, num_parallel_calls=2))
        first = tf.function(lambda: next(iter(dataset))).get_concrete_function()
        return [int(first()[0]) for _ in range(count)]

    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", "1")
    with manyfit.Pool(1, devices="cpu") as pool:
        pool.apply(first_batches, (0,))
    assert "set_inter_op_parallelism_threads(2)" in capfd.readouterr().err
    with manyfit.Pool(1, spare_a_thread, devices="cpu") as pool:
        assert pool.apply(first_batches, (20,)) == [1] * 20
    assert "too few threads" not in capfd.readouterr().err
