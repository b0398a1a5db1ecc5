"""Tells whether a trial's callbacks and `after` may take turns with other trials' in one process.

A trial has its globals and its random generators to itself. It has not what a library keeps for
the process, such as MLflow's current run, nor a file that its code writes and reads back.
"""

from __future__ import annotations

import sys
from collections.abc import Set as AbstractSet
from typing import Any

from manyfit.training.inspection.state_finder import StateFinder

#: The libraries that keep nothing between two calls, or only what each trial has to itself. Not
#: TensorFlow, whose random generator and default summary writer cannot be set aside.
_WITHOUT_STATE = frozenset(sys.stdlib_module_names) | {
    *("manyfit", "keras", "tf_keras", "jax", "jaxlib", "torch", "ml_dtypes"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL"),
}
#: The names by which code gets at other state of the whole process.
_OF_THE_PROCESS = frozenset(
    {"environ", "putenv", "chdir", "stdout", "stderr", "basicConfig", "addHandler", "getpid"}
)
#: The beginnings of the names by which code reads a file.
_READING = "load", "read", "restore", "copyfile", "move", "rename"


def can_take_turns(code: Any, all_names: AbstractSet[str]) -> bool:
    """Judge the callbacks and `after`. `all_names` are those in the builder's code too."""
    finder = StateFinder(enters_keras=False)
    finder.find("", code)
    reads_files = any(name.startswith(_READING) for name in finder.names)
    has_no_library = finder.libraries <= _WITHOUT_STATE
    return has_no_library and not reads_files and _OF_THE_PROCESS.isdisjoint(all_names)
