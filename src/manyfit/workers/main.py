"""What a worker does, from its first message to its exit."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from manyfit.devices.cuda_errors import cuda_is_broken
from manyfit.serialization import Failure, Payload
from manyfit.serialization.inheritance import take_warnings
from manyfit.system.process import progress_counter
from manyfit.workers import messages
from manyfit.workers.calls import call, call_each, clean_up
from manyfit.workers.channel import Channel
from manyfit.workers.context import Context, using
from manyfit.workers.gpu_check import fell_back
from manyfit.workers.growth import Growth
from manyfit.workers.nesting import behave_like_a_pool_worker
from manyfit.workers.pin import Pin
from manyfit.workers.port import Port
from manyfit.workers.repairs import repair_frameworks

if TYPE_CHECKING:
    from manyfit.system.process.link import Link

#: After so many seconds without a message, a collection is unlikely to hold up a task.
_IDLE_AFTER = 0.02


def main(link: Link) -> NoReturn:
    _open_streams()
    # A crash then says where, in the worker's stderr. C's frames would crowd Python's out.
    if sys.version_info >= (3, 14):
        faulthandler.enable(all_threads=False, c_stack=False)
    else:
        faulthandler.enable(all_threads=False)
    channel = Channel(link)
    code = 0
    try:
        start = channel.receive()
        assert isinstance(start, messages.Start)
        with using(Context(start.devices)):
            _Worker(channel, start).serve(start)
    except EOFError:
        pass  # The caller is gone, or this is a task's forked child that ran on past its task.
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        with suppress(EOFError):
            channel.send(messages.Exiting(repr(request.code)))
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    _flush_streams()
    os._exit(code & 0xFF)  # Tearing down an interpreter that holds a framework takes seconds.


class _Worker:
    def __init__(self, channel: Channel, start: messages.Start) -> None:
        self._channel = channel
        self._inheritance = start.inheritance
        self._pin = Pin(start.devices, start.cpu_builds)
        self._growth = Growth()
        self._had_segments = False
        behave_like_a_pool_worker(start.number)
        repair_frameworks()

    def serve(self, start: messages.Start) -> None:
        _, failure = self._attempt(start)
        self._channel.send(messages.Done(failure, self._warnings()))
        while self._handle(self._receive()):
            pass
        # As at any interpreter's exit: threads finish, and files and logs are written.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()

    def _receive(self) -> messages.Message:
        # A function that came by value is a cycle, and would hold its arrays' memory while we idle.
        if self._had_segments and not self._channel.readable(_IDLE_AFTER):
            gc.collect()
            self._had_segments = False
        message = self._channel.receive()
        for payload in message.payloads:
            self._had_segments |= bool(payload.segments)
        return message

    def _handle(self, message: messages.Message) -> bool:
        """Act on a message, and return whether to wait for another."""
        match message:
            case messages.Apply() | messages.Map() | messages.OpenSession():
                self._answer(message)
            case messages.Inherit(inheritance):
                self._inheritance = inheritance
            case messages.Say():
                pass  # It was sent to a session that has ended meanwhile.
            case messages.Stop():
                return False
        return True

    def _answer(self, request: messages.Request) -> None:
        self._channel.release_segments()
        results, failure = self._attempt(request)
        has_grown = self._growth.is_excessive(in_transit=(*request.payloads, *results))
        has_lost_cuda = failure.is_sticky if failure else cuda_is_broken()
        # Before the answer, or the count could be read as the next task's.
        begun = progress_counter.set_to(0) if type(request) is messages.Map else 0
        done = messages.Done(
            failure,
            self._warnings(),
            has_grown,
            has_lost_cuda,
            begun,
            (*fell_back,),
            payloads=results,
        )
        self._channel.send(done)

    def _attempt(
        self, request: messages.Start | messages.Request
    ) -> tuple[list[Payload], Failure | None]:
        results: list[Payload] = []
        try:
            _reopen_closed_streams()
            self._inheritance.apply()
            for result in self._run(request):
                results.append(result)  # One by one, to keep those that precede an error.
            return results, None
        except SystemExit:
            raise  # Raised again in the caller, it would end the user's script without a word.
        except BaseException as error:
            failure = Failure.capture(error)
            return results if failure.is_sticky else [], failure
        finally:
            _flush_streams()

    def _run(self, request: messages.Start | messages.Request) -> Iterable[Payload]:
        match request:
            case messages.Apply():
                return [call(request.payloads[0])]
            case messages.Map():
                return call_each(request)
            case messages.OpenSession():
                self._run_session(request.payloads[0])
            case messages.Start() if request.payloads:
                self._initialize(request)
        return []

    def _warnings(self) -> list[messages.Notice]:
        notices = [messages.Notice(text, text) for text in take_warnings()]
        if overruled := self._pin.after_task():
            notices.append(messages.Notice("pin", overruled))
        return notices

    def _initialize(self, start: messages.Start) -> None:
        from manyfit.workers.device_queue import replaying_queue_items

        initializer, arguments = start.payloads[0].open(persistent=True)
        with replaying_queue_items(start.taken_before, self._channel.send):
            initializer(*arguments)

    def _run_session(self, serve: Payload) -> None:
        self._had_segments = True  # They may come with any message.
        self._channel.send(messages.Listening())
        try:
            serve.open()(Port(self._channel))
        finally:
            clean_up()


def _open_streams() -> None:
    """Open stdout and stderr in UTF-8, which the caller decodes, and with one write for a line."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = open(  # noqa: SIM115
            descriptor, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _reopen_closed_streams() -> None:
    if getattr(sys.stdout, "closed", False) or getattr(sys.stderr, "closed", False):
        _open_streams()


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105  Faster than `suppress`, and this runs for each task.
            stream.flush()
        except Exception:  # A task may have closed or replaced it.
            pass
