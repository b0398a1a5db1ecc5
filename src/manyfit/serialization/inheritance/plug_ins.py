"""Imports in a worker the plug-ins that the caller has imported for their effect on a library."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import NamedTuple

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.inheritance import source_scan
from manyfit.serialization.inheritance.pickled import noting_failure
from manyfit.serialization.module_origin import ModuleOrigin, origin_of

#: Plug-ins that scripts also use by name, each with the module that it extends.
_EXTENDED = {
    "hdf5plugin": "h5py",
    "pillow_avif": "PIL.Image",
    "pillow_jxl": "PIL.Image",
    "tensorflow_io": "tensorflow",
    "tensorflow_text": "tensorflow",
    "ale_py": "gymnasium",
}
#: Libraries that are slow to import, and are imported without need more often than as plug-ins.
_NO_PLUG_INS = frozenset({
    "manyfit", "keras", "tf_keras", "tensorflow", "jax", "torch", "absl", "numpy", "pandas",
    "sklearn", "matplotlib", "seaborn", "multiprocess", "pytest", "IPython", "scipy", "cv2", "h5py",
    "PIL", "torchvision", "skimage", "ray", "mpi4py",
})  # fmt: skip


class PlugIn(NamedTuple):
    name: str
    #: A worker imports the plug-in along with this module. With "sys", it does so at once.
    extends: str


_searched: object = None
_found: frozenset[PlugIn] = frozenset()
#: In a worker, what the caller last sent.
_received: frozenset[PlugIn] = frozenset()


def capture(users_modules: Mapping[str, object]) -> frozenset[PlugIn]:
    """Return the known plug-ins, and the unused imports of the script and of its own modules."""
    global _searched, _found
    if _searched != (now := source_scan.stamp(users_modules)):
        script = source_scan.of_script()
        unused = script.unused_imports()
        for name, version in users_modules.items():
            if name.partition(".")[0] in script.packages:
                unused |= source_scan.of_module(name, version).unused_imports()
        candidates = {**dict.fromkeys(filter(_may_be_plug_in, unused), "sys"), **_EXTENDED}
        found = {PlugIn(*item) for item in candidates.items() if sys.modules.get(item[0])}
        _searched, _found = now, _received | found
    return _found


def inherit(plug_ins: frozenset[PlugIn]) -> None:
    global _received
    earlier, _received = _received, plug_ins
    for plug_in in sorted(plug_ins - earlier):
        when_imported(plug_in.extends, functools.partial(_import, plug_in.name))


def _import(name: str, extended: object) -> None:
    with noting_failure(f"import of `{name}`"):
        importlib.import_module(name)


def _may_be_plug_in(name: str) -> bool:
    package = name.partition(".")[0]
    is_ruled_out = package in sys.stdlib_module_names or package in _NO_PLUG_INS
    return (".enable_" in name or not is_ruled_out) and origin_of(name) is ModuleOrigin.LIBRARY
