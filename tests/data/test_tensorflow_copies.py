"""In a task, TensorFlow reads the caller's arrays in place, or else copies them as it would."""

import gc
import importlib.util
import os
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import manyfit
from leaks import eventually, nothing_left_behind
from manyfit.serialization.zero_copy.tensors import NUMPY_CAN_EXPORT
from manyfit.system.process.usage import private_memory

MIB = 2**20
ON_TENSORFLOW = os.environ["KERAS_BACKEND"] == "tensorflow"

pytestmark = pytest.mark.every_backend


@pytest.fixture(scope="module")
def pool():
    if not ON_TENSORFLOW or importlib.util.find_spec("tensorflow") is None:
        pytest.skip("only on tensorflow")
    if not NUMPY_CAN_EXPORT:
        pytest.skip("an older NumPy")
    with pytest.MonkeyPatch.context() as patch, nothing_left_behind():
        # Its allocator keeps what was freed, and would hide a second copy in the first one's room.
        patch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
        with manyfit.Pool(1, devices="cpu") as pool:
            pool.apply(train_and_use, (numbers(64, 4), numbers(64)))
            yield pool


@pytest.fixture
def cache():
    """None is needed, and another folder for each test would take a new worker."""


def numbers(*shape, dtype="float32"):
    return np.resize(np.random.default_rng(0).random(100_003).astype(dtype), shape)


def linear(*shapes):
    from tensorflow import keras

    keras.utils.set_random_seed(0)
    inputs = [keras.Input(shape) for shape in shapes]
    heads = [keras.layers.Dense(1)(keras.layers.Flatten()(one)) for one in inputs]
    output = keras.layers.Add()(heads) if len(heads) > 1 else heads[0]
    model = keras.Model(inputs if len(inputs) > 1 else inputs[0], output)
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    return model


def train_and_use(x, y):
    assert type(x) is np.ndarray
    model = linear(x.shape[1:])
    model.fit(x, y, batch_size=100, validation_split=0.45, verbose=0)
    model.evaluate(x, y, batch_size=100, verbose=0)
    model.predict(x, batch_size=100, verbose=0)


def growth(task, *arguments):
    """The most private memory that the task adds at any time."""
    gc.collect()
    seen, done = [private_memory()], threading.Event()

    def watch():
        while not done.wait(0.005):
            seen.append(private_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        task(*arguments)
    finally:
        done.set()
        watcher.join()
    return max(seen) - seen[0]


# No copy. With rows of 1,001 numbers, the validation part starts at no multiple of 64 bytes.


@pytest.mark.old_stack
def test_fit_evaluate_and_predict_copy_nothing(pool):
    x = manyfit.share(numbers(32_001, 1001))  # 122 MiB, of which 55 are for validation.
    assert pool.apply(growth, (train_and_use, x, numbers(len(x)))) < 40 * MIB


def test_nor_are_snapshots_memory_maps_and_float64_copied_under_a_strategy(pool, tmp_path):
    def train(arrays, y):
        import tensorflow as tf

        with tf.distribute.MirroredStrategy().scope():
            model = linear(*(x.shape[1:] for x in arrays))
        model.fit(arrays, y, batch_size=100, validation_split=0.1, verbose=0)

    x = numbers(20_001, 1001)  # 76 MiB
    np.save(tmp_path / "x.npy", x)
    arrays = [x, np.load(tmp_path / "x.npy", mmap_mode="r"), manyfit.share(x.astype("float64"))]
    assert pool.apply(growth, (train, arrays, numbers(len(x)))) < 72 * MIB


@pytest.mark.old_stack
def test_a_dataset_of_slices_copies_nothing(pool):
    def train(x, y):
        import tensorflow as tf

        dataset = tf.data.Dataset.from_tensor_slices(({"x": x}, y))
        assert len(dataset) == len(x)
        dataset = dataset.shuffle(100).batch(100).map(lambda x, y: (x["x"] / 2, y)).prefetch(2)
        with tf.distribute.MirroredStrategy().scope():
            linear(x.shape[1:]).fit(dataset, shuffle=False, verbose=0)

    x = manyfit.share(numbers(32_768, 1024))
    assert pool.apply(growth, (train, x, numbers(len(x)))) < 50 * MIB


def test_the_worker_lets_go_of_what_it_read_in_place(pool):
    if sys.platform != "linux":
        pytest.skip("Only Linux lists a process's mappings.")

    def use(x, shared):
        import tensorflow as tf

        linear(x.shape[1:]).predict(x[1:], batch_size=1000, verbose=0)
        next(iter(tf.data.Dataset.from_tensor_slices(shared)))
        return os.getpid()

    def holds_nothing():
        with open(f"/proc/{worker}/maps") as maps:
            return "memfd:manyfit" not in maps.read()

    x = numbers(3000, 1001)
    worker = pool.apply(use, (x, manyfit.share(x)))
    assert eventually(holds_nothing)


# The same model


@pytest.mark.old_stack
def test_the_model_is_the_one_that_a_copy_trains(pool):
    def train(a, b, y, weights):
        model = linear(a.shape[1:], b.shape[1:])
        options = {"validation_split": 0.45, "sample_weight": weights}
        history = model.fit([a, b], y, batch_size=500, epochs=2, verbose=0, **options)
        return history.history, model.get_weights()

    def both(*arrays):
        return train(*arrays), train(*map(np.array, arrays))

    a, b = manyfit.share(numbers(6001, 1001)), numbers(6001, 501, dtype="float64")
    in_place, copied = pool.apply(both, (a, b, numbers(6001), numbers(6001)))
    np.testing.assert_equal(in_place, copied)


def test_a_dataset_gives_what_one_of_a_copy_gives(pool):
    def elements(x):
        import tensorflow as tf

        tf.random.set_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices((x, list(range(len(x)))))
        pipelines = [dataset.shuffle(50).repeat(2).batch(700), dataset.skip(9).shard(900, 1)]
        if hasattr(dataset, "global_shuffle"):
            pipelines.append(dataset.global_shuffle(seed=1).batch(700))
        return [(str(p.element_spec), len(p), list(p.as_numpy_iterator())) for p in pipelines]

    x = manyfit.share(numbers(2100, 1001))
    np.testing.assert_equal(*pool.apply(lambda: (elements(x), elements(x.copy()))))


def test_rows_are_read_right_from_any_layout(pool, tmp_path):
    def wrong_layouts(views):
        import tensorflow as tf

        from manyfit.serialization.zero_copy.originals import original_of
        from manyfit.serialization.zero_copy.tensors import reader_of

        wrong = []
        for name, view in views.items():
            dtype = "float32" if view.dtype.kind == "f" else view.dtype.name
            rows = np.array([0, len(view) - 1, 5, 1, 5])
            read = reader_of(original_of(view), dtype)(tf.constant(rows)).numpy()
            if read.dtype != dtype or not np.array_equal(read, view[rows].astype(dtype)):
                wrong.append(name)
        return wrong

    x = manyfit.share(numbers(20_000, 7, 43))
    (tmp_path / "odd").write_bytes(b"abc" + x[:, 0].tobytes() * 3)
    views = {
        "later rows": x[3:],
        "every other row": x[1::2],
        "backwards": x[::-1, ::-1, ::-1],
        "without a column": x[:, :, 1:],
        "transposed": x.transpose(0, 2, 1),
        "fortran": manyfit.share(np.asfortranarray(x)),
        "windows": sliding_window_view(x.reshape(-1)[1:100_000], 50),
        "repeated": np.broadcast_to(x[1], x.shape),
        "vector": x.reshape(-1)[1:],
        "one long axis": x.reshape(-1, 1, 301, 1)[1:],
        "at an odd byte": np.memmap(tmp_path / "odd", "float32", "r", 3, (60_000, 43)),
        **{
            dtype: manyfit.share(np.tile(x[:10_000] * 2, 3).astype(dtype))[1:]
            for dtype in ("bool", "int8", "uint8", "uint16", "int64", "float16", "float64")
        },
    }
    assert pool.apply(wrong_layouts, (views,)) == []


# Nothing is written, and nothing crashes


def test_no_operation_writes_to_a_shared_array(pool):
    def try_to_write(x):
        import tensorflow as tf

        whole = next(iter(tf.data.Dataset.from_tensors(x)))
        tf.Variable(whole).assign_add(whole)
        slices = tf.data.Dataset.from_tensor_slices(x).map(lambda row: tf.nn.relu(-row) + 1)
        assert (next(iter(slices.batch(40))).numpy() == 1).all()
        if sys.platform != "win32":
            tf.raw_ops.InplaceAdd(x=whole, i=[0], v=tf.ones((1, x.shape[1])))
        with pytest.raises(ValueError, match="read-only"):
            x[0] = 0
        return x[0].copy()

    x = manyfit.share(numbers(3000, 1001))
    assert (pool.apply(try_to_write, (x,)) == numbers(1001)).all()
    assert (x == numbers(3000, 1001)).all()


def test_a_dataset_has_the_values_that_the_tasks_array_had_when_it_was_made(pool):
    def first_values(x):
        import tensorflow as tf

        pair = namedtuple("Pair", "whole unaligned")
        before = tf.data.Dataset.from_tensor_slices(pair(x[:-1], x[1:]))
        x[:2] = 7
        after = tf.data.Dataset.from_tensor_slices(x)
        first = next(iter(before))
        return [float(row[0] * 1) for row in (first.whole, first.unaligned, next(iter(after)))]

    x = numbers(3000, 1001)
    assert pool.apply(first_values, (x,)) == [x[0, 0], x[1, 0], 7]


# Where a copy is made


def test_an_array_that_the_task_changed_is_copied_with_its_changes(pool):
    def predictions(x):
        x[-1] = 0
        return linear(x.shape[1:]).predict(x, batch_size=1000, verbose=0)

    predicted = pool.apply(predictions, (numbers(3000, 1001),))
    assert predicted[-1] == 0 != predicted[-2]


def test_an_unknown_version_of_tensorflow_gets_a_copy(pool):
    def predictions(x):
        from unittest import mock

        import tensorflow as tf

        model = linear(x.shape[1:])
        known = model.predict(x, batch_size=1000, verbose=0)
        with mock.patch.object(tf, "__version__", "3.0.0"):
            return known, model.predict(x, batch_size=1000, verbose=0)

    known, unknown = pool.apply(predictions, (manyfit.share(numbers(3000, 1001)),))
    assert (known == unknown).all()


def test_on_jax_a_shared_array_imports_no_framework_and_keras_takes_it():
    if os.environ["KERAS_BACKEND"] != "jax":
        pytest.skip("only on jax")

    def predict(x):
        assert not {"tensorflow", "keras"} & set(sys.modules)
        import keras

        return keras.Sequential([keras.layers.Dense(1)]).predict(x, batch_size=len(x), verbose=0)

    x = manyfit.share(numbers(1100, 1000, dtype="float64"))
    with manyfit.Pool(1, devices="cpu") as pool:
        assert pool.apply(predict, (x,)).shape == (1100, 1)


@pytest.mark.old_stack
@pytest.mark.skipif(NUMPY_CAN_EXPORT or not ON_TENSORFLOW, reason="only with an older NumPy")
def test_an_older_numpy_gets_a_copy():
    def first_row(x):
        import tensorflow as tf

        return next(tf.data.Dataset.from_tensor_slices(x).as_numpy_iterator())

    x = manyfit.share(np.ones((2**14, 256), "float32"))
    with manyfit.Pool(1, devices="cpu") as pool:
        assert pool.apply(first_row, (x,)).sum() == 256
