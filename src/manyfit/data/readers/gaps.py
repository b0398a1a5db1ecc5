"""Finds the missing parts of an HDF5 data set, for which HDF5 gives zeros and no error."""

from __future__ import annotations

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import h5py

from manyfit.data.readers.blocks import require_plug_ins
from manyfit.data.readers.stored import Unreadable

#: These stay free for whatever else is opened between the check and the reading.
_SPARE_DESCRIPTORS = 16


def check(dataset: Any, open_file: Callable[[str], Any]) -> str | None:
    """Raise if the files behind a data set lack its values. Return a warning of gaps, or None."""
    try:
        # HDF5 keeps all parts open while it reads, and fills in those that it cannot open.
        with contextlib.ExitStack() as held:
            for _ in range(_SPARE_DESCRIPTORS * dataset.is_virtual):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            warnings = list(_warnings(dataset, open_file, held))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise Unreadable(
            f"{dataset.name!r} is a virtual data set with more parts than this process may have "
            "open. Raise the limit with `ulimit -n`."
        ) from None
    return next(filter(None, warnings), None)


def _warnings(
    dataset: Any, open_file: Callable[[str], Any], held: contextlib.ExitStack
) -> Iterator[str | None]:
    if not dataset.is_virtual and not dataset.external:
        yield _never_written(dataset)
    elif dataset.file.swmr_mode:  # The parts are still being written.
        return
    elif dataset.is_virtual and "HDF5_VDS_PREFIX" not in os.environ:
        part_files = {".": dataset.file}
        for part in dataset.virtual_sources():
            if "%" in part.file_name + part.dset_name:  # A pattern, for any number of parts.
                continue
            if part.file_name not in part_files:
                part_file = _open_part(dataset, part.file_name, open_file)
                part_files[part.file_name] = held.enter_context(part_file)
            source = _source(dataset, part, part_files[part.file_name])
            require_plug_ins(source)
            yield from _warnings(source, open_file, held)
    elif dataset.external and dataset.file.mode == "r":
        _require_raw_files(dataset)


def _may_have_gaps(dataset: Any) -> bool:
    """Tell whether the writer chose a fill value, and so may have meant to leave gaps."""
    filling = dataset.id.get_create_plist().fill_value_defined()
    return bool(filling == h5py.h5d.FILL_VALUE_USER_DEFINED)


def _never_written(dataset: Any) -> str | None:
    if _may_have_gaps(dataset) or not dataset.size:
        return None
    if dataset.chunks is None:
        part = "" if dataset.id.get_storage_size() else "all"
    else:
        total = math.prod(-(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True))
        missing = total - dataset.id.get_num_chunks()
        part = f"{missing:,} of the {total:,} chunks" if missing > 0 else ""
    if not part:
        return None
    return (
        f"Nothing was ever written to {part} of {dataset.name!r} in {dataset.file.filename}, so "
        "those values are zeros. Check that the program that wrote the file ran to its end."
    )


def _open_part(dataset: Any, name: str, open_file: Callable[[str], Any]) -> Any:
    """Open a part of a virtual data set as HDF5 will: with the whole's mode and locking."""
    whole, subject = dataset.file, f"{dataset.name!r} is a virtual data set, and its part"
    if whole.driver == "fileobj":  # HDF5 would take that object for each part, and never end.
        raise Unreadable(f"{subject} {name} is another file. Open this one by its path.")
    path = next(filter(os.path.exists, _search_paths(name, whole.filename)), None)
    if path is None:
        raise Unreadable(f"{subject} {name} is missing. Put it back, relative to this file.")
    mode = h5py.h5f.ACC_RDONLY if whole.mode == "r" else h5py.h5f.ACC_RDWR
    with contextlib.suppress(OSError):
        return h5py.File(h5py.h5f.open(os.fsencode(path), mode, whole.id.get_access_plist()))
    try:
        open_file(path).close()  # This raises for the usual causes.
    except (OSError, Unreadable) as error:
        if getattr(error, "errno", None):
            raise
        raise Unreadable(f"{subject} {path} cannot be opened: {error}") from None
    raise Unreadable(
        f"{subject} {path} cannot be opened with this file's mode and lock. Open this file only "
        "for reading, and close that one wherever it is open."
    )


def _source(dataset: Any, part: Any, part_file: Any) -> Any:
    subject = f"{dataset.name!r} is a virtual data set, and its part {part.dset_name!r}"
    source = part_file.get(part.dset_name)
    if not isinstance(source, h5py.Dataset):
        raise Unreadable(f"{subject} is missing from {part_file.filename}.")
    if _is_short(source, part) and not _may_have_gaps(dataset):
        raise Unreadable(
            f"{subject} in {part_file.filename} is too short, with the shape {source.shape}. Check "
            "that the program that wrote it ran to its end."
        )
    return source


def _is_short(source: Any, part: Any) -> bool:
    taken = part.src_space
    if taken.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size < part.vspace.get_select_npoints())
    if taken.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return False
    if taken.is_regular_hyperslab():
        _, _, counts, blocks = taken.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in (*counts, *blocks):  # The part may have any length.
            return False
    _, lasts = taken.get_select_bounds()
    return any(last >= length for last, length in zip(lasts, source.shape, strict=False))


def _search_paths(part: str, whole: str) -> list[str]:
    """List the paths at which HDF5 looks for a part, in its order."""
    beside, behind_links = os.path.dirname(whole), os.path.dirname(os.path.realpath(whole))
    name = os.path.basename(part) if os.path.isabs(part) else part
    return [
        os.path.join(beside, part),
        *(os.path.join(f, name) for f in (beside, "", behind_links)),
    ]


def _require_raw_files(dataset: Any) -> None:
    folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        if not (wanted := min(size, left)):
            continue
        left -= wanted
        path = os.path.abspath(os.path.join(folder, name))
        if not os.path.exists(path) or os.path.getsize(path) < offset + wanted:
            raise Unreadable(
                f"{dataset.name!r} keeps its values in {path}, which is "
                f"{'cut short' if os.path.exists(path) else 'missing'}. Copy that file again."
            )
