"""The patch of Python that an MPI rank needs."""

from manyfit.system.patching import Patch

SYS_EXIT = Patch(
    "sys:exit",
    "A rank that exits with an error must abort its job, and no exit handler is told the status.",
)
