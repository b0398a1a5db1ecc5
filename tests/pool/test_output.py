"""What workers print reaches the caller: whole, in time, and without blocking anything."""

import contextlib
import functools
import io
import os
import re
import subprocess
import sys
import time
from collections import Counter

import pool_tasks as tasks
import pytest

import manyfit
from leaks import eventually
from manyfit.workers.output import Printer


def test_a_tasks_output_comes_before_its_result_on_the_callers_current_streams(lone, capsys):
    def speak(n):
        print("out", n)
        print("érr", n, file=sys.stderr)

    for n in range(50):
        lone.apply(speak, [n])
        assert capsys.readouterr() == (f"out {n}\n", f"érr {n}\n")
    with contextlib.redirect_stdout(io.StringIO()) as elsewhere:
        lone.apply(print, ["redirected"])
    assert elsewhere.getvalue() == "redirected\n"


def test_output_of_native_code_and_of_children_is_forwarded(lone, capsys):
    lone.apply(os.write, [1, b"native\n"])
    lone.apply(subprocess.call, [[sys.executable, "-c", "print('child')"]])
    assert capsys.readouterr().out == "native\nchild\n"


def test_a_progress_bar_shows_while_the_task_runs(lone, tmp_path):
    def train():
        print("\r1/3\r2/3", end="", flush=True)
        tasks.wait_for(tmp_path / "go")

    with contextlib.redirect_stdout(io.StringIO()) as screen:
        result = lone.apply_async(train)
        assert eventually(lambda: "1/3" in screen.getvalue())
        (tmp_path / "go").touch()
        result.get()
    assert screen.getvalue() == "\r1/3\r2/3\n"


def test_lines_of_different_tasks_are_not_mixed(pool, capsys):
    def stutter(letter):
        for _ in range(20):
            for _ in range(5):
                print(letter, end="", flush=True)
                time.sleep(0.001)
            print()
        print(letter * 5, end="")

    pool.map(stutter, "abcd")
    assert Counter(capsys.readouterr().out.splitlines()) == {x * 5: 21 for x in "abcd"}


def test_a_hundred_megabytes_arrive_whole(pool, capsys):
    def flood(letter):
        for _ in range(250):
            print(letter * 200_000)

    pool.map(flood, "ab")
    lines = Counter(capsys.readouterr().out.splitlines())
    assert sorted((line[0], line.count(line[0]), n) for line, n in lines.items()) == [
        ("a", 200_000, 250),
        ("b", 200_000, 250),
    ]


def test_bytes_that_are_not_utf8_are_shown_escaped(lone, capsys):
    lone.apply(os.write, [1, b"caf\xe9\n"])
    assert capsys.readouterr().out == "caf\\xe9\n"


def test_text_that_the_callers_stream_cannot_encode_is_shown_escaped(lone):
    narrow = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    with contextlib.redirect_stdout(narrow):
        lone.apply(print, ["━ 1/3"])
    assert narrow.buffer.getvalue() == b"\\u2501 1/3\n"


def test_a_caller_without_streams_blocks_no_worker(lone):
    with contextlib.redirect_stdout(None):
        assert lone.apply(lambda: print("x" * 2**22) or "done") == "done"


def test_what_a_worker_printed_before_it_died_is_not_lost(lone, capsys):
    with pytest.raises(manyfit.WorkerDied):
        lone.apply(lambda: print("last line") or os._exit(1))
    assert capsys.readouterr().out == "last line\n"


def test_standard_input_is_empty_as_in_multiprocessing(lone):
    assert lone.apply(lambda: sys.stdin.read()) == ""
    with pytest.raises(EOFError):
        lone.apply(input)


def test_a_task_that_closes_its_streams_harms_no_later_task(lone, capsys):
    lone.apply(lambda: sys.stdout.close())
    lone.apply(print, ["still here"])
    assert capsys.readouterr().out == "still here\n"


def test_a_line_goes_above_another_workers_bar_and_one_bar_is_drawn_at_a_time(capsys):
    one, other = Printer(), Printer()
    one.feed("stdout", b"\r\x1b[1m1/3\x1b[0m long\b\b\r")
    other.feed("stdout", b"\r1/9\r")
    other.feed("stdout", b"9/9\n")
    one.feed("stdout", b"3/3 long\r")
    other.feed("stdout", b"\r1/5\r")
    one.finish_lines()
    other.finish_lines()
    terminal = []
    for line in re.sub(r"\x1b\[\dm|\x08", "", capsys.readouterr().out).split("\n"):
        frames = line.split("\r")
        terminal.append(functools.reduce(lambda old, new: new + old[len(new) :], frames).rstrip())
    assert terminal == ["9/9", "3/3 long", "1/5", ""]


@pytest.mark.parametrize("has_imported_it", [False, True])
def test_tensorflows_banner_shows_once_in_all(has_imported_it, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", sys)
    if not has_imported_it:
        monkeypatch.delitem(sys.modules, "tensorflow")
    for n in range(3):
        banner = f"I0000 00:00:17.{n}  {n} port.cc:153] oneDNN {has_imported_it}\n"
        Printer().feed("stderr", f"{banner}I0000 00:00:17.1  1 transport.cc:1] news\n".encode())
    errors = capsys.readouterr().err
    assert (errors.count("oneDNN"), errors.count("news")) == (not has_imported_it, 3)
