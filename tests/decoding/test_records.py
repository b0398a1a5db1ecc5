"""`manyfit.tfrecords` against `tf.data.TFRecordDataset`, and on damaged files."""

import collections
import contextlib
import gzip
import os
import re
import tracemalloc
import zlib
from typing import Any

import numpy as np
import pytest

import manyfit
from manyfit.data import handle_of
from manyfit.decoding import framing, pictures, records

tf = pytest.importorskip("tensorflow")

Pair = collections.namedtuple("Pair", "number half")


def example(number, width=4):
    image = np.random.default_rng(number).integers(256, size=(3, width, 3), dtype="uint8")
    example = tf.train.Example()
    example.features.feature["png"].bytes_list.value.append(tf.io.encode_png(image).numpy())
    example.features.feature["number"].int64_list.value.append(number)
    return example.SerializeToString()


FEATURES = {
    "png": tf.io.FixedLenFeature([], tf.string),
    "number": tf.io.FixedLenFeature([], tf.int64),
}


def parse(record):
    features = tf.io.parse_single_example(record, FEATURES)
    return tf.io.decode_png(features["png"], 3), features["number"]


def write(path, contents, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in contents:
            writer.write(record)
    return path


@pytest.fixture(scope="module")
def _warm_pool():
    with manyfit.Pool(1, devices="cpu") as pool:
        yield pool


@pytest.fixture
def warm(_warm_pool, monkeypatch):
    """Use one worker for many calls, since each new one takes seconds to import TensorFlow."""
    monkeypatch.setattr(records, "Pool", lambda *_, **__: contextlib.nullcontext(_warm_pool))


@pytest.mark.old_stack
@pytest.mark.soak
def test_rows_are_those_of_tensorflow_whatever_the_compression(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "Pool", lambda _, **options: manyfit.Pool(2, **options))
    shards = [
        ("a.tfrecord", range(3), "GZIP"),
        ("b.tfrecord", [], ""),
        ("c.gz", range(3, 1100), ""),
        ("d.tfrecord", range(1100, 1102), "ZLIB"),
        ("[e].tfrecord", [1102], ""),
    ]
    wanted = []
    for name, numbers, compression in shards:
        path = write(tmp_path / name, map(example, numbers), compression)
        wanted += tf.data.TFRecordDataset(str(path), compression).map(parse).as_numpy_iterator()
    x, y = manyfit.tfrecords([tmp_path / "[a-d].*", tmp_path / "[e].tfrecord"], parse)
    assert (x.dtype, y.dtype, y.tolist()) == ("uint8", "int64", list(range(1103)))
    np.testing.assert_array_equal(x, [image for image, _ in wanted])
    assert None not in (handle_of(x), handle_of(y))


@pytest.mark.usefixtures("warm")
def test_the_result_is_nested_as_parse_nests_it(tmp_path):
    for name, numbers in [("a", [b"1", b"2"]), ("b", [b"3"])]:
        path = write(tmp_path / name, numbers)
    path.write_bytes(gzip.compress(path.read_bytes()[:5]) + gzip.compress(path.read_bytes()[5:]))

    def nested(record):
        number = tf.strings.to_number(record, tf.int32)
        half = tf.cast(number, tf.float16) / 2 if number > 1 else tf.constant(0, tf.float16)
        return {"text": record, "pair": Pair(number, half), "none": tf.zeros([0])}, number > 2

    x, y = manyfit.tfrecords(tmp_path / "*", nested)
    assert x["text"].tolist() == [b"1", b"2", b"3"]
    assert (x["pair"].number.tolist(), x["pair"].half.tolist()) == ([1, 2, 3], [0, 1, 1.5])
    assert (x["none"].shape, y.tolist()) == ((3, 0), [False, False, True])
    assert manyfit.tfrecords(str(path), lambda r: tf.strings.length(r)).tolist() == [1]


@pytest.mark.usefixtures("warm")
def test_autograph_converts_functions_whose_annotations_name_what_did_not_travel(tmp_path):
    def at_most_two(number: Any) -> Any:
        return number if number < 2 else 2

    def annotated(record: Any) -> Any:
        return at_most_two(tf.strings.length(record))

    assert manyfit.tfrecords(write(tmp_path / "a", [b"1", b"333"]), annotated).tolist() == [1, 2]


@pytest.mark.usefixtures("warm")
def test_hundreds_of_features_lie_aligned_in_one_segment(tmp_path):
    def wide(record):
        return (tf.strings.length(record) > 1, tf.strings.to_number(record, tf.float64)) * 300

    arrays = manyfit.tfrecords(write(tmp_path / "a", [b"1", b"22", b"3"]), wide)
    assert [array.tolist() for array in arrays] == [[False, True, False], [1, 22, 3]] * 300
    assert len({handle_of(array).segment for array in arrays}) == 1
    assert {array.ctypes.data % 64 for array in arrays} == {0}


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("index", [0, 5])
def test_a_bad_record_is_named_with_its_file_and_number(tmp_path, index):
    good = [example(number) for number in range(8)]
    # So many that the bad file shares a task with others.
    paths = [write(tmp_path / f"{number}", good) for number in range(8)]
    bad = paths[1 if index else 0]
    where = re.escape(f"record {index} (counting from 0) of {bad}")

    data = bytearray(bad.read_bytes())
    data[data.index(good[index]) + 40] ^= 1
    for packed in (data, gzip.compress(data)):
        bad.write_bytes(packed)
        with pytest.raises(ValueError, match=f"{where}: its data does not match its checksum"):
            manyfit.tfrecords(paths, parse)

    write(bad, [*good[:index], b"", *good[index:]])
    with pytest.raises(ValueError, match=f"(?s)`parse` failed on {where}: .*required"):
        manyfit.tfrecords(paths, parse)


@pytest.mark.usefixtures("warm")
def test_records_of_other_shapes_are_refused_even_where_they_would_broadcast(tmp_path):
    wide, narrow = example(0), example(1, width=1)
    for contents, where in [
        ([[wide, wide, narrow]], r"record 2 .*0,"),
        ([[wide], [narrow]], r"record 0 .*1,"),
    ]:
        paths = [write(tmp_path / f"{n}", part) for n, part in enumerate(contents)]
        with pytest.raises(ValueError, match=rf"\(3, 1, 3\).* for {where} .*resize or pad"):
            manyfit.tfrecords(paths, parse)


@pytest.mark.usefixtures("warm")
def test_a_parse_that_cannot_serve_is_explained(tmp_path):
    path = write(tmp_path / "a", [example(0)])
    sparse = {"number": tf.io.VarLenFeature(tf.int64)}
    with pytest.raises(TypeError, match=r"returns a SparseTensor.*to_dense"):
        manyfit.tfrecords(path, lambda record: tf.io.parse_single_example(record, sparse))
    with pytest.raises(TypeError, match="returns None"):
        manyfit.tfrecords(path, lambda record: None)
    with pytest.raises(KeyError, match="label"):
        manyfit.tfrecords(path, lambda record: tf.io.parse_single_example(record, sparse)["label"])
    with pytest.warns(UserWarning, match="every epoch sees the same draw"):
        manyfit.tfrecords(path, lambda record: tf.image.random_flip_left_right(parse(record)[0]))


@pytest.mark.usefixtures("warm")
def test_a_file_that_changes_meanwhile_gives_no_rows_of_zeros(tmp_path, monkeypatch):
    path, allocate = write(tmp_path / "a", [b"1", b"2"]), records.allocate
    monkeypatch.setattr(
        records, "allocate", lambda *given: write(path, [b"1"]) and allocate(*given)
    )
    with pytest.raises(ValueError, match="still writing"):
        manyfit.tfrecords(path, lambda record: tf.strings.length(record))


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        (["cut", "*.tfrec"], FileNotFoundError, r"No file matches .*\*\.tfrec"),
        (".", IsADirectoryError, "Pass a pattern"),
        ([], ValueError, "is empty"),
        ("empty", ValueError, "no record in empty"),
        ("info.json", ValueError, r"info\.json is no TFRecord file"),
        ("cut", ValueError, r"record 2 \(counting from 0\) of cut: the file is cut short"),
    ],
)
def test_wrong_files_are_named(tmp_path, monkeypatch, paths, error, message):
    monkeypatch.chdir(tmp_path)
    cut = write(tmp_path / "cut", [b"record"] * 3)
    cut.write_bytes(cut.read_bytes()[:-6])
    write(tmp_path / "empty", [])
    (tmp_path / "info.json").write_text('{"records": 3}')
    with pytest.raises(error, match=message):
        manyfit.tfrecords(paths, parse)


@pytest.mark.parametrize("module", [pictures, records], ids=["images", "tfrecords"])
def test_decoding_takes_no_gpu(tmp_path, monkeypatch, machine, module):
    machine("tt")

    def asking(*arguments, **options):
        with manyfit.Pool(*arguments, **options) as pool:
            raise InterruptedError(pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"]))

    monkeypatch.setattr(module, "Pool", asking)
    paths = [write(tmp_path / "a", [])]
    with pytest.raises(InterruptedError, match=r"^-1$"):
        manyfit.tfrecords(paths, parse) if module is records else manyfit.images(paths, size=1)


def test_a_record_whose_length_looks_like_compression_is_plain(tmp_path):
    for length in (0x088B1F, 0x9C78):
        path = str(write(tmp_path / "a", [bytes(length), b""]))
        assert framing.scan(path) == (path, "", 2)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_a_length_that_a_header_merely_claims_is_not_allocated(tmp_path, pack):
    for length in (2**30, 2**64 - 1):
        header = length.to_bytes(8, "little") + framing.checksum_of(length).to_bytes(4, "little")
        (path := tmp_path / "a").write_bytes(pack(header + bytes(2**23)))
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match=r"record 0 .* cut short"):
                framing.scan(str(path))
            assert tracemalloc.get_traced_memory()[1] < 2**21
        finally:
            tracemalloc.stop()


def mutations(data, generator, count):
    for _ in range(count):
        start, end = sorted(generator.integers(len(data), size=2))
        noise = generator.bytes(generator.integers(1, 9))
        flipped = bytes([data[start] ^ 1 << generator.integers(8)])
        yield data[:start] + flipped + data[start + 1 :]
        yield data[:start] + noise + data[start + len(noise) :]
        yield data[:start] + noise + data[start:]
        yield data[:start] + data[end + 1 :]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_fuzzed_files_give_the_records_that_were_written_or_an_error(tmp_path, compression):
    generator = np.random.default_rng(0)
    written = [generator.bytes(length) for length in (0, 1, 30, 200, 7)]
    path = write(tmp_path / "a", written, compression)
    data, ends = path.read_bytes(), np.cumsum([0] + [16 + len(record) for record in written])

    def records_in(data):
        path.write_bytes(data)
        try:
            return framing.scan(str(path)).records
        except ValueError as error:
            assert str(path) in str(error)  # noqa: PT017
            return None

    # Only a plain file that ends between two records cannot be told from a shorter one.
    passed = {end: count for end in range(1, len(data) + 1) if (count := records_in(data[:end]))}
    wanted = {len(data): 5} if compression else {end: n for n, end in enumerate(ends) if n}
    assert passed == wanted

    for changed in mutations(data, generator, 100):
        if count := records_in(changed):  # Then it is TensorFlow's turn.
            with contextlib.suppress(tf.errors.DataLossError):
                found = list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())
                assert len(found) == count
                assert set(found) <= set(written)
