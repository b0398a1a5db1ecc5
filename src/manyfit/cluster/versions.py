"""Checks that all hosts have the same versions, so that pickles open and trials compare."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata

from manyfit.serialization.inheritance import keras_backend

#: A package, and the names that it is installed under.
_DISTRIBUTIONS = {
    "manyfit": ("manyfit",),
    "numpy": ("numpy",),
    "cloudpickle": ("cloudpickle",),
    "keras": ("keras",),
    "jax": ("jax",),
    "torch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-macos"),
}
_ALWAYS = ("Python", "manyfit", "numpy", "cloudpickle")
_ANY_PATCH_WILL_DO = ("numpy", "cloudpickle")


def installed() -> dict[str, str]:
    """Return the versions as plain strings, which any host can read. No framework is imported."""
    found = {"Python": "{}.{}".format(*sys.version_info)}
    for package, names in _DISTRIBUTIONS.items():
        for name in names:
            with suppress(metadata.PackageNotFoundError):
                version = metadata.version(name).partition("+")[0]  # Without "+cpu".
                minor = ".".join(version.split(".")[:2])
                found[package] = minor if package in _ANY_PATCH_WILL_DO else version
                break
    return found


class VersionCheck:
    """Holds each host to the caller's versions and, where it has none, to the first host's."""

    def __init__(self, *, trains: bool) -> None:
        self._known = {name: (version, "the caller") for name, version in installed().items()}
        self._required = {"keras", keras_backend()} if trains else set()
        imported = _DISTRIBUTIONS.keys() & sys.modules.keys()
        self._compared = sorted({*_ALWAYS, "keras", keras_backend(), *imported})

    def check(self, host: str, found: Mapping[str, str]) -> None:
        lines = []
        for name in self._compared:
            if name in found:
                version, where = self._known.setdefault(name, (found[name], host))
                if version != found[name]:
                    lines.append(f"  {name} is {found[name]} there, and {version} on {where}")
            elif name in self._required and name in _DISTRIBUTIONS and name in self._known:
                version, where = self._known[name]
                lines.append(f"  {name} is missing there, and {version} on {where}")
        if lines:
            remedy = "Install the same versions on every host."
            raise RuntimeError("\n".join([f"Host {host} has other versions:", *lines, remedy]))
