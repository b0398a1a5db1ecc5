"""The journal: a line of JSON for each event, to which every call on a directory appends.

Only `manyfit show` and the report read it. Nothing of a run depends on it, so an event that cannot
be written is dropped, and a line that cannot be read is skipped.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from manyfit.runs import progress
from manyfit.runs.encoding import decode_object, encode
from manyfit.system.process.exit import is_running

FILE = "manyfit-journal.jsonl"
# A reader on another host cannot see the process, and trying the lock could make a `fit` that
# starts just then fail. So a run shows that it lives by touching the file.
_SECONDS_BETWEEN_TOUCHES = 10.0
_LONGEST_SILENCE = 120.0  # NFS caches a file's times for up to a minute.

CallState = Literal["running", "ended", "interrupted", "killed"]


@contextlib.contextmanager
def recording(
    directory: Path,
    *,
    clock: Callable[[], float] = time.time,
    touch_every: float = _SECONDS_BETWEEN_TOUCHES,
) -> Iterator[Callable[[progress.Progress], None]]:
    """Yield a function that appends events to the journal. Hold the directory's lock for this."""
    with contextlib.closing(_Writer(directory / FILE, clock, touch_every)) as writer:
        writer.write("call", host=platform.node(), pid=os.getpid())
        try:
            yield writer.note
        except BaseException as error:
            writer.write("return", error=type(error).__name__)
            raise
        writer.write("return", error=None)


class _Writer:
    def __init__(self, path: Path, clock: Callable[[], float], touch_every: float) -> None:
        self._path, self._clock, self._touch_every = path, clock, touch_every
        self._file = None
        with contextlib.suppress(OSError):
            self._file = path.open("ab", buffering=0)
        #: Whether the file may end in the middle of a line.
        self._is_cut = bool(self._file and self._file.tell())
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._touch, name="manyfit-journal", daemon=True)
        self._heartbeat.start()

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.join()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def note(self, event: progress.Progress) -> None:
        match event:
            case progress.TrialsAdded():
                self.write("added", due=len(event.epochs), kept=len(event.kept))
            case progress.WorkerStarted(worker, device, seconds):
                self.write("worker", worker=worker, device=device, seconds=seconds)
            case progress.TimeSpent(worker, seconds):
                self.write("spent", worker=worker, seconds=dict(seconds))
            case progress.TrialStarted(name, device, epochs, worker):
                self.write("started", trial=name, device=device, worker=worker, epochs=epochs)
            case progress.EpochEnded(name, epoch, logs):
                self.write("epoch", trial=name, epoch=epoch, logs=logs)
            case progress.TrialRested(name):
                self.write("left", trial=name, outcome="rested")
            case progress.TrialPostponed(name, reason):
                self.write("left", trial=name, outcome="postponed", reason=reason)
            case progress.TrialEnded(trial):
                self.write("ended", trial=trial.name, outcome=trial.status)

    def write(self, event: str, **fields: Any) -> None:
        if self._file is None:
            return
        record = encode({"event": event, "time": round(self._clock(), 3), **fields})
        line = b"\n" * self._is_cut + json.dumps(record, separators=(",", ":")).encode() + b"\n"
        self._is_cut = True
        with contextlib.suppress(OSError):
            self._is_cut = self._file.write(line) != len(line)

    def _touch(self) -> None:
        while not self._closed.wait(self._touch_every):
            with contextlib.suppress(OSError):
                os.utime(self._path)


@dataclass
class Span:
    """An interval that a worker spent on a trial or, without a trial, on its own start."""

    trial: str | None
    device: str
    worker: int
    start: float
    end: float
    #: A trial's status, "rested", "postponed", "ready", "running" or "cut".
    outcome: str = "running"
    reason: str | None = None


@dataclass
class Unfinished:
    """A trial that has begun, and not ended."""

    span: Span
    epochs: int
    logs: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def epoch(self) -> int:
        return next(reversed(self.logs), 0)


@dataclass
class FitCall:
    """One call of `fit`."""

    host: str
    pid: int
    start: float
    #: The last time at which the call is known to have run.
    end: float
    state: CallState = "killed"
    #: The name of the exception that interrupted the call.
    error: str | None = None
    #: How many trials the call was given, and how many of those have ended.
    trials: int = 0
    ended: int = 0
    spans: list[Span] = field(default_factory=list)
    #: When each worker was given a trial, if it has ended no epoch since.
    assigned_at: dict[int, float] = field(default_factory=dict)


@dataclass
class Journal:
    """The calls on a run directory, and the trials that they left unfinished."""

    calls: list[FitCall] = field(default_factory=list)
    unfinished: dict[str, Unfinished] = field(default_factory=dict)

    @property
    def state(self) -> CallState:
        return self.calls[-1].state if self.calls else "ended"


def read(directory: Path) -> Journal:
    """Read a directory's journal, which is empty if there is no file."""
    journal, path = Journal(), directory / FILE
    decode = json.JSONDecoder(object_hook=decode_object).decode
    try:
        with path.open(encoding="ascii", errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    _apply(decode(line), journal)
            touched = os.fstat(lines.fileno()).st_mtime
    except OSError:
        return journal
    if journal.state == "killed" and _is_alive(last := journal.calls[-1], touched):
        last.state, last.end = "running", max(last.end, time.time())
    for call in journal.calls:
        for span in call.spans:
            _close(span, call, "running" if call.state == "running" else "cut")
    return journal


def _apply(record: dict[str, Any], journal: Journal) -> None:
    event, now = record["event"], float(record["time"])
    if event == "call":
        for trial in journal.unfinished.values():
            _close(trial.span, journal.calls[-1], "cut")
        journal.calls.append(FitCall(str(record["host"]), int(record["pid"]), now, now))
    call, unfinished = journal.calls[-1], journal.unfinished
    now = call.end = max(call.end, now)  # A clock may be set back.
    match event:
        case "added":
            call.trials += record["due"] + record["kept"]
            call.ended += record["kept"]
        case "worker":
            start = max(call.start, now - record["seconds"])
            call.spans.append(Span(None, record["device"], record["worker"], start, now, "ready"))
        case "started":
            name = record["trial"]
            span = Span(name, record["device"], record["worker"], now, now)
            if earlier := unfinished.get(name):
                _close(earlier.span, call, "rested")
            call.spans.append(span)
            call.assigned_at[span.worker] = now
            unfinished[name] = Unfinished(span, record["epochs"], earlier.logs if earlier else {})
        case "epoch":
            logs, epoch = unfinished[record["trial"]].logs, record["epoch"]
            while logs and next(reversed(logs)) >= epoch:  # The trial went back to a checkpoint.
                logs.popitem()
            logs[epoch] = record["logs"]
            call.assigned_at.pop(unfinished[record["trial"]].span.worker, None)
        case "left":
            _close(unfinished[record["trial"]].span, call, record["outcome"], record.get("reason"))
        case "ended":
            call.ended += 1
            span = unfinished.pop(record["trial"]).span
            _close(span, call, record["outcome"])
            # A worker gets its next trial first, and then the files of this one are written.
            if span.start < call.assigned_at.get(span.worker, 0) < span.end:
                span.end = call.assigned_at[span.worker]
        case "return":
            call.error = record["error"]
            call.state = "interrupted" if call.error else "ended"
            if call.error and not call.trials and len(journal.calls) > 1:
                journal.calls.pop()  # The call was refused, and left the run as it was.


def _close(span: Span, call: FitCall, outcome: str, reason: str | None = None) -> None:
    if span.outcome == "running":
        span.end, span.outcome, span.reason = call.end, outcome, reason


def _is_alive(call: FitCall, touched: float) -> bool:
    """Tell whether a call that has not recorded its return is still running."""
    if time.time() - touched > _LONGEST_SILENCE:
        return False
    return call.host != platform.node() or is_running(call.pid, call.start)
