import gc
import multiprocessing
import os
import sys

import numpy as np
import psutil
import pytest

import manyfit
from leaks import eventually, resources
from manyfit.serialization import serialize

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")

VIEWS = {
    "whole": lambda x: x,
    "every other row": lambda x: x[::2],
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
    "an inner block": lambda x: x[3:-5, 7:],
    "one column": lambda x: x[:, 5],
    "one element": lambda x: x[4, 5, ...],
    "no rows": lambda x: x[:0],
    "another dtype": lambda x: x.view("int16"),
    "broadcast": lambda x: np.broadcast_to(x[7], (500, *x[7].shape)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, axis=0),
}


def table():
    """4 MB, so that half of it is still large enough for a shared copy."""
    return np.arange(1_000_000, dtype="float32").reshape(1000, 1000)


def bytes_sent(obj):
    return sum(map(len, serialize(obj).frames))


def segments_held():
    gc.collect()
    return {name.split("memfd:")[1].split()[0] for name in resources() if "memfd:manyfit" in name}


def scale_in_place(x):
    x /= 255
    return x


@pytest.fixture(params=["shared", "plain", "memory map"])
def stored(request, tmp_path):
    if request.param == "memory map":  # Its offset is no multiple of a page.
        (tmp_path / "x").write_bytes(bytes(70_004) + table().tobytes())
        return np.memmap(tmp_path / "x", "float32", "r", offset=70_004, shape=(1000, 1000))
    return manyfit.share(table()) if request.param == "shared" else table()


def test_every_view_has_the_callers_values_and_is_not_sent_by_value(stored, pool):
    for name, view in VIEWS.items():
        assert bytes_sent(view(stored)) < 5000, name
        arrived = pool.apply(np.array, (view(stored),))
        np.testing.assert_array_equal(arrived, view(table()), err_msg=name, strict=True)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(table()),
        table().astype(">f8"),
        table().astype("datetime64[s]"),
        table()[:300].astype("U7"),
        np.rec.fromarrays([table(), table() > 9], names="a,b").view(np.ndarray),
        np.arange(3 * 1_500_001, dtype="int32").reshape(3, -1)[:, ::-1],
        np.array(2.5),
        np.empty((0, 3)),
    ],
    ids=["Fortran", "big-endian", "dates", "text", "records", "wide", "scalar", "empty"],
)
def test_any_layout_and_dtype_can_be_shared_or_get_a_shared_copy(array):
    for arrived in (
        manyfit.share(array),
        serialize(manyfit.share(array)).open(),
        serialize(array).open(),
    ):
        assert type(arrived) is np.ndarray
        assert arrived.flags.f_contiguous == array.flags.f_contiguous
        np.testing.assert_array_equal(arrived, array, strict=True)


def test_sharing_twice_copies_once():
    x = manyfit.share([[1, 2], [3, 4]])
    assert manyfit.share(x) is x
    assert np.shares_memory(manyfit.share(x.T), x)


def test_python_objects_travel_by_value_but_cannot_be_shared(pool):
    objects = np.array([{"a": 1}, None] * 100_000)
    assert pool.apply(lambda x: x, (objects,)).tolist() == objects.tolist()
    with pytest.raises(TypeError, match=r"Python objects.*astype"):
        manyfit.share(objects)


def test_what_is_not_one_array_is_refused_rather_than_made_into_one(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=[1], y=[2])
    with np.load(path) as archive, pytest.raises(TypeError, match=r"share\(data\[name\]\)"):
        manyfit.share(archive)
    with pytest.raises(TypeError, match=r"manyfit\.load"):
        manyfit.share(str(path))
    with pytest.raises(TypeError, match="toarray"):
        manyfit.share(pytest.importorskip("scipy.sparse").eye(2))


@pytest.mark.parametrize("room", [20, 21])
def test_running_out_of_descriptors_names_the_cause_and_the_remedy(room):
    resource = pytest.importorskip("resource")
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"holds \d+ shared arrays.*ulimit -n"):
            held.extend(manyfit.share([1]) for _ in range(10_000))
    finally:
        held.clear()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_mask_is_never_dropped(pool):
    masked = np.ma.masked_less(table(), 10)
    assert pool.apply(lambda x: x.min(), (masked,)) == 10
    with pytest.raises(TypeError, match="mask"):
        manyfit.share(masked)


@pytest.mark.parametrize("make", [manyfit.share, np.array], ids=["shared", "plain"])
def test_the_second_call_sees_what_the_caller_changed_in_place(pool, make):
    x = make(table())

    def last(_):
        return x[-1, -1]

    assert pool.map(last, range(4)) == [999_999] * 4
    x[-1, -1] = -1
    assert pool.map(last, range(4)) == [-1] * 4


def test_a_shared_copy_is_of_the_moment_of_submission():
    x = np.zeros(200_000)
    x[0] = np.nan
    first, unchanged = serialize(x), serialize(x)
    x[-1] = -0.0  # Equal as a number.
    changed = serialize(x)
    assert first.segments == unchanged.segments != changed.segments
    assert [np.signbit(payload.open()[-1]) for payload in (first, changed)] == [False, True]


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_a_tasks_writes_to_a_plain_array_are_its_own(pool, size):
    x = np.full(size, 255.0)
    x.flags.writeable = size > 10
    assert all((result == 1).all() for result in pool.map(scale_in_place, [x] * 20))
    assert (x == 255).all()


def test_a_tasks_writes_to_a_large_array_in_its_closure_are_its_own(pool):
    x = np.full(1_000_000, 255.0)
    assert pool.map(lambda _: scale_in_place(x)[0], range(20)) == [1] * 20


def test_writing_to_a_shared_array_is_an_error_with_the_remedy(pool):
    x = manyfit.share(np.full(10, 255.0))
    with pytest.raises(ValueError, match=r"read-only in workers.*x = x / 255"):
        pool.apply(scale_in_place, (x,))
    with pytest.raises(ValueError, match="WRITEABLE"):
        pool.apply(lambda x: x.setflags(write=True), (x,))
    assert (x == 255).all()


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_writes_that_a_fork_would_share_are_refused_rather_than_lost(size, tmp_path):
    raw = np.frombuffer(multiprocessing.RawArray("d", size))
    mapped = np.memmap(tmp_path / "out", "float64", "w+", shape=size)
    for x in raw, mapped:
        with manyfit.Pool(1) as pool, pytest.raises(ValueError, match="read-only in workers"):
            pool.apply(scale_in_place, (x,))


def test_a_shared_copy_can_be_opened_for_reading_only():
    x = serialize(table()).open(read_only=True)
    assert not x.flags.writeable
    np.testing.assert_array_equal(x, table())


@linux_only
def test_a_memory_map_shows_its_own_file_not_one_that_took_its_name(tmp_path):
    np.save(path := tmp_path / "x.npy", table())
    x, changed = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="c")
    changed[0, 0] = -1
    assert serialize(changed).open()[0, 0] == -1
    path.unlink()
    np.save(path, -table())
    np.testing.assert_array_equal(serialize(x).open(), table())


def test_a_view_outlives_its_base_a_worker_and_the_pool(capfd):
    with manyfit.Pool(2, devices="cpu") as pool:
        x = manyfit.share(table())
        row = pool.apply(lambda x: x[-1], (x,))
        with pytest.raises(manyfit.WorkerDied):
            pool.apply(lambda x: os._exit(1), (x,))
        pending = pool.map_async(np.sum, [x[0]] * 4)
        del x
        gc.collect()
        assert pending.get(60) == [499_500] * 4
    np.testing.assert_array_equal(row, table()[-1])
    assert capfd.readouterr().err == ""


def test_what_a_task_shares_comes_back_writable(pool):
    x = pool.apply(lambda: manyfit.share(np.ones(5)))
    x += 1
    assert x.tolist() == [2] * 5


@linux_only
def test_a_closures_array_is_in_memory_once_for_a_hundred_tasks(pool):
    x = np.ones(500 * 2**20, "uint8")
    before = segments_held()

    def look(_):
        total = int(x[:: 2**16].sum())
        memory = psutil.Process().memory_info()
        return total, memory.rss - memory.shared, segments_held()

    totals, private, held = zip(*pool.map(look, range(100)), strict=True)
    assert set(totals) == {500 * 16}
    assert max(private) < 200 * 2**20
    assert len(set.union(*held)) == 1
    assert len(segments_held() - before) <= 1


@linux_only
def test_memory_goes_with_the_last_view_in_the_caller_and_in_idle_workers(pool):
    before = segments_held()
    arrays = {"shared": manyfit.share(table()), "plain": table()}

    def total(n):  # It refers to itself, as the functions of a script do through their globals.
        return total(n - 1) if n else sum(x[0, 1] for x in arrays.values())

    assert pool.map(total, range(4)) == [2] * 4
    arrays.clear()

    def holders():
        everyone = psutil.Process().children(recursive=True)
        return [p for p in everyone if any("memfd:manyfit" in m.path for m in p.memory_maps())]

    assert eventually(lambda: segments_held() <= before and not holders())


def test_hundreds_of_large_arrays_do_not_run_out_of_descriptors():
    rows = np.zeros((300, 2**20), "uint8")
    assert len(serialize(list(rows)).segments) < 64


@pytest.mark.skipif(psutil.virtual_memory().available < 18 * 2**30, reason="Needs 18 GiB.")
@pytest.mark.soak
def test_an_argument_and_a_result_over_4_gib_arrive_whole(pool):
    size = 2**32 + 8
    x = np.zeros(size, "uint8")
    x[[0, 2**31, -1]] = 1, 2, 3
    assert pool.apply(lambda x: (len(x), *x[[0, 2**31, -1]]), (x,)) == (size, 1, 2, 3)
    del x

    def make():
        x = np.zeros(size, "uint8")
        x[[0, 2**31, -1]] = 1, 2, 3
        return x

    x = pool.apply(make)
    assert (len(x), *x[[0, 2**31, -1]]) == (size, 1, 2, 3)
