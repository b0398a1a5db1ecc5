"""Which rows make which batch."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.spec.inputs import Part


def batches_of(x, batch_size=4, steps=None, **order):
    return ArrayBatches(
        Part(x, None, None, range(len(x))), batch_size, "float32", list, steps, **order
    )


@settings(derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(1, 50),
    batch_size=st.integers(1, 60),
    steps=st.none() | st.integers(1, 9),
    shuffle=st.sampled_from([False, True, "batch"]),
)
def test_a_pass_through_the_data_uses_each_row_once(rows, batch_size, steps, shuffle):
    batches, seen, epoch = batches_of(np.arange(rows), batch_size, steps, shuffle=shuffle), [], 0
    while len(seen) < rows:
        assert 0 < len(batches.rows_of_epoch(epoch)) <= (steps or rows) * batch_size
        seen += batches.rows_of_epoch(epoch).tolist()
        epoch += 1
    assert sorted(seen) == list(range(rows))
    if shuffle is not True:
        assert [row // batch_size for row in seen] == [row // batch_size for row in range(rows)]


def test_the_order_follows_from_the_seed_and_the_epoch_alone():
    def order(epoch, **settings):
        return batches_of(np.arange(8), shuffle=True, **settings).rows_of_epoch(epoch).tolist()

    assert order(3) == order(3, first_epoch=2, batch_size=5) == [4, 0, 7, 6, 1, 5, 2, 3]
    assert order(3) not in (order(4), order(3, seed=1))


def test_a_batch_is_aligned_for_jax_and_a_row_beyond_the_array_is_an_error():
    batches = batches_of(np.arange(8, dtype="float32"))
    gathered = [batches.gather(np.array([row, -1])) for row in range(8)]
    assert [batch.tolist() for batch in gathered] == [[row, 7] for row in range(8)]
    assert {batch.ctypes.data % 64 for batch in gathered} == {0}
    with pytest.raises(IndexError):
        batches.gather(np.array([8]))


@pytest.mark.parametrize("untidy", [np.asarray, np.asfortranarray, lambda x: x[::2], np.float64])
def test_a_batch_copies_only_its_own_rows(untidy):
    batches = batches_of(untidy(np.ones((2000, 1000), "float32")))
    tracemalloc.start()
    try:
        batch = batches.sample()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (batch.shape, batch.dtype) == ((4, 1000), "float32")
    assert peak < 200_000
