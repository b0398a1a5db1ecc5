"""A worker's working directory, variables and modules, on another host than its caller's."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from manyfit.cluster.folders import FolderChanges, ScratchFolders
from manyfit.cluster.messages import InheritanceWithModules, ModuleFile
from manyfit.serialization.inheritance import Inheritance

#: Names a folder for the workers' own files, which is removed when the caller leaves the host.
SCRATCH_VARIABLE = "MANYFIT_SCRATCH"
# These variables describe a host, or a place in a job, so the caller's values would be wrong.
_HOST_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "HOSTNAME", "HOST", "SHELL", "PWD", "OLDPWD", "DISPLAY"),
    *("TMPDIR", "TMP", "TEMP", "USERPROFILE", "SYSTEMROOT", "APPDATA", "LOCALAPPDATA"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "KERAS_HOME"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR"),
    *("MANYFIT_CACHE_DIR", "MANYFIT_ADDRESS"),
)
_HOST_PREFIXES = (
    *("LD_", "DYLD_", "CONDA_", "XDG_", "SSH_", "NVIDIA_", "CUDA_MPS_", "KUBERNETES_"),
    *("RAY_", "SLURM", "OMPI_", "PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPI_", "MPIR_"),
)


class WorkerEnvironment:
    """Adapts an inheritance to this host, with scratch folders for the files that it lacks."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="manyfit-"))
        self._variables = {**variables, SCRATCH_VARIABLE: str(self._scratch)}
        self._mirrors: dict[str, Path] = {}
        self._differing: set[str] = set()
        self._directories = ScratchFolders(self._scratch)
        self._lock = threading.Lock()

    def localize(self, sent: InheritanceWithModules) -> Inheritance:
        given = sent.inheritance
        user_paths = [self._install_modules(root, files) for root, files in sent.modules.items()]
        other_paths = [entry for entry in given.search_path if os.path.exists(entry)]
        inherited = {
            name: value
            for name, value in given.variables.items()
            if name not in _HOST_VARIABLES and not name.startswith(_HOST_PREFIXES)
        }
        return given.relocated(
            self._directory_for(given.directory),
            {**os.environ, **inherited, **self._variables},
            list(dict.fromkeys([*user_paths, *sys.path, *other_paths])),
        )

    def send_files(self, post: Callable[[FolderChanges], None]) -> None:
        """Post the files that were written to the scratch folders for working directories."""
        with self._lock:
            for changes in self._directories.changes():
                post(changes)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _install_modules(self, root: str, files: Mapping[str, ModuleFile]) -> str:
        """Store a folder's modules, and return where to import them from: `root` if it has all."""
        mirror = self._mirrors.setdefault(root, self._scratch / f"modules-{len(self._mirrors)}")
        for name, source in files.items():
            if not _is_here(Path(root, name), source):
                self._differing.add(root)
            partial, file = self._scratch / "partial", mirror / name
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(source.text)
            # Workers tell by its time that a module is the one that the caller has imported.
            os.utime(partial, ns=(source.modified, source.modified))
            os.replace(partial, file)
        return str(mirror) if root in self._differing else root

    def _directory_for(self, directory: str | None) -> str | None:
        if directory is None or os.access(directory, os.X_OK):
            return directory
        with self._lock:
            return str(self._directories.path_for(directory))


def _is_here(file: Path, source: ModuleFile) -> bool:
    try:
        return file.stat().st_mtime_ns == source.modified and file.read_bytes() == source.text
    except OSError:
        return False
