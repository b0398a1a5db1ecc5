import gzip
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from array_files import FORMATS, IDX_TYPES, hdf5, idx, npy, npz, written

import manyfit
from leaks import nothing_left_behind
from manyfit.data import Segment, handle_of

X = np.arange(360, dtype="float32").reshape(30, 4, 3)


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_is_known_by_its_content_and_read_into_shared_memory(format, tmp_path):
    path = written(tmp_path, FORMATS[format](X), "Träning data.CSV")
    with nothing_left_behind():
        x = manyfit.load(path)
        path.unlink()
        same(x, X)
        assert type(x) is np.ndarray
        assert handle_of(x) is not None
        assert x.flags.c_contiguous == ("Fortran" not in format)
        x /= 2
        same(handle_of(x).private_view(), X / 2)
        del x


@pytest.mark.parametrize("format", ["HDF5, big-endian", "HDF5, chunked", "MATLAB", "npz"])
def test_a_large_array_is_read_in_pieces_without_a_second_copy(format, tmp_path):
    wanted = np.arange(10_000 * 1001, dtype="float32").reshape(10_000, 1001)
    path = written(tmp_path, FORMATS[format](wanted))
    tracemalloc.start()
    try:
        x = manyfit.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(x, wanted)
    assert peak < wanted.nbytes / 3


@pytest.mark.parametrize("dtype", IDX_TYPES)
def test_idx_has_six_types(dtype, tmp_path):
    wanted = np.arange(-6, 6).astype(dtype).reshape(3, 4)
    same(manyfit.load(written(tmp_path, idx(wanted))), wanted)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.empty((0, 3), "int16"),
        np.array([True, False]),
        np.array(["a", "größer"], ">U6"),
        np.array([b"a", b"bc"]),
        np.array([1 + 2j, -3j], ">c8"),
        np.array([1.5, -2], ">f2"),
        np.array(["2020-02-29"], ">M8[D]"),
        np.array([(1, 2.5)], [("数", "<i2"), ("b", "<f8")]),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_numpys_files_hold_any_dtype(array, tmp_path):
    for content in npy(array), npz(x=array), gzip.compress(npy(array)):
        same(manyfit.load(written(tmp_path, content)), array.astype(array.dtype.newbyteorder("=")))


def test_names_choose_arrays_and_a_wrong_one_lists_them(tmp_path):
    path = written(tmp_path, npz(x_train=X, y_train=X[:, 0, 0]))
    y, x, again = manyfit.load(str(path), "y_train", "x_train", "x_train.npy")
    same(y, X[:, 0, 0])
    same(x, X)
    same(again, X)
    same(manyfit.load(path, "x_train"), X)
    with pytest.raises(
        KeyError, match=r"data.bin .*'X_TRAIN'.*'x_train', 'y_train'.* mean 'x_train'"
    ):
        manyfit.load(path, "X_TRAIN")
    with pytest.raises(ValueError, match=r"data.bin.* 2 arrays: 'x_train', 'y_train'. Name"):
        manyfit.load(path)
    with pytest.raises(TypeError, match="one by one"):
        manyfit.load(path, ["x_train", "y_train"])
    with pytest.raises(KeyError, match="one array, without a name"):
        manyfit.load(written(tmp_path, npy(X)), "x")


def zipped(name, content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def test_an_archive_may_be_packed_tighter_than_deflate_can(tmp_path):
    content = zipped("x.npy", npy(np.zeros(100_000)), zipfile.ZIP_BZIP2)
    same(manyfit.load(written(tmp_path, content)), np.zeros(100_000))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\r\n1,2\r\n", "text.*read_csv"),
        (pickle.dumps([1]), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (bytes(1000), "unknown format"),
        (zipped("config.json", "{}"), "other files than npy, such as 'config.json'"),
        (gzip.compress(hdf5(X)), "Unpack it first"),
        (npz(), "no arrays"),
        (npy(X) + npy(X), "several arrays in a row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(content, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"data\.h5: .*{cause}"):
        manyfit.load(written(tmp_path, content, "data.h5"))


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.h5"):
        manyfit.load(tmp_path / "gone.h5")
    with pytest.raises(IsADirectoryError, match=r"manyfit\.images"):
        manyfit.load(tmp_path)
    with pytest.raises(TypeError, match=r"manyfit\.share"):
        manyfit.load(X)
    if hasattr(os, "mkfifo"):  # Opening it would wait for a writer for ever.
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ValueError, match="a pipe"):
            manyfit.load(tmp_path / "pipe")


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_short_is_never_partial_data(format, tmp_path):
    content = FORMATS[format](X)
    for length in len(content) - 1, len(content) * 2 // 3, 140:
        with pytest.raises(ValueError, match=r"data\.bin: .*cut short"):
            manyfit.load(written(tmp_path, content[:length]))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_objects_are_refused_and_nothing_is_executed(tmp_path):
    objects = np.array([Trap(tmp_path / "sprung")])
    record = np.array([(1, objects[0])], [("a", "i4"), ("b", "O")])
    for content in npy(objects), npy(record), gzip.compress(npy(objects)), npz(x=objects):
        with pytest.raises(ValueError, match=r"data\.bin: .*pickled Python objects"):
            manyfit.load(written(tmp_path, content))
    same(manyfit.load(written(tmp_path, npz(x=X, notes=objects)), "x"), X)
    assert not (tmp_path / "sprung").exists()
    np.load(io.BytesIO(npy(objects)), allow_pickle=True)
    assert (tmp_path / "sprung").exists()


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    path = written(tmp_path, npy(X))
    monkeypatch.setattr(
        "manyfit.data.progress_bar.ProgressBar.advance", lambda *_: os.utime(path, (1, 1))
    )
    with pytest.raises(ValueError, match="changed while it was read"):
        manyfit.load(path)


def test_hundreds_of_small_files_do_not_run_out_of_descriptors(tmp_path):
    path = written(tmp_path, npy(X))
    arrays = [manyfit.load(path) for _ in range(300)]
    assert Segment.count() < 64
    same(np.stack(arrays), np.stack([X] * 300))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_shows_for_large_files_where_somebody_watches(tmp_path, monkeypatch, capsys):
    large = written(tmp_path, npy(np.zeros(2**26, "uint8")), "large.npy")
    manyfit.load(large)
    assert tuple(capsys.readouterr()) == ("", "")

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    manyfit.load(written(tmp_path, npy(X)))
    assert terminal.getvalue() == ""
    manyfit.load(large)
    _, first, *_, last = terminal.getvalue().split("\r")
    assert first == f"Loading large.npy [{'':20}]   0% of 64.0 MiB"
    assert last == f"Loading large.npy [{'#' * 20}] 100% of 64.0 MiB\n"


def test_a_bar_shows_in_a_notebook(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    path = written(tmp_path, npy(np.zeros(2**26, "uint8")))
    cell = nbformat.v4.new_code_cell(f"import manyfit; x = manyfit.load({str(path)!r})")
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3").execute()
    assert {output.name for output in cell.outputs} == {"stdout"}
    assert "".join(output.text for output in cell.outputs).endswith("100% of 64.0 MiB\n")


def test_h5py_is_imported_only_for_its_own_files(tmp_path):
    script = "import sys, manyfit; manyfit.load(sys.argv[1]); sys.exit('h5py' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, written(tmp_path, npy(X))], check=True)
