"""The run directory: plain files, each put in place by an atomic rename, under one lock."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from manyfit.runs import clearing, files, records
from manyfit.runs.direction import mode_by_name
from manyfit.runs.ranking import rescored
from manyfit.runs.records import RECORD
from manyfit.runs.results import Results
from manyfit.runs.spool import Spool
from manyfit.runs.summary import numbers_in
from manyfit.runs.trial import Trial
from manyfit.system import locks

FORMAT = 1
MANIFEST = "manyfit.json"
_TRIALS = "trials"
_LOCK = ".manyfit.lock"


class RunDirectory:
    """The one writer of a run directory. Get it from `claim`."""

    def __init__(self, path: Path, monitor: str) -> None:
        self.path = path
        self.monitor = monitor
        self.mode: str | None = None
        #: The trials' folders that earlier calls have listed.
        self.earlier: list[Path] = []
        self._folders: list[str] = []

    @classmethod
    @contextlib.contextmanager
    def claim(
        cls, path: str | os.PathLike[str] | None, monitor: str, *, overwrite: bool = False
    ) -> Iterator[RunDirectory]:
        """Start or resume a run in `path`, or with None in a new folder under `manyfit-runs/`."""
        lock = contextlib.ExitStack()
        with files.explaining(Path(path or "manyfit-runs")):
            run = cls(_make_folder(path), monitor)
            try:
                lock.enter_context(locks.locked(run.path / _LOCK, wait=False))
            except locks.Held:
                raise RuntimeError(
                    f"Another run is writing to {run.path}, and holds its lock. Wait for it, or "
                    "pass another `directory`."
                ) from None
        with lock:
            run._take_over()
            if overwrite:
                clearing.clear(run.path, run.earlier)
                run.earlier = []
                run._write_manifest()
            yield run

    def add(self, folders: Sequence[str]) -> None:
        """List the folders of more of this call's trials, which `folder` then knows by number."""
        self._folders += folders
        self._write_manifest()

    def folder(self, trial: int) -> Path:
        return self.path / _TRIALS / self._folders[trial]

    def set_mode(self, mode: str) -> None:
        """Record whether the highest or the lowest score wins, once a model has shown it."""
        if self.mode is None:
            self.mode = mode
            self._write_manifest()

    def commit(
        self,
        trial: Trial,
        model: bytes | Spool | None = None,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a trial's record and model. Without `notes`, those of its present record stay."""
        if notes is None:
            has_record = (trial.directory / RECORD).exists()
            notes = records.read(trial.directory)[1] if has_record else {}
        ranking = {"monitor": self.monitor, "mode": self.mode}  # In case the manifest is lost.
        size = {} if model is None else {"model_size": len(model)}
        records.write(trial, {**notes, **ranking, **size}, model)

    def _take_over(self) -> None:
        """Read an earlier call's manifest, which stays until this call's trials are accepted."""
        if (self.path / MANIFEST).exists():
            self.earlier = _folders_in(self.path, _read_manifest(self.path))
        elif (self.path / _TRIALS).exists():
            raise FileExistsError(
                f"{self.path / _TRIALS} exists, and manyfit did not make it. "
                "Pass another `directory`."
            )
        else:
            self._write_manifest()

    def _write_manifest(self) -> None:
        earlier = [folder.name for folder in self.earlier]
        covers_all = set(earlier) <= set(self._folders)
        listed = self._folders if covers_all else list(dict.fromkeys(earlier + self._folders))
        manifest = {"format": FORMAT, "monitor": self.monitor, "mode": self.mode, "trials": listed}
        files.write((self.path / MANIFEST, files.to_json(manifest)))


def open_run(
    directory: str | os.PathLike[str],
    monitor: str | None = None,
    mode: Literal["auto", "min", "max"] = "auto",
) -> Results:
    """Return the trials that have ended in a run directory.

    This function imports no framework, runs no code from the directory, and changes nothing there.

    Args:
        monitor: Another metric of the saved weights to rank by.
        mode: Whether its lowest or its highest value wins, where its name does not say.
    """
    if mode not in ("auto", "min", "max"):
        raise ValueError(f"`mode` must be one of 'auto', 'min', 'max', not {mode!r}.")
    path = Path(directory).expanduser().absolute()
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{path} is no run directory: it has no {MANIFEST}. Pass a run's `results.directory`."
        )
    manifest = _read_manifest(path)
    trials = []
    for folder in _folders_in(path, manifest):
        try:
            trials.append(records.read(folder)[0])
        except FileNotFoundError:
            pass
        except files.Damaged as error:
            text = f"{error} That trial is left out, until `fit` resumes the run."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
    results = Results(trials, path, manifest["monitor"], manifest["mode"])
    if monitor in (None, results._monitor) and mode == "auto":
        return results
    return _ranked_anew(results, results._monitor if monitor is None else monitor, mode)


def _ranked_anew(results: Results, monitor: str, mode: str | None) -> Results:
    names = sorted({name for trial in results for name in numbers_in(trial.metrics)})
    if not isinstance(monitor, str) or (names and monitor not in names):
        raise ValueError(
            f"`monitor` is {monitor!r}, which is no number among this run's metrics. "
            f"Choose one of: {', '.join(names)}."
        )
    if mode == "auto":
        is_the_same = monitor.removeprefix("val_") == results._monitor.removeprefix("val_")
        mode = (results._mode if is_the_same else None) or mode_by_name(monitor)
    if mode is None:
        raise ValueError(
            f"It is unknown whether a higher or a lower {monitor!r} is better. "
            'Pass "max" or "min" as `mode`.'
        )
    return Results(rescored(results, monitor, mode), results.directory, monitor, mode)


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = files.read_json(path / MANIFEST)
    except files.Damaged as error:
        if (restored := _manifest_from_trials(path)) is None:
            raise ValueError(f"{error} It is no run's, so choose another directory.") from None
        text = f"{error} The trials were found without it, but their order is lost."
        warnings.warn(text, RuntimeWarning, stacklevel=3)
        return restored
    if not isinstance(version := manifest.get("format"), int):
        raise ValueError(f"manyfit did not write {path / MANIFEST}. Choose another directory.")
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this manyfit reads format {FORMAT}. Upgrade manyfit."
        )
    if not manifest.keys() >= {"monitor", "mode", "trials"}:
        raise files.Damaged(path / MANIFEST, "it lacks `monitor`, `mode` or `trials`")
    return manifest


def _manifest_from_trials(path: Path) -> dict[str, Any] | None:
    """Rebuild the manifest from the trials' folders, or return None if they show no run."""
    folders = sorted(folder for folder in (path / _TRIALS).glob("*") if folder.is_dir())
    notes: dict[str, Any] = {}
    for folder in folders:
        if not notes.get("mode"):
            with contextlib.suppress(FileNotFoundError, files.Damaged):
                notes = records.read(folder)[1]
    if not notes and not any(any(folder.glob("checkpoint*.zip")) for folder in folders):
        return None
    ranking = {"monitor": notes.get("monitor", "loss"), "mode": notes.get("mode")}
    return {**ranking, "trials": [folder.name for folder in folders]}


def _folders_in(path: Path, manifest: Mapping[str, Any]) -> list[Path]:
    inside = path / _TRIALS
    names = (os.path.basename(name) for name in manifest["trials"])
    return [inside / name for name in names if name.strip(".")]


def _make_folder(path: str | os.PathLike[str] | None) -> Path:
    if path is not None:
        folder = Path(path).expanduser().absolute()
        if folder.is_file():
            raise NotADirectoryError(f"`directory` must be a folder, but {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    Path("manyfit-runs").mkdir(exist_ok=True)
    stamp, number = time.strftime("%Y%m%d-%H%M%S"), 1
    while True:
        folder = Path("manyfit-runs", stamp if number == 1 else f"{stamp}-{number}").absolute()
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1
