"""A spool gives back what it was given, from a disk or from memory, and leaves nothing behind."""

import errno
import pickle
import shutil
import tracemalloc
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from manyfit.runs import checkpoint, files, spool
from manyfit.runs.spool import PIECE_BYTES, Spool
from manyfit.training.spec.pieces import Assembler, send_in_pieces

CONTENT = np.random.default_rng(0).bytes(2 * PIECE_BYTES + 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(spool, "_folder", lambda: str(folder))
    monkeypatch.setattr(spool, "_FREE_BYTES", 0)
    return folder


def filled():
    view = memoryview(CONTENT)
    return Spool([view[:3], b"", view[3 : PIECE_BYTES + 9], view[PIECE_BYTES + 9 :]])


def open_files():
    process = psutil.Process()
    return process.num_handles() if psutil.WINDOWS else process.num_fds()


def test_a_large_spool_takes_no_memory_and_its_file_goes_with_it(folder):
    Spool([CONTENT])
    before = open_files()
    tracemalloc.start()
    large = filled()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert b"".join(large) == b"".join(pickle.loads(pickle.dumps(large))) == CONTENT
    large.read_into(part := bytearray(20), PIECE_BYTES - 10)
    assert part == CONTENT[PIECE_BYTES - 10 :][:20]
    with pytest.raises(ValueError, match="hold no 20"):
        large.read_into(part, len(CONTENT) - 19)
    assert psutil.WINDOWS or not list(folder.iterdir())
    del large
    assert open_files() <= before
    assert not list(folder.iterdir())


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_disk_that_fills_up_loses_no_byte_and_gets_its_room_back(writes, monkeypatch):
    stock, left, before = spool._write, iter(range(writes)), open_files()

    def write(file, view):
        if next(left, None) is None:
            stock(file, view[:2])
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(file, view)

    monkeypatch.setattr(spool, "_write", write)
    large = filled()
    assert b"".join(large) == CONTENT
    assert open_files() <= before


@pytest.mark.parametrize("lacking", ["room", "descriptors", "folder"])
def test_it_stays_in_memory_for_lack_of(lacking, folder, monkeypatch):
    if lacking == "room":
        monkeypatch.setattr(spool, "_FREE_BYTES", 2 * shutil.disk_usage(folder).total)
    elif lacking == "descriptors":
        monkeypatch.setattr(spool, "_MOST_FILES", 0)
    else:
        folder.rmdir()
    before, large = open_files(), filled()
    assert open_files() <= before
    assert b"".join(large) == CONTENT


def test_damage_at_the_end_of_a_large_checkpoint_is_noticed(tmp_path):
    checkpoint.write(path := tmp_path / "checkpoint.zip", {}, b"{}", filled())
    assert b"".join(checkpoint.read_state(path)[1]) == CONTENT
    path.write_bytes(path.read_bytes().replace(CONTENT[-16:], bytes(16)))
    with pytest.raises(files.Damaged):
        checkpoint.read_state(path)


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


def test_a_message_arrives_whole_after_its_pieces_whatever_comes_between():
    sent, assembler = [], Assembler()
    message = Pair(filled(), Pair(Spool([b"small"]), Spool([CONTENT[1:]])))
    send_in_pieces(message, lambda part: sent.append(pickle.dumps(part)))
    assert max(map(len, sent)) < PIECE_BYTES + 1000
    sent.insert(1, pickle.dumps("between"))
    between, got = (whole for part in sent for whole in assembler.take(pickle.loads(part)))
    assert between == "between"
    spools = got.first, got.second.first, got.second.second
    assert [*map(b"".join, spools)] == [CONTENT, b"small", CONTENT[1:]]
