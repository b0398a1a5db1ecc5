"""A pipeline's batches travel in chunks, which a reader on the same host maps."""

import collections
import contextlib
import itertools
import subprocess
import sys
import threading

import cloudpickle
import numpy as np
import psutil
import pytest

from leaks import eventually, nothing_left_behind
from manyfit.data import ALIGNMENT, Locator, Segment
from manyfit.training.batches.chunks import form_of
from manyfit.training.batches.pipeline import BatchReader, PassRequest
from manyfit.training.batches.pipeline.server import Pipeline
from manyfit.training.batches.pipeline.sources import OneShot, Source, TensorFlowDataset
from manyfit.training.batches.pipeline.store import SEGMENTS, Limits
from manyfit.training.spec import nest

#: No chunk is cut short, however busy the machine is.
PATIENT = Limits(patience=100)
maps = pytest.mark.skipif(sys.platform == "darwin", reason="there the bytes are sent")


@pytest.fixture
def start():
    with nothing_left_behind(), contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Pipeline(*arguments)))


def batch(number, rows=3, width=5):
    return np.full((rows, width), number, "float32"), np.full(rows, number, "int16")


def chunks_of(client, **request):
    return BatchReader(client).chunks(PassRequest(**request))


def numbers(chunks):
    return [int(x[-1, -1]) for chunk in chunks for x, _ in chunk.batches()]


def in_another_process(function, *arguments):
    program = "import pickle, sys; f, a = pickle.load(sys.stdin.buffer); print(repr(f(*a)))"
    sent = cloudpickle.dumps((function, arguments))
    return subprocess.check_output([sys.executable, "-c", program], input=sent).decode().strip()


def test_a_chunk_holds_as_many_batches_of_one_form_as_fit(start):
    batches = [*map(batch, range(130)), batch(0, rows=2), *[batch(0, 1, 2**18 - 2)] * 5]
    chunks = list(chunks_of(start(Source(batches), PATIENT).client))
    assert [chunk.count for chunk in chunks] == [64, 64, 2, 1, 4, 1]
    assert numbers(chunks)[:130] == list(range(130))
    assert [chunk.form for chunk in chunks] == [form_of(chunk.batch(0)) for chunk in chunks]


@maps
@pytest.mark.parametrize("memory", [2**28, 2**17], ids=["memory", "disk"])
def test_another_process_maps_aligned_leaves_of_full_length(start, memory):
    def look(client):
        chunks = list(BatchReader(client).chunks(PassRequest()))
        leaves = [leaf for chunk in chunks for leaf in chunk.leaves]
        traits = {(len(a), a.ctypes.data % ALIGNMENT, a.flags.writeable) for a in leaves}
        return traits, sum(int(x[0, 0]) for chunk in chunks for x, _ in chunk.batches())

    pipeline = start(Source([batch(n % 100) for n in range(4100)]), Limits(memory), 2)
    assert in_another_process(look, pipeline.client) == repr(({(64, 0, False)}, 41 * 4950))
    assert bool(pipeline.passes.store.disk) == (memory == 2**17)


def test_a_reader_that_may_not_map_them_gets_the_bytes(start, monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(Locator, "open", refuse)
    chunks = list(chunks_of(start(Source([*map(batch, range(100))]), Limits(2**12), 2).client))
    assert numbers(chunks) == list(range(100))
    assert {leaf.ctypes.data % ALIGNMENT for chunk in chunks for leaf in chunk.leaves} == {0}


def test_a_locator_does_not_lead_to_whatever_has_taken_its_segments_place():
    gone = Locator.of(Segment.for_writing(100))
    successor = Segment.for_writing(100)
    with pytest.raises(OSError):  # noqa: PT011  Each system has its own words.
        gone.open()
    assert Locator.of(successor).open() is successor


def test_chunks_outlive_their_pipeline():
    with nothing_left_behind():
        with contextlib.closing(Pipeline(OneShot(map(batch, range(120))), Limits(2**11))) as one:
            chunks = list(chunks_of(one.client))
        assert numbers(chunks) == list(range(120))
        del chunks


@pytest.mark.parametrize("trials", [1, 2])
def test_a_long_stream_takes_bounded_room_and_few_descriptors(start, trials):
    limits = Limits(memory=2**20, disk=2**22)
    endless = (batch(n % 100, 10, 250) for n in itertools.count())
    pipeline, before = start(Source(endless), limits, trials), Segment.count()
    process, store = psutil.Process(), pipeline.passes.store
    files = getattr(process, "num_fds", int)
    most_files = files() + 2 * SEGMENTS + 20
    for _ in itertools.islice(chunks_of(pipeline.client), 500):
        assert store.memory < 1.5 * limits.memory
        assert store.disk <= limits.disk * (trials - 1)
        assert Segment.count() - before < 2 * SEGMENTS + 8
        assert files() < most_files


@pytest.mark.parametrize("count", [1, 3, 70])
def test_the_batches_before_a_data_set_blocks_reach_every_reader(start, count):
    gate = threading.Event()

    def blocking():
        yield from map(batch, range(count))
        gate.wait()
        yield batch(count)

    client = start(OneShot(blocking()), Limits(patience=0.01)).client
    try:
        passes = [BatchReader(client).read(PassRequest()) for _ in range(2)]
        for each in passes:
            assert [y[0] for _, y in itertools.islice(each, count)] == list(range(count))
    finally:
        gate.set()
    assert [[y[0] for _, y in each] for each in passes] == [[count]] * 2


def test_a_peek_makes_only_what_it_reads_and_the_pass_goes_on_from_there(start):
    made = []
    client = start(OneShot(made.append(n) or batch(n) for n in range(100)), PATIENT).client
    reader = BatchReader(client)
    with contextlib.closing(reader.read(PassRequest(), is_peek=True)) as peek:
        assert len(list(itertools.islice(peek, 2))) == 2
        assert not eventually(lambda: len(made) > 2, within=0.1)
    assert numbers(reader.chunks(PassRequest())) == list(range(100))


def test_an_abandoned_pass_ends_in_the_middle_of_a_chunk(start):
    reader = BatchReader(start(Source([*map(batch, range(100))])).client)
    batches = reader.read(PassRequest())
    next(batches)
    reader.end_passes()
    assert list(batches) == []


def test_batches_of_every_kind_come_back_as_they_were_and_writable(start):
    pair = collections.namedtuple("Pair", "x y")
    one = np.arange(6.0).reshape(2, 3)
    kinds = [
        one,
        one.T,
        (one,),
        [one],
        pair(one, one),
        ({"a": one, "b": one + 1}, None, np.array(3)),
        ({"b": one, "a": one + 1}, None, np.array(3)),
        ((one, one), one),
        (one, (one, one)),
        (one[:0], one > 2),
        (np.array(["a", "bc"]), np.array([b"d", b"efg"], object), one),
        (np.array(b"text", object),),
    ]
    batches = [each for each in kinds for _ in range(2)]
    client = start(Source(batches), PATIENT).client
    assert [chunk.count for chunk in chunks_of(client)] == [2] * len(kinds)
    got = list(BatchReader(client).read(PassRequest()))
    assert list(map(repr, got)) == list(map(repr, batches))
    assert all(leaf.flags.writeable for leaf in nest.leaves(got))


def test_lists_and_foreign_byte_orders_become_plain_arrays(start):
    client = start(Source([(np.arange(2, dtype=">i4"), [0.5, 1.5])])).client
    ((x, y),) = BatchReader(client).read(PassRequest())
    assert (x.dtype, x.tolist(), y.tolist()) == (np.dtype("=i4"), [0, 1], [0.5, 1.5])


def test_long_texts_make_short_chunks(start):
    batches = [(np.array([bytes(2**20)], object),)] * 9
    chunks = list(chunks_of(start(Source(batches), PATIENT).client))
    assert [chunk.count for chunk in chunks] == [4, 4, 1]


def test_a_sparse_batch_is_a_chunk_of_its_own(start):
    sparse = pytest.importorskip("scipy.sparse").eye(3, format="csr")
    batches = [batch(0), (sparse, np.ones(3)), (2 * sparse, np.ones(3)), batch(1), batch(2)]
    chunks = list(chunks_of(start(Source(batches), PATIENT).client))
    assert [(chunk.count, bool(chunk.form)) for chunk in chunks] == [(1, 1), (1, 0), (1, 0), (2, 1)]
    assert [chunk.batch(0)[0].sum() for chunk in chunks[1:3]] == [3, 6]


@pytest.mark.old_stack
def test_a_tf_dataset_gives_what_iterating_over_it_gives():
    import tensorflow as tf

    columns = {"z": np.arange(5.0), "a": (np.arange(5), list("abcde"))}
    dense = tf.data.Dataset.from_tensor_slices((columns, np.arange(5) > 2)).batch(2)
    others = dense.map(lambda x, y: (tf.RaggedTensor.from_tensor(x["z"][None]), None))
    for dataset in dense, dense.map(lambda x, y: y), others:
        assert repr(list(TensorFlowDataset(dataset).batches(PassRequest()))) == repr(list(dataset))
