"""Takes a worker off NVIDIA's MPS before it is killed.

Clients of one server share its work on a GPU, and one that dies with kernels in flight can leave
the others hanging. So the daemon is asked to end the worker's CUDA contexts first.
"""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

#: Tells a worker and the processes that it starts from the server's other clients.
_MARK = "MANYFIT_MPS_CLIENT"
#: The seconds to wait for the daemon's answer. One that hangs must not keep a worker alive.
_ANSWER_TIMEOUT = 3.0


class MpsClient:
    """The connection to MPS of the worker that is started with `environment`."""

    def __init__(self, environment: Mapping[str, str], timeout: float = _ANSWER_TIMEOUT) -> None:
        self.environment = {**environment, _MARK: os.urandom(8).hex()}
        self._timeout = timeout
        self._disconnecting = threading.Lock()
        self._disconnected = threading.Event()

    def disconnect_then(self, kill: Callable[[], None]) -> None:
        """End the worker's CUDA contexts, and then call `kill`, whatever the daemon does.

        Any thread may call this, and it does not block.
        """

        def disconnect() -> None:
            try:
                with suppress(OSError, subprocess.SubprocessError):
                    self._terminate_contexts()
            finally:
                kill()
                self._disconnected.set()

        if self._disconnecting.acquire(blocking=False):
            try:
                threading.Thread(target=disconnect, name="manyfit-mps", daemon=True).start()
            except RuntimeError:  # Python is exiting.
                disconnect()

    def wait(self) -> None:
        """Wait until a disconnection that has begun is over."""
        if self._disconnecting.locked():
            self._disconnected.wait(2 * self._timeout)

    def _terminate_contexts(self) -> None:
        # A server that is not seen under its number is outside this container, and so are the
        # numbers of its clients.
        for server in filter(_is_server, self._ask_daemon("get_server_list")):
            for client in filter(self._is_ours, self._ask_daemon(f"get_client_list {server}")):
                self._ask_daemon(f"terminate_client {server} {client}")

    def _ask_daemon(self, command: str) -> list[int]:
        answer = subprocess.run(
            ["nvidia-cuda-mps-control"],
            input=f"{command}\n".encode(),
            env=self.environment,
            capture_output=True,
            timeout=self._timeout,
        )
        return [int(word) for word in answer.stdout.split() if word.isdigit()]

    def _is_ours(self, pid: int) -> bool:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(pid).environ().get(_MARK) == self.environment[_MARK]
        return False


def _is_server(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).name().startswith("nvidia-cuda-mps")
    return False
