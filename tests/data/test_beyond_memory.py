"""Data that memory cannot hold. tests/data/test_limits.py has a container's real limits."""

import os
import stat
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest
from array_files import FORMATS, hdf5, npz, written

import manyfit
from leaks import nothing_left_behind
from manyfit.data import allocate, for_filling, handle_of

pytestmark = pytest.mark.filterwarnings("ignore:.*mapped from disk")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such thing.")

X = np.arange(3600, dtype="float32").reshape(300, 4, 3)
MAPPED_AS_THEY_ARE = ("HDF5", "npy", "npy, Fortran")


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.fixture(autouse=True)
def _small_machine(memory_of):
    memory_of(10_000)


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_mapped_from_its_file_or_converted_once(format, tmp_path, cache):
    path = written(tmp_path, FORMATS[format](X))
    with pytest.warns(UserWarning, match=r"data\.bin .*mapped from disk") as caught:
        x = manyfit.load(path)
    assert caught[0].filename == __file__
    same(x, X)
    assert not x.flags.writeable
    assert handle_of(x) is not None
    entries = {entry: entry.stat().st_mtime_ns for entry in cache()}
    assert len(entries) == (format not in MAPPED_AS_THEY_ARE)
    same(manyfit.load(path), X)
    assert {entry: entry.stat().st_mtime_ns for entry in cache()} == entries


def test_memory_goes_to_the_smaller_arrays_and_workers_read_both(tmp_path, pool):
    x, y = manyfit.load(written(tmp_path, npz(x=X, y=X[:, 0, 0])), "x", "y")
    assert (x.flags.writeable, y.flags.writeable) == (False, True)
    same(pool.apply(np.add, (x[::-1, 0, 0], y)), X[::-1, 0, 0] + X[:, 0, 0])


def test_a_changed_source_is_never_served_stale(tmp_path, cache):
    for step in range(5):
        path = written(tmp_path, npz(x=X + step))
        os.utime(path, ns=(10**18 + 1, 10**18 + 1))  # As `cp -p` and `rsync` do.
        same(manyfit.load(path), X + step)
        assert len(cache()) == 1


@posix_only
def test_an_entry_goes_once_its_source_is_gone(tmp_path, cache):
    gone, kept, new = (written(tmp_path, npz(x=X), name) for name in ("gone", "kept", "new"))
    x = manyfit.load(gone)
    (orphan,) = cache()
    manyfit.load(kept)
    gone.unlink()
    manyfit.load(new)
    assert (len(cache()), orphan.exists()) == (2, False)
    same(x, X)


@posix_only
def test_a_change_in_the_middle_alone_is_noticed_too(tmp_path):
    wanted = np.zeros(100_000, ">f4")
    for step in range(2):
        wanted[50_000] = step
        os.utime(path := written(tmp_path, hdf5(wanted)), ns=(10**18 + 1, 10**18 + 1))
        assert manyfit.load(path)[50_000] == step


def test_a_file_that_is_open_for_writing_leaves_nothing_in_the_cache(tmp_path, cache):
    with h5py.File(written(tmp_path, hdf5(X, chunks=True)), "r+") as file:
        for step in range(2):
            file["x"][0] = step
            same(manyfit.share(file["x"]), file["x"][()])
    assert cache() == []


def test_a_failed_conversion_leaves_nothing_and_a_cut_entry_is_made_anew(tmp_path, cache):
    content = npz(x=X)
    with pytest.raises(ValueError, match="CRC"):
        manyfit.load(written(tmp_path, content[:9000] + b"!" + content[9001:]))
    assert cache() == []
    manyfit.load(path := written(tmp_path, content))
    os.truncate(cache()[0], 100)
    same(manyfit.load(path), X)


def converter(path):
    """A process that says when it is in the middle of a conversion, and goes on when told to."""
    script = """
        import sys, manyfit
        from manyfit.data import allocation, memory_or_disk, progress_bar
        memory_or_disk.WORTH_CHECKING = 0
        allocation.available_memory = lambda **_: (0, "")
        def advance(bar, count):
            if not count:
                print("converting")
                sys.stdin.read()
        progress_bar.ProgressBar.advance = advance
        print("started")
        print(int(manyfit.load(sys.argv[1]).sum(dtype="float64")))
        """
    command = [sys.executable, "-u", "-W", "ignore", "-c", textwrap.dedent(script), path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "started\n"
    return process


def test_of_two_processes_one_converts(tmp_path, cache):
    path, total = written(tmp_path, npz(x=X)), f"{sum(range(X.size))}\n"
    with converter(path) as first:
        assert first.stdout.readline() == "converting\n"
        with converter(path) as second:
            manyfit.load(written(tmp_path, npz(x=X), "other"))  # Its sweep spares work in progress.
            assert sorted(entry.suffix for entry in cache()) == [".array", ".partial"]
            assert [first.communicate("")[0], second.communicate("")[0]] == [total, total]


def test_what_a_killed_process_began_is_never_served(tmp_path, cache):
    path = written(tmp_path, npz(x=X))
    with converter(path) as process:
        assert process.stdout.readline() == "converting\n"
        process.kill()
    assert [entry.suffix for entry in cache()] == [".partial"]
    same(manyfit.load(path), X)
    assert [entry.suffix for entry in cache()] == [".array"]


@posix_only
def test_the_cache_is_private(tmp_path, cache):
    manyfit.load(path := written(tmp_path, npz(x=X)))
    folder = cache()[0].parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(MemoryError, match="Not a folder of this user's"):
        manyfit.load(path)


def test_a_size_that_fits_nowhere_is_refused_before_anything_is_read(tmp_path, cache):
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("small", data=X, chunks=True)
        file.create_dataset("vast", (2**30, 2**20), "uint8", chunks=(1, 2**20))
    figures = r"needs 1024.0 TiB.* 10000 bytes is free on this machine, and \S+ \w+ in .*CACHE_DIR"
    with pytest.raises(MemoryError, match=rf"vast\.h5.*{figures}"):
        manyfit.load(tmp_path / "vast.h5", "small", "vast")
    with pytest.raises(MemoryError, match=figures):
        allocate((2**30, 2**20), "uint8")
    assert cache() == []


def test_without_a_disk_memory_is_used_to_its_last_byte(tmp_path, memory_of, monkeypatch):
    path = written(tmp_path, npz(x=X))
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(path))
    memory_of(X.nbytes)
    assert manyfit.load(path).flags.writeable
    assert not allocate(X.shape, X.dtype).any()


def test_workers_fill_an_array_on_disk_that_leaves_no_file(tmp_path, cache):
    with nothing_left_behind():
        x = allocate((2, 2**23), "uint16")
        assert not x.any()
        if sys.platform == "linux":
            where = os.readlink(f"/proc/self/fd/{handle_of(x).segment.descriptor}")
            assert where.startswith(str(tmp_path / "cache"))
        with manyfit.Pool(1, devices="cpu") as pool:
            pool.starmap(lambda row, value: for_filling(row).fill(value), [(x[0], 1), (x[1], 2)])
        assert (x == [[1], [2]]).all()
        del x
    assert cache() == []


def test_gzip_chunks_sorted_by_class_are_shuffled_across_the_whole_set(tmp_path, memory_of):
    """From memory, from the cache, and as an open data set, every batch has the same rows."""
    classes = np.repeat(np.arange(10, dtype="float32"), 100)[:, None]
    path = written(tmp_path, hdf5(classes, chunks=(50, 1), compression="gzip"))

    def build():
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

        def spread(y, _):
            return keras.ops.std(y)

        model.compile("adam", "mse", metrics=[spread])
        return model

    with manyfit.Pool(1, devices="cpu") as pool, h5py.File(path) as file:

        def spread(x, y, **options):
            options |= {"batch_size": 50, "directory": tmp_path / os.urandom(4).hex(), "verbose": 0}
            return manyfit.fit(build, x, y, pool=pool, **options)[0].history["spread"][0]

        in_memory = manyfit.load(path)
        memory_of(100)
        on_disk = manyfit.load(path)
        assert (in_memory.flags.writeable, on_disk.flags.writeable) == (True, False)
        assert spread(on_disk, on_disk, shuffle=False) < 1e-6
        spreads = {spread(x, x, shuffle=True) for x in (in_memory, on_disk, file["x"])}
    assert len(spreads) == 1
    assert spreads.pop() == pytest.approx(classes.std(), rel=0.05)
