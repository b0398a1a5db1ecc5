"""Makes a pool's worker a worker of a run."""

from __future__ import annotations

import contextlib
import gc
import os
import sys

from manyfit.devices import Placement
from manyfit.runs.framework import import_keras
from manyfit.system.allocator import keeping_freed_memory
from manyfit.training.spec.messages import Connection
from manyfit.training.trainer.file_sync import FileSyncConnection
from manyfit.workers import output_marks


def serve(placement: Placement, connection: Connection) -> None:
    """Import Keras, and then work for one run in a pool's worker."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    allocator = (
        contextlib.nullcontext() if placement.uuids else keeping_freed_memory(placement.threads)
    )
    with output_marks.diverting(), allocator:
        if "keras" not in sys.modules:
            import_keras()
            gc.freeze()
        from manyfit.training.trainer import trainer

        trainer.run_job(FileSyncConnection(connection) if placement.is_remote else connection)
