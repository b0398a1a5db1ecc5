"""Arrays that are in memory once, however many processes read them."""

from manyfit.data.allocation import allocate, for_filling
from manyfit.data.handles import Handle, explain_read_only, freeze, handle_of, is_foreign_shared
from manyfit.data.loading import load
from manyfit.data.segments import ALIGNMENT, Segment
from manyfit.data.shared_copies import release_snapshots, snapshot_of
from manyfit.data.sharing import share

__all__ = [
    "ALIGNMENT",
    "Handle",
    "Segment",
    "allocate",
    "explain_read_only",
    "for_filling",
    "freeze",
    "handle_of",
    "is_foreign_shared",
    "load",
    "release_snapshots",
    "share",
    "snapshot_of",
]
