"""Why a worker died, in words that say what to do about it."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from manyfit.system.process.exit import Exit

_CRASH = "That is a crash in native code, such as a framework, a driver or a C extension."
_NO_HANDLER = "Workers lack the caller's signal handlers. Install one in the pool's `initializer`."
_LIKELY_CAUSE = {
    **dict.fromkeys(("SIGALRM", "SIGVTALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"), _NO_HANDLER),
    "SIGSEGV": _CRASH,
    "SIGILL": "A library probably uses instructions that this processor lacks, such as AVX.",
    "SIGFPE": _CRASH,
    "SIGABRT": "A native library gave up, often for lack of memory or threads.",
    "SIGBUS": "A mapped file was probably cut short, or its disk or /dev/shm is full.",
    "SIGTERM": "Another process asked it to end.",
}


class WorkerDied(RuntimeError):
    """A worker process ended while it held a task, or before it could take one."""

    __module__ = "manyfit"


class HostLost(WorkerDied):
    """A host of the cluster is gone, and its workers with it."""


class Death(NamedTuple):
    """How a worker ended."""

    exit: Exit
    stderr_tail: str
    """The end of what the worker wrote to stderr during its last task."""
    loss: str | None = None
    """A sentence on how the worker's host was lost, if the worker went with it."""

    def error(self, who: str, when: str, *, sys_exit: str | None = None) -> WorkerDied:
        """Return the error that explains this death.

        `sys_exit` is the argument of the `sys.exit` call, if the worker told of one.
        """
        if self.loss is not None:
            return HostLost(f"{who} went with its host {when}.\n{self.loss}")
        name = self.exit.signal
        if sys_exit is not None:
            how = f"exited with code {self.exit.code}"
            cause = f"It called sys.exit({sys_exit}). Return a value or raise an error instead."
        elif name is None:
            how = f"exited with code {self.exit.code}"
            cause = "Something in it called os._exit() or C's exit(), or it could not go on."
        else:
            how = f"was killed by {name}"
            cause = self._why_killed() if name == "SIGKILL" else _LIKELY_CAUSE.get(name, "")
        lines = [f"{who} {how} {when}.", cause]
        if tail := self.stderr_tail.strip():
            lines += ["Its last output was:", textwrap.indent(tail, "    ")]
        return WorkerDied("\n".join(filter(None, lines)))

    def _why_killed(self) -> str:
        import psutil

        held = ""
        if self.exit.peak_memory:
            total = psutil.virtual_memory().total
            held = f"It held up to {self.exit.peak_memory / 1e9:.2f} GB of the host's "
            held += f"{total / 1e9:.1f} GB. "
        return (
            f"{held}Unless someone killed it, the system or the container ran out of memory: "
            "pass a lower `processes` to run fewer at once."
        )
