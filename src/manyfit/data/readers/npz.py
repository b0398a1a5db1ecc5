"""Reads npz, which is a zip archive of npy files."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator
from typing import IO

from manyfit.data.readers import flat
from manyfit.data.readers.headers import layout_of
from manyfit.data.readers.stored import FileContents, StoredArray, Unreadable
from manyfit.data.source_file import SourceFile

_BEST_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: flat.BEST_COMPRESSION}


@contextlib.contextmanager
def opened(file: IO[bytes], source_file: SourceFile) -> Iterator[FileContents]:
    if not zipfile.is_zipfile(file):
        raise Unreadable(
            "it is cut short: it begins as an npz file, but lacks the index at the end. "
            "Copy or download it again."
        )
    with zipfile.ZipFile(file) as archive, contextlib.ExitStack() as streams:
        entries = archive.infolist()
        # zipfile stops quietly at a damaged entry, which would hide the arrays behind it.
        if any(b"PK\x01\x02" in entry.comment + entry.extra for entry in entries):
            raise ValueError("its index is broken")
        for entry in entries:
            archive.open(entry).close()  # Opening compares the index's name with the entry's own.
        members = {
            entry.filename[:-4]: entry
            for entry in entries
            if entry.filename.lower().endswith(".npy") and "__MACOSX/" not in entry.filename
        }
        if entries and not members:
            raise Unreadable(
                f"it is a zip archive of other files than npy, such as {entries[0].filename!r}. "
                "Unpack it first, or read it with the library that wrote it."
            )

        def find(name: str) -> StoredArray | None:
            member = members.get(name) or members.get(name.removesuffix(".npy"))
            if member is None:
                return None
            return _describe(member, streams.enter_context(archive.open(member)), source_file)

        yield FileContents(lambda: list(members), find)


def _describe(member: zipfile.ZipInfo, stream: IO[bytes], source_file: SourceFile) -> StoredArray:
    subject = f"its array {member.filename[:-4]!r}"
    layout = layout_of(stream, subject)
    if layout is None:
        raise ValueError(f"{subject} has no npy header")
    layout.require(member.file_size - stream.tell(), subject)
    packed = min(member.compress_size, source_file.status.st_size)
    if layout.nbytes == 0 or layout.nbytes > packed * _BEST_COMPRESSION.get(
        member.compress_type, 1
    ):
        layout.require(flat.count_rest(stream), subject)
    return flat.in_stream(member.filename, layout, source_file, stream)
