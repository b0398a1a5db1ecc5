"""Arrays in whatever form people hold them train as the clean array does, and are not copied."""

import tracemalloc

import h5py
import keras
import numpy as np
import pandas
import pytest

import kit
import manyfit
from kit import X, Y, mlp
from manyfit.data import handle_of
from manyfit.decoding import Images
from manyfit.training.spec import inputs

#: Values that every dtype here holds exactly.
BITS = (X > 0).astype("float32")


def binary():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.every_backend
@pytest.mark.soak
def test_untidy_arrays_train_as_the_clean_one_does(fit):
    x, y = BITS[:64], BITS[:64, 0]
    np.save("x.npy", x)
    kinds = ["bool", "int8", "float64", "Int64", "category", "object"]
    forms = {
        "clean": (x, y),
        "float64, Fortran-ordered": (np.asfortranarray(x, "float64"), y.astype("float64")),
        "float16, strided": (np.repeat(x, 2, axis=0).astype("float16")[::2], y.astype("float16")),
        "big-endian": (x.astype(">f4"), y.astype(">i8")),
        "bool": (x.astype(bool), y.astype(bool)),
        "table": (pandas.DataFrame(x).astype(dict(enumerate(kinds))), pandas.Series(y)),
        "map, list": (np.load("x.npy", mmap_mode="r"), y.tolist()),
    }
    points = [{"form": form} for form in forms]
    clean, *others = fit(
        binary, lambda form: forms[form][0], lambda form: forms[form][1], params=points
    )
    for trial in others:
        assert trial.status == "completed", trial.error
        kit.assert_same_history(trial.history, clean.history)


def test_open_hdf5_data_sets_and_tensors_are_read(fit):
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("x", data=X.astype(">f8"), chunks=(8, 6), compression="gzip")
        file["y"] = Y
    held_out = tuple(map(keras.ops.convert_to_tensor, kit.VALIDATION))
    with h5py.File("data.h5") as file:
        x, y = file["x"], file["y"]
        (trial,) = fit(mlp, x, y, shuffle=False, validation_data=held_out)
        arrays = sort_out(x=x, y=x)
        assert arrays["x"] is arrays["y"]
        assert handle_of(arrays["x"]) is not None
    kit.assert_matches(trial, kit.stock(trial, mlp, validation_data=kit.VALIDATION))
    with pytest.raises(ValueError, match=r"HDF5 file that has been closed.*inside the `with`"):
        fit(mlp, x, y)


def sort_out(**given):
    options = {"class_weight": None, "validation_split": 0.0}
    return inputs.prepare(options, **dict.fromkeys(inputs.DATA_ARGUMENTS) | given).arrays


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
@pytest.mark.parametrize("wrap", [np.asarray, lambda x: pandas.DataFrame(x, copy=False)])
def test_an_array_is_neither_cast_nor_copied(wrap, dtype):
    x = np.ones((100, 8), dtype)
    taken = sort_out(x=wrap(x))["x"]
    assert taken.dtype == dtype
    assert np.shares_memory(taken, x)


def test_the_result_of_images_brings_its_labels_as_x_too():
    images = Images((X, Y))
    in_the_caller = sort_out(x=images, validation_data=images)
    from_a_function = in_the_caller | {"x": inputs.normalize("x", images), "y": None}
    for data in (in_the_caller, from_a_function):
        for part in inputs.split(data, {"class_weight": None, "validation_split": 0.0}):
            assert part.x is X
            assert part.y is Y
    assert sort_out(x=images, y=X)["y"] is X


def test_a_table_of_mixed_columns_goes_straight_into_shared_memory():
    values = np.arange(500_000.0)
    table = pandas.DataFrame({"flag": values % 2 == 1, **{n: values + n for n in range(9)}})
    tracemalloc.start()
    try:
        taken = sort_out(x=table)["x"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert handle_of(taken) is not None
    assert peak < taken.nbytes / 3
    np.testing.assert_array_equal(taken, table.to_numpy("float64"))


def test_text_is_refused_where_no_model_can_take_it(fit):
    kit.only_on("jax", "torch")
    with pytest.raises(ValueError, match=r"only on TensorFlow.*TextVectorization"):
        fit(mlp, pandas.Series(["a cat"] * len(Y)), Y)


SORTED = np.repeat([0, 1, 2], 20)


@pytest.mark.parametrize(
    ("y", "rows", "lack"),
    [
        (SORTED, None, "the validation part has no row of classes 0, 1. "),
        (np.eye(3)[SORTED], slice(None, None, -1), "validation part has no row of classes 1, 2"),
        (np.repeat([0.0, 1.0], [50, 4]), None, "the training part has no row of class 1"),
        (np.tile(np.repeat([0, 1, 2], 100), 2), None, "validation part has no row of class 0"),
        (SORTED, np.random.default_rng(0).permutation(60), None),
        (np.array([0, 0, 2, *[0, 1] * 30]), None, None),
        (np.arange(60), None, None),
        (SORTED + 0.5, None, None),
    ],
)
def test_a_split_is_doubted_if_the_order_leaves_a_class_out(y, rows, lack):
    doubt = inputs.split_warning(sort_out(x=y, y=y, rows=rows), [0.2])
    assert doubt is None if lack is None else lack in doubt


def test_fit_warns_of_it_with_the_remedy(fit):
    with pytest.warns(UserWarning, match=r"sorted by class.*rows=np\.random"):
        (trial,) = fit(mlp, X, np.sort(Y), validation_split=0.1, epochs=0)
    assert trial.status == "completed"


def test_a_grid_over_the_batch_size_of_a_data_set_is_refused():
    points = manyfit.grid(batch_size=[8, 16])
    with pytest.raises(ValueError, match="makes its own batches"):
        manyfit.fit(lambda: 1 / 0, iter([(X, Y)]), params=points, processes=0, verbose=0)
