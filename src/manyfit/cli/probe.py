"""Asks a framework what it sees, in a process of its own: it may crash, hang or take a GPU."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from manyfit.devices.frameworks import advice_on_import, diagnose, gpus_seen
from manyfit.system.process.exit import Exit

_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from manyfit.cli.probe import try_framework
try_framework(*sys.argv[2:])
"""


class ProbeResult(NamedTuple):
    """What a framework reports about itself."""

    version: str
    gpus: int
    cause: str = ""
    """Why the framework sees no GPU. Empty if it sees one."""
    remedy: str = ""


class ProbeFailed(Exception):
    """A framework crashed, hung or raised when it was tried."""

    def __init__(self, what: str, remedy: str) -> None:
        self.what = what
        """The failure, in words that follow the framework's name in a sentence."""
        self.remedy = remedy


def probe(name: str, timeout: float) -> ProbeResult:
    """Import and try a framework in a child process, and return what the framework sees."""
    # Files, not pipes: a process that hangs in the driver outlives a kill, and keeps those open.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        result, log = Path(folder, "result"), Path(folder, "log")
        command = [sys.executable, "-c", _PROGRAM, json.dumps(sys.path), name, str(result)]
        with open(log, "wb") as output:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ProbeFailed(
                f"did not answer within {timeout:g} seconds.",
                "See whether `nvidia-smi` answers. On a slow machine, pass a longer `--timeout`.",
            ) from None
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
        if code == 0 and result.exists():
            return ProbeResult(*json.loads(result.read_text()))
        raise _failure(name, Exit(code), log.read_text(errors="replace"))


def try_framework(name: str, path: str) -> None:
    """In the child, try the framework and write the result to `path`."""
    module = importlib.import_module(name)
    seen = ProbeResult(str(module.__version__), gpus_seen(name))
    if seen.gpus:
        _compute(name, module)
    else:
        seen = ProbeResult(seen.version, 0, *diagnose(name))
    Path(path).write_text(json.dumps(seen))
    os._exit(0)


def _compute(name: str, module: Any) -> None:
    """Run a product and a convolution, since cuBLAS and cuDNN load only when first used."""
    shape = (4, 4, 4, 4)
    if name == "tensorflow":
        x = module.ones(shape)
        module.nn.conv2d(x @ x, x, 1, "SAME").numpy()
    elif name == "jax":
        x = module.numpy.ones(shape)
        module.lax.conv(x @ x, x, (1, 1), "SAME").block_until_ready()
    else:
        x = module.ones(shape, device="cuda")
        module.nn.functional.conv2d(x @ x, x).cpu()


def _failure(name: str, exit: Exit, output: str) -> ProbeFailed:
    how = f"was killed by {exit.signal}" if exit.signal else "failed"
    last = output.strip().splitlines()[-1:]
    words = f": {textwrap.shorten(last[0], 300)}" if last else "."
    return ProbeFailed(
        f"{how} when it was imported and tried{words}",
        advice_on_import("".join(last))
        or f"Reinstall {name} in a new environment; `pip check` shows the versions that conflict.",
    )
