import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from array_files import hdf5, matlab, written

import manyfit
from manyfit.data import handle_of
from manyfit.data.readers.blocks import blocks

X = np.arange(360, dtype="float32").reshape(30, 4, 3)


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted)
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def test_arrays_are_found_in_groups_and_through_links(path, tmp_path):
    written(tmp_path, hdf5(-X), "other.h5")
    with h5py.File(path, "w", userblock_size=2048) as file:
        file["train/x"] = X
        file["train/loop"] = file["train"]
        file["near"] = h5py.SoftLink("/train/x")
        file["far"] = h5py.ExternalLink("other.h5", "x")
        file["lost"] = h5py.ExternalLink("gone.h5", "x")
    same(
        np.stack(manyfit.load(path, "train/x", "/train/x", "near", "far")), np.stack([X, X, X, -X])
    )
    with pytest.raises(KeyError, match="'far', 'lost', 'near', 'train/x'"):
        manyfit.load(path, "x")
    with pytest.raises(KeyError, match=r"a group, which holds 'train/x'\.$"):
        manyfit.load(path, "train")
    with pytest.raises(KeyError, match="no array 'train/x/y'"):
        manyfit.load(path, "train/x/y")
    with pytest.raises(ValueError, match=r"'lost' is a link .* gone\.h5"):
        manyfit.load(path, "lost")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "gzip"])
def test_every_kind_of_value_comes_as_h5py_gives_it(path, options):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["scalar"] = np.array(2.5, ">f8")
        file["none"] = np.empty((0, 3), "int8")
        file.create_dataset("unwritten", (5, 2), "int32", fillvalue=7, **options)
        for dtype in "bool", ">i2", ">f2", ">c8", "u8", [("a", ">i2"), ("b", "<f4", 2)]:
            file.create_dataset(str(len(file)), data=X.astype(dtype), **options)
        file.create_dataset("enum", data=[0, 3], dtype=h5py.enum_dtype({"a": 0, "b": 3}), **options)
        file.create_dataset("vectors", (30, 4), np.dtype((">f4", 3)), **options)[...] = X
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        file.create_dataset("odd", (2,), h5py.Datatype(twelve_bits), **options)[...] = [-5, 9]
        wanted = {name: np.asarray(dataset[()]) for name, dataset in file.items()}
    for name, array in wanted.items():
        same(manyfit.load(path, name), array.astype(array.dtype.newbyteorder("=")))


def pytables_bool():
    """One bit of a byte. h5py cannot make this type, so its encoding is changed."""
    whole = h5py.h5t.STD_B8LE.encode()
    assert whole.endswith(b"\x08\x00")
    return h5py.h5t.decode(whole[:-2] + b"\x01\x00")


@pytest.mark.old_stack
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "gzip"])
def test_the_booleans_of_pandas_come_as_bool(path, options):
    mask, h5t = X[:, 0] % 24 == 0, h5py.h5t
    table = np.zeros(30, [("index", ">i8"), ("flag", "?"), ("values_block_0", "?", (3,))])
    table["index"], table["flag"], table["values_block_0"] = range(30), ~mask[:, 0], mask
    record = h5t.create(h5t.COMPOUND, 12)
    record.insert(b"index", 0, h5t.STD_I64BE)
    record.insert(b"flag", 8, pytables_bool())
    record.insert(b"values_block_0", 9, h5t.array_create(pytables_bool(), (3,)))
    stored = {
        "fixed": (mask, pytables_bool()),
        "table": (table, record),
        "scalar": (np.array(True), pytables_bool()),
        "flags": (np.array([1, 258], ">u2"), h5t.STD_B16BE.copy()),
    }
    with h5py.File(path, "w") as file:
        for name, (array, kind) in stored.items():
            layout = options if array.ndim else {}
            dataset = file.create_dataset(name, array.shape, h5py.Datatype(kind), **layout)
            dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, array, kind)
    for name, (array, _) in stored.items():
        same(manyfit.load(path, name), array.astype(array.dtype.newbyteorder("=")))


def test_a_type_that_numpy_lacks_is_not_called_damage(path):
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
    with pytest.raises(ValueError, match="'/x' has an HDF5 type that NumPy lacks"):
        manyfit.load(path)


def test_text_comes_as_str(path):
    words = [["cat", "größer"], ["", "猫"]]
    with h5py.File(path, "w") as file:
        file.create_dataset("variable", data=words, dtype=h5py.string_dtype())
        file["fixed"] = np.char.encode(words, "utf-8")
        file["one"] = "title"
        file["no text"] = np.array([b"\xff\xfe"])
    variable, fixed, one, raw = manyfit.load(path, "variable", "fixed", "one", "no text")
    assert variable.tolist() == fixed.tolist() == words
    assert (one.tolist(), raw.tolist()) == ("title", [b"\xff\xfe"])


def test_what_makes_no_array_is_refused_by_name(path, tmp_path):
    part = written(tmp_path, hdf5(X), "part.h5")
    with h5py.File(path, "w") as file:
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("int32"))
        file["placeholder"] = h5py.Empty("f4")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "x", X.shape)
        file.create_virtual_dataset("virtual", layout)
    same(manyfit.load(path, "virtual"), X)
    part.unlink()
    causes = {
        "ragged": "differing lengths",
        "placeholder": "shape",
        "virtual": "part.h5 is missing",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=rf"data\.h5: '/{name}' .*{cause}"):
            manyfit.load(path, name)


def virtual(path, file, name="x"):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(file, name, X.shape)
    with h5py.File(path, "w") as whole:
        whole.create_virtual_dataset("x", layout)
    return path


def test_a_virtual_data_set_never_has_zeros_for_a_part(path, tmp_path):
    part = written(tmp_path, hdf5(X), "part.h5")
    written(tmp_path, hdf5(X)[:-9], "cut.h5")
    virtual(tmp_path / "inner.h5", "gone.h5")
    for found in str(part), str(tmp_path / "moved" / "part.h5"):
        same(manyfit.load(virtual(path, found)), X)
    for source, cause in {
        ("part.h5", "renamed"): r"'renamed' is missing from .*part\.h5",
        (".", "renamed"): r"'renamed' is missing from .*data\.h5",
        ("moved/part.h5", "x"): r"moved/part\.h5 is missing",
        ("inner.h5", "x"): r"gone\.h5 is missing",
        ("cut.h5", "x"): r"cut\.h5 cannot be opened.*truncated",
    }.items():
        with pytest.raises(ValueError, match=cause):
            manyfit.load(virtual(path, *source))


def of_rows(path, parts, taken=None):
    """A virtual data set with a row from each of the parts."""
    layout = h5py.VirtualLayout((len(parts), 4), "float32")
    for row, part in enumerate(parts):
        source = h5py.VirtualSource(part.name, "x", (4,))
        layout[row] = source if taken is None else source[taken]
    with h5py.File(path, "w") as whole:
        whole.create_virtual_dataset("x", layout)
    return path


@pytest.mark.parametrize("taken", [None, slice(0, 4)])
def test_a_part_whose_writer_stopped_early_is_named(path, tmp_path, taken):
    part = tmp_path / "part.h5"
    with h5py.File(part, "w") as file:
        file.create_dataset("x", data=X[0, :2, 0], maxshape=(None,), chunks=(2,))
    with pytest.raises(ValueError, match=r"part\.h5 is too short"):
        manyfit.load(of_rows(path, [part], taken))
    with h5py.File(part, "r+") as file:
        file["x"].resize((4,))
    with pytest.warns(UserWarning, match=r"1 of the 2 chunks of '/x' in .*part\.h5"):
        manyfit.load(path)


def test_a_virtual_data_set_that_grows_with_its_part_is_as_long_as_that(path, tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset("x", data=X[:, 0, 0], maxshape=(None,))
    layout = h5py.VirtualLayout((1,), X.dtype, maxshape=(None,))
    source = h5py.VirtualSource("part.h5", "x", (1,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(path, "w") as whole:
        whole.create_virtual_dataset("x", layout)
    same(manyfit.load(path), X[:, 0, 0])


def test_more_parts_than_may_be_open_are_refused(path, tmp_path):
    pytest.importorskip("resource")
    parts = [written(tmp_path, hdf5(X[0, :, 1]), f"{n}.h5") for n in range(100)]
    same(manyfit.load(of_rows(path, parts)), np.tile(X[0, :, 1], (100, 1)))
    script = (
        "import resource, sys, manyfit; resource.setrlimit(resource.RLIMIT_NOFILE, (90, 90));"
        "manyfit.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "more parts than this process may have open" in done.stderr


def test_parts_that_hdf5_would_not_open_are_refused(path, tmp_path):
    part = written(tmp_path, hdf5(X), "part.h5")
    virtual(path, part.name)
    with h5py.File(part), h5py.File(path, "r+") as whole, pytest.raises(ValueError, match="mode"):
        manyfit.share(whole["x"])
    with path.open("rb") as file, h5py.File(file) as whole, pytest.raises(ValueError, match="path"):
        manyfit.share(whole["x"])
    with h5py.File(path, "r+") as whole:
        same(manyfit.share(whole["x"]), X)


def test_values_in_a_raw_file_are_all_there_or_refused(path, tmp_path):
    raw = written(tmp_path, bytes(8) + X.tobytes(), "values.raw")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", X.shape, X.dtype, external=[(raw, 8, h5py.h5f.UNLIMITED)])
    same(manyfit.load(path), X)
    raw.write_bytes(X.tobytes())
    with pytest.raises(ValueError, match=r"values\.raw, which is cut short"):
        manyfit.load(path)
    raw.unlink()
    with pytest.raises(ValueError, match=r"values\.raw, which is missing"):
        manyfit.load(path)


def test_what_a_writer_never_got_to_is_warned_of(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=(8, 4, 3))[:16] = X[:16]
        file.create_dataset("y", (30,), "int8")
    with pytest.warns(UserWarning, match=r"written to 2 of the 4 chunks of '/x' in .*data\.h5"):
        same(manyfit.load(path, "x")[:16], X[:16])
    with pytest.warns(UserWarning, match="written to all of '/y'"):
        manyfit.load(path, "y")


def test_a_damaged_chunk_is_an_error(path):
    path.write_bytes(hdf5(X, compression="gzip"))
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((0, 0, 0), b"not deflate")
    with pytest.raises(ValueError, match=r"data\.h5: it is damaged"):
        manyfit.load(path)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("chunks", [None, (7, 3, 2), (30, 1, 1), (1, 4, 3)])
def test_blocks_cover_a_data_set_once_and_split_no_chunk(path, chunks, transposed):
    with h5py.File(path, "w") as file:
        dataset, seen = file.create_dataset("x", data=X, chunks=chunks), np.zeros(X.shape)
        for block in blocks(dataset, 400, transposed=transposed):
            seen[block] += 1
            assert X[block].nbytes <= 400
            assert not np.any([part.start for part in block] % np.array(chunks or 1))
    assert (seen == 1).all()


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r+"}, {"driver": "core"}], ids=str)
def test_an_open_data_set_is_shared(path, options):
    path.write_bytes(hdf5(X))
    with h5py.File(path, **options) as file:
        dataset = file["x"]
        if file.mode == "r+":
            dataset[0] = -1  # It is not in the file yet.
        x, wanted = manyfit.share(dataset), dataset[()]
        if sys.platform != "win32":  # There, a writer's lock keeps out its own process too.
            same(manyfit.load(path), X if "driver" in options else wanted)
    same(x, wanted)
    assert handle_of(x) is not None
    with pytest.raises(ValueError, match="has been closed"):
        manyfit.share(dataset)


def test_an_open_data_set_is_not_mistaken_for_a_file_of_the_same_name(tmp_path, monkeypatch):
    for folder, array in ("a", X), ("b", -X):
        (tmp_path / folder).mkdir()
        written(tmp_path / folder, hdf5(array))
    monkeypatch.chdir(tmp_path / "a")
    with h5py.File("data.bin") as file:
        os.chdir(tmp_path / "b")
        same(manyfit.share(file["x"]), X)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_another_process_holds_is_read_or_the_lock_is_named(path, mode, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    path.write_bytes(hdf5(X))
    script = "import sys, h5py; f = h5py.File(*sys.argv[1:]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path, mode], **pipes) as holder:
        holder.stdout.readline()
        if mode == "r":
            same(manyfit.load(path), X)
        else:
            with pytest.raises(BlockingIOError, match=r"lock\. Close it .*locking=False.*data\.h5"):
                manyfit.load(path)
            with h5py.File(path, locking=False) as file:
                same(manyfit.share(file["x"]), X)
    same(manyfit.load(path), X)


@pytest.mark.parametrize(
    ("number", "words"),
    [(32015, "Zstandard .*pip install hdf5plugin"), (300, "number 300.*HDF5_PLUGIN_PATH")],
)
def test_a_missing_filter_is_named_with_its_package(path, number, words, monkeypatch):
    if h5py.h5z.filter_avail(number):
        h5py.h5z.unregister_filter(number)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File(path, "w") as file:
        options = {"chunks": X.shape, "compression": number, "allow_unknown_filter": True}
        file.create_dataset("x", X.shape, X.dtype, **options).id.write_direct_chunk((0, 0, 0), b"?")
    with pytest.raises(ValueError, match=rf"data\.h5: '/x' .*plug-in .*{words}"):
        manyfit.load(path)
    with pytest.raises(ValueError, match=rf"whole\.h5: .*plug-in .*{words}"):
        manyfit.load(virtual(path.with_name("whole.h5"), path.name))


def test_installed_plug_ins_need_no_import(path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    path.write_bytes(hdf5(np.ones(1000), **hdf5plugin.LZ4()))
    script = "import sys, manyfit; assert manyfit.load(sys.argv[1]).sum() == 1000"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_matlabs_variables_have_the_shape_and_class_that_matlab_shows(tmp_path):
    pairs = np.array([[(1, 2), (3, -4)]], [("real", "f4"), ("imag", "f4")])
    content = matlab(
        row=("double", np.arange(9.0)[None]),
        mask=("logical", np.array([[1, 0, 0], [0, 1, 1]], "uint8")),
        waves=("single", pairs),
        words=("char", np.array([[*map(ord, "cat")], [*map(ord, "bär")]], "uint16")),
        none=("int32", np.array([0, 3], "uint64"), {"MATLAB_empty": 1}),
        table=("table", np.array([[3707764736, 2, 1]], "uint32")),
        **{"settings/rate": ("double", np.array([[0.5]]))},
    )
    path = written(tmp_path, content)
    same(manyfit.load(path, "row"), np.arange(9.0).reshape(1, 9))
    same(manyfit.load(path, "mask"), np.array([[1, 0, 0], [0, 1, 1]], bool))
    same(manyfit.load(path, "waves"), np.array([[1 + 2j, 3 - 4j]], "complex64"))
    same(manyfit.load(path, "words"), np.array(["cat", "bär"]))
    same(manyfit.load(path, "none"), np.empty((0, 3), "int32"))
    same(manyfit.load(path, "settings/rate"), np.array([[0.5]]))
    with pytest.raises(ValueError, match=r"'table' is of MATLAB's class table.*table2array"):
        manyfit.load(path, "table")
    with pytest.raises(KeyError, match="It holds 'mask', 'none', 'row', 'settings/rate'"):
        manyfit.load(path, "x")
    without_a_number = b"MATLAB 7.3 MAT-file".ljust(128) + content[128:]
    assert manyfit.load(written(tmp_path, without_a_number), "row").shape == (1, 9)


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}], ids=str)
def test_an_older_matlab_file_is_read_or_named_for_what_it_is(path, options, monkeypatch):
    scipy_io = pytest.importorskip("scipy.io")
    scipy_io.savemat(path, {"x": X[0], "z": np.array([[1j]])}, **options)
    same(manyfit.load(path, "x"), X[0])
    same(manyfit.load(path, "z"), np.array([[1j]]))
    with pytest.raises(ValueError, match="cut short"):
        manyfit.load(written(path.parent, path.read_bytes()[:-3]), "z")
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(ValueError, match=r"MATLAB file of version [45].*pip install scipy"):
        manyfit.load(path, "x")


def test_an_older_matlab_file_keeps_its_classes(path):
    pytest.importorskip("scipy.io").savemat(path, {"mask": X[0] > 3, "text": "cat", "s": {"a": 1}})
    same(manyfit.load(path, "mask"), X[0] > 3)
    same(manyfit.load(path, "text"), np.array(["cat"]))
    with pytest.raises(ValueError, match="class struct"):
        manyfit.load(path, "s")


@pytest.mark.filterwarnings("ignore")  # SciPy's, about odd headers.
@pytest.mark.parametrize("compressed", [False, True])
def test_no_damaged_byte_in_an_older_matlab_file_ends_the_process(path, compressed):
    variables = {"x": np.array([[1.0, 2.0]]), "y": np.array([[1j]])}
    pytest.importorskip("scipy.io").savemat(path, variables, do_compression=compressed)
    content, refusals = path.read_bytes(), 0
    for at in range(128, len(content)):
        for bits in 0x08, 0x7F:
            path.write_bytes(content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :])
            try:
                manyfit.load(path, "x", "y")
            except (ValueError, KeyError):
                refusals += 1
    assert refusals > 100
