"""Sliding windows share their series."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import manyfit
from manyfit.data import handle_of, shared_copy_of
from manyfit.serialization import serialize

TABLE = np.arange(5000 * 8, dtype="float32").reshape(5000, 8)
SERIES = TABLE[:, 0].copy()
#: Each with the most bytes that its copy may take.
WINDOWS = {
    "a series": (sliding_window_view(SERIES, 200), SERIES.nbytes),
    "as_strided": (as_strided(SERIES, (4801, 200, 1), (4, 4, 4)), SERIES.nbytes),
    "a table": (sliding_window_view(TABLE, 50, axis=0).transpose(0, 2, 1), TABLE.nbytes),
    "one column": (sliding_window_view(TABLE[:, 3], 200), SERIES.nbytes),
    "Fortran": (sliding_window_view(np.asfortranarray(TABLE), 50, axis=0), TABLE.nbytes),
    "backwards": (sliding_window_view(SERIES, 200)[::-1, ::-1], SERIES.nbytes),
    "with steps": (sliding_window_view(SERIES, 900)[5::3, ::2], SERIES.nbytes),
    "patches": (sliding_window_view(TABLE, (9, 3)), TABLE.nbytes),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_take_no_more_room_than_their_series(name):
    windows, most = WINDOWS[name]
    payload = serialize(windows)
    assert sum(map(len, payload.frames)) < 5000
    for handle in handle_of(manyfit.share(windows)), shared_copy_of(windows):
        assert handle.segment.size <= most
    for arrived in manyfit.share(windows), payload.open():
        np.testing.assert_array_equal(arrived, windows, strict=True)
        assert not arrived.flags.writeable


def test_any_strides_give_the_same_values():
    generator, memory = np.random.default_rng(0), np.arange(2000, dtype="int16")
    for _ in range(300):
        rank = generator.integers(1, 5)
        shape, steps = generator.integers(1, 8, rank), generator.integers(-9, 10, rank)
        view = as_strided(memory[1000:], shape, 2 * steps)
        shared = manyfit.share(view)
        np.testing.assert_array_equal(shared, view, strict=True)
        assert handle_of(shared).segment.size <= view.nbytes


def test_a_task_sees_the_series_as_it_is_now_and_cannot_write_through_a_window(pool):
    series = SERIES.copy()
    windows = sliding_window_view(series, 200)
    assert shared_copy_of(windows).segment is shared_copy_of(windows).segment
    series[-1] = -1
    assert pool.apply(lambda x: x[-1, -2:].tolist(), (windows,)) == [4998 * 8, -1]
    with pytest.raises(ValueError, match=r"sliding windows are read-only.*x\.copy"):
        pool.apply(lambda x: x.fill(0), (windows,))
