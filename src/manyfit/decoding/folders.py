"""Lists the image files of a folder, in the order in which Keras lists them."""

from __future__ import annotations

import os
from typing import NoReturn

_OF_KERAS = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
EXTENSIONS = (*_OF_KERAS, ".jfif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")

#: What archivers, file servers and file systems leave among the user's folders.
_SYSTEM_NAMES = {
    "$RECYCLE.BIN",
    "@eaDir",
    "System Volume Information",
    "__MACOSX",
    "__pycache__",
    "lost+found",
}
#: Files that lie beside images, and that nobody takes for one.
_NO_IMAGES = (".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".yaml", ".yml")
_NOTICES = ("license", "readme")


def class_folders(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if not _is_hidden(e.name) and e.is_dir())


def images_in(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return _images(folder, [entry.name for entry in entries if not entry.is_dir()])


def images_under(folder: str, skipped: list[str]) -> list[str]:
    """List the images at any depth. As in Keras, a link to a folder is not followed.

    Files that may be images, though their names do not say so, are added to `skipped`.
    """
    found = {}
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        found[parent] = _images(parent, files)
        skipped += [os.path.join(parent, name) for name in files if _is_unknown(name)]
    return [path for parent in sorted(found) for path in found[parent]]


def _images(folder: str, names: list[str]) -> list[str]:
    wanted = (name for name in names if name.lower().endswith(EXTENSIONS) and not _is_hidden(name))
    return [os.path.join(folder, name) for name in sorted(wanted)]


def _is_unknown(name: str) -> bool:
    is_known = name.lower().endswith((*EXTENSIONS, *_NO_IMAGES)) or name.lower() in _NOTICES
    return not is_known and not _is_hidden(name)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _raise(error: OSError) -> NoReturn:
    """Raise the error, since `os.walk` would pass over a folder that it may not read."""
    raise error
