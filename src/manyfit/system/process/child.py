"""Starts a fresh interpreter that ends, with all that it started, no later than its caller."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping

if sys.platform == "win32":
    from manyfit.system.process.windows import Child
else:
    from manyfit.system.process.posix import Child

# The program binds no name in `__main__`, where a task's globals will go.
_PROGRAM = """\
__import__("sys").path[:] = {path!r}
(lambda link: __import__({module!r}, fromlist=["main"]).main(link))(
    __import__("manyfit.system.process.supervisor", fromlist=["attach"]).attach(
        *map(int, __import__("sys").argv[1:])))
"""


def start_interpreter(module: str, environment: Mapping[str, str]) -> Child:
    """Start an interpreter like this one, in which `main(link)` of `module` runs."""
    if getattr(sys, "frozen", False):
        raise RuntimeError(
            "A frozen application has no Python interpreter to start workers with: "
            f"{sys.executable} would run the application again."
        )
    path = [entry for entry in sys.path if isinstance(entry, str)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # -u also unbuffers C's streams, whose text a killed process would otherwise take with it.
    return Child([*flags, "-u", "-c", _PROGRAM.format(path=path, module=module)], environment)
