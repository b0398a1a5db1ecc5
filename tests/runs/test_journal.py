"""The journal of a run, and what a reader makes of it."""

import itertools
import math
import os
import subprocess
import sys
import time

import pytest

from manyfit.runs import Trial, journal
from manyfit.runs.progress import (
    EpochEnded,
    TrialEnded,
    TrialPostponed,
    TrialsAdded,
    TrialStarted,
    WorkerStarted,
)

WRITER = """
import pathlib, sys
from manyfit.runs import journal, progress
with journal.recording(pathlib.Path(sys.argv[1])) as note:
    note(progress.TrialStarted("a", "cpu", 3))
    print(flush=True)
    sys.stdin.read()
"""


def ended(name):
    return TrialEnded(
        Trial(name=name, params={}, status="completed", seed=0, repeat=0, directory=None)
    )


def outcomes(call):
    return [(span.trial, span.outcome) for span in call.spans]


def test_a_second_call_goes_on_after_a_cut_line(tmp_path):
    def first_call():
        with journal.recording(tmp_path) as note:
            note(TrialsAdded({"a": 3, "b": 3}, []))
            note(WorkerStarted(0, "gpu:0", 1e6))
            note(TrialStarted("a", "gpu:0", 3))
            note(TrialPostponed("a", "ran out of memory"))
            note(TrialStarted("b", "gpu:0", 3))
            for epoch in (1, 2, 3):
                note(EpochEnded("b", epoch, {"loss": float(epoch)}))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first_call()
    with open(tmp_path / journal.FILE, "ab") as file:
        file.write(b'[]\n\0\xff\n{"event":"epoch","ti')
    with journal.recording(tmp_path) as note:
        note(TrialsAdded({"a": 3, "b": 3}, []))
        note(TrialStarted("a", "gpu:1", 3))
        note(ended("a"))
        note(TrialStarted("b", "gpu:1", 3))
        note(EpochEnded("b", 2, {"loss": math.inf}))
        read = journal.read(tmp_path)

    first, second = read.calls
    assert (first.state, first.error, read.state) == ("interrupted", "KeyboardInterrupt", "running")
    assert outcomes(first) == [(None, "ready"), ("a", "postponed"), ("b", "cut")]
    assert outcomes(second) == [("a", "completed"), ("b", "running")]
    assert all(c.start <= s.start <= s.end <= c.end for c in read.calls for s in c.spans)
    assert (second.ended, second.trials) == (1, 2)
    assert {name: trial.logs for name, trial in read.unfinished.items()} == {
        "b": {1: {"loss": 1.0}, 2: {"loss": math.inf}}
    }
    assert journal.read(tmp_path).state == "ended"


def test_a_trial_leaves_its_worker_when_the_next_is_given_to_it(tmp_path):
    with journal.recording(tmp_path, clock=itertools.count().__next__) as note:
        note(TrialStarted("a", "cpu", 1))
        note(TrialStarted("beside", "cpu", 1))
        note(EpochEnded("beside", 1, {}))
        note(ended("beside"))
        note(TrialStarted("next", "cpu", 1))
        note(ended("a"))
        note(ended("next"))
    spans = journal.read(tmp_path).calls[0].spans
    assert [(span.start, span.end) for span in spans] == [(1, 5), (2, 4), (5, 7)]


def test_a_killed_run_is_told_from_a_live_one(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert journal.read(tmp_path).state == "running"
        writer.kill()
    assert journal.read(tmp_path).state == "killed"


def test_a_call_that_is_refused_leaves_the_run_as_it_was(tmp_path):
    with journal.recording(tmp_path) as note:
        note(TrialsAdded({"a": 3}, []))
    before = journal.read(tmp_path)
    with pytest.raises(ValueError, match="changed"), journal.recording(tmp_path):
        raise ValueError("The data has changed.")
    assert journal.read(tmp_path) == before


def test_a_run_on_another_host_lives_while_it_touches_its_journal(tmp_path):
    path = tmp_path / journal.FILE
    path.write_text('{"event":"call","time":1,"host":"elsewhere","pid":1}\n')
    assert journal.read(tmp_path).state == "running"
    os.utime(path, (0, 0))
    assert journal.read(tmp_path).state == "killed"

    with journal.recording(tmp_path, touch_every=0.01):
        os.utime(path, (0, 0))
        while journal.read(tmp_path).state != "running":
            time.sleep(0.01)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_journal_that_cannot_be_written_ends_no_run(tmp_path):
    (tmp_path / journal.FILE).symlink_to("/dev/full")
    for directory in (tmp_path, tmp_path / "gone"):
        with journal.recording(directory) as note:
            note(ended("a"))
    assert journal.read(tmp_path / "gone").calls == []
