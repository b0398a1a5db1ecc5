"""A worker's output is routed by the marks in it."""

import ctypes
import os
import sys
import warnings

import pytest

import manyfit
from manyfit.runs import logs
from manyfit.workers import output_marks
from manyfit.workers.output import Printer


def keeping(folder, trials=2):
    for trial in range(trials):
        (folder / str(trial)).mkdir()
    return logs.capturing(folder, lambda trial: folder / str(trial), tells=False)


def talk(key):
    print("before")
    with output_marks.diverting():
        os.write(2, b"noise\n")
        warnings.warn("of an import", stacklevel=1)
        output_marks.address(key)
        for trial in (0, 1, 0):
            with output_marks.attributed_to(trial):
                print(f"python {trial}", end=";", flush=True)
                if sys.platform == "linux":
                    ctypes.CDLL(None).printf(b"c %d;", trial)
    print("after")


def test_each_trial_has_what_was_written_in_its_turns_and_the_screen_the_rest(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would flush C's buffers for us.
    with manyfit.Pool(1, devices="cpu") as pool, keeping(tmp_path) as key:
        pool.apply(talk, [key])
    assert capsys.readouterr() == ("before\nafter\n", "")
    for trial, turns in ((0, 2), (1, 1)):
        wanted = f"python {trial};" + f"c {trial};" * (sys.platform == "linux")
        assert (tmp_path / str(trial) / "output.log").read_text() == wanted * turns
    assert "noise" in (rest := (tmp_path / "manyfit-workers.log").read_text())
    assert "UserWarning: of an import" in rest


def crash(key):
    with output_marks.diverting():
        output_marks.address(key)
        with output_marks.attributed_to(1):
            os.write(2, b"last words")
            os._exit(3)


def test_last_words_are_in_the_log_and_in_the_error_without_marks(tmp_path):
    with (
        manyfit.Pool(1, devices="cpu") as pool,
        keeping(tmp_path) as key,
        pytest.raises(manyfit.WorkerDied, match=r"was:\n    last words$"),
    ):
        pool.apply(crash, [key])
    assert (tmp_path / "1" / "output.log").read_text() == "last words\n"


def mark(*fields):
    return b"\0manyfit%s\0\n" % str(list(fields)).replace("'", '"').encode()


def test_a_stream_may_be_cut_anywhere_and_what_only_looks_like_a_mark_stays(tmp_path, capsys):
    printer, odd = Printer(), b"\xff\0manyfit[what]\0\n" + mark("trial", 5, "..")
    with keeping(tmp_path) as key:
        for byte in mark("begin") + mark("trial", key, 0) + odd + mark("end") + b"shown\n":
            printer.feed("stdout", bytes([byte]))
    assert (tmp_path / "0" / "output.log").read_bytes() == odd
    assert capsys.readouterr().out == "shown\n"


def test_a_log_that_cannot_be_written_stops_nothing_and_warnings_do_not_flood(tmp_path, capsys):
    printer = Printer()
    with keeping(tmp_path, trials=0) as key:
        printer.feed("stderr", mark("begin") + mark("trial", key, 0) + b"lost\n")
        for number in range(100):
            printer.feed("stderr", mark("warning", f"Odd: {number}", "a.py:1") * 2)
    *shown, last = capsys.readouterr().err.splitlines()
    assert shown == [f"a.py:1: Odd: {number} (first in trial 0)" for number in range(20)]
    assert last.startswith("Further warnings")
