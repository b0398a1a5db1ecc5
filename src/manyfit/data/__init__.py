"""Arrays that are in memory once, however many processes read them.

segments         the pieces of shared memory
handles          where an array lies in a segment, which is all that travels to a worker
locators         how a process opens a segment of another, with no link to pass it over
board            where processes find the segments that they fill together
sharing          `share`; `sliding_windows` keeps overlapping views small
shared_copies    the copy by which a large plain array travels
allocation       empty shared arrays, in memory or on disk
loading          `load`; `readers/` describes a file's arrays, and `memory_or_disk` reads them
cache            converted files for arrays beyond memory; `source_file` tells when one is outdated
progress_bar     the bar of `load`, `images` and `tfrecords`
threaded_ranges  reading and reserving with several threads
"""

from manyfit.data.allocation import allocate, for_filling
from manyfit.data.handles import Handle, explain_read_only, freeze, handle_of, is_foreign_shared
from manyfit.data.loading import load
from manyfit.data.locators import Locator
from manyfit.data.segments import ALIGNMENT, Segment
from manyfit.data.shared_copies import release_shared_copies, shared_copy_of
from manyfit.data.sharing import share

__all__ = [
    "ALIGNMENT",
    "Handle",
    "Locator",
    "Segment",
    "allocate",
    "explain_read_only",
    "for_filling",
    "freeze",
    "handle_of",
    "is_foreign_shared",
    "load",
    "release_shared_copies",
    "share",
    "shared_copy_of",
]
