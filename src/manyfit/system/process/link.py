"""A private two-way byte stream between a caller and one child.

Neither kind has a name or an address: both ends are made by the caller, and one is inherited.
"""

from __future__ import annotations

import os
import select
import socket
import sys
from collections.abc import Collection, Sequence
from typing import Protocol

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import time

# Linux passes at most 253 descriptors in one message.
_DESCRIPTORS_AT_ONCE = 200


class Link(Protocol):
    """One end of the stream. One thread may read while another writes.

    Any call raises `OSError` once the peer is gone.
    """

    def write(self, data: memoryview) -> int:
        """Write a part of `data`, and return its length."""

    def read_into(self, buffer: memoryview) -> int:
        """Fill a part of `buffer`, and return its length: 0 at the end of the stream."""

    def write_descriptors(self, descriptors: Sequence[int]) -> None: ...

    def read_descriptors(self, count: int) -> list[int]: ...

    def readable(self, within: float) -> bool:
        """Tell whether a read would not block, after waiting up to `within` seconds for that."""

    def close(self) -> None: ...


if sys.platform == "win32":

    class NativeLink:
        """Two anonymous pipes. Windows shares memory by name, so no descriptor ever travels."""

        _LARGEST_TRANSFER = 1 << 24

        def __init__(self, incoming: int, outgoing: int) -> None:
            self._incoming = open(incoming, "rb", buffering=0)  # noqa: SIM115
            self._outgoing = open(outgoing, "wb", buffering=0)  # noqa: SIM115

        def write(self, data: memoryview) -> int:
            return self._outgoing.write(data[: self._LARGEST_TRANSFER])

        def read_into(self, buffer: memoryview) -> int:
            return self._incoming.readinto(buffer[: self._LARGEST_TRANSFER])

        def write_descriptors(self, descriptors: Sequence[int]) -> None:
            raise NotImplementedError

        def read_descriptors(self, count: int) -> list[int]:
            raise NotImplementedError

        def readable(self, within: float) -> bool:
            return bool(readable_pipes([self._incoming.fileno()], within))

        def close(self) -> None:
            self._outgoing.close()
            self._incoming.close()

    def readable_pipes(pipes: Collection[int], timeout: float) -> list[int]:
        """Wait up to `timeout` for a pipe to have data or to end, and return all that have."""
        deadline = time.monotonic() + timeout
        pause = 0.001
        # An anonymous pipe cannot be waited for without reading it.
        while not (ready := list(filter(_is_readable, pipes))) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.03)
        return ready

    def _is_readable(pipe: int) -> bool:
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0])
        except OSError:
            return True  # The writer is gone, which a read will report.

else:

    class NativeLink:
        """One end of a socket pair."""

        # A script may have made SIGPIPE fatal, and a worker's death must not kill it.
        _QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)

        def __init__(self, end: socket.socket) -> None:
            end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
            self._socket = end

        def write(self, data: memoryview) -> int:
            return self._socket.send(data[: 1 << 30], self._QUIETLY)

        def read_into(self, buffer: memoryview) -> int:
            return self._socket.recv_into(buffer[: 1 << 30], 0, socket.MSG_WAITALL)

        def write_descriptors(self, descriptors: Sequence[int]) -> None:
            for start in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
                batch = descriptors[start : start + _DESCRIPTORS_AT_ONCE]
                socket.send_fds(self._socket, [b"\0"], batch, self._QUIETLY)

        def read_descriptors(self, count: int) -> list[int]:
            received: list[int] = []
            try:
                while len(received) < count:
                    byte, batch, flags, _ = socket.recv_fds(self._socket, 1, _DESCRIPTORS_AT_ONCE)
                    received += batch
                    if not byte:
                        raise ConnectionResetError
                    if flags & socket.MSG_CTRUNC:
                        raise RuntimeError(
                            f"Receiving {count} shared arrays needs a file descriptor for each, "
                            "and this process has run out. Raise the limit with `ulimit -n`."
                        )
            except BaseException:
                for descriptor in received:
                    os.close(descriptor)
                raise
            for descriptor in received:
                os.set_inheritable(descriptor, False)
            return received

        def readable(self, within: float) -> bool:
            return bool(readable_pipes([self._socket.fileno()], within))

        def close(self) -> None:
            self._socket.close()

    def readable_pipes(pipes: Collection[int], timeout: float) -> list[int]:
        """Wait up to `timeout` for a pipe to have data or to end, and return all that have."""
        poller = select.poll()
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        return [pipe for pipe, _ in poller.poll(timeout * 1000)]
