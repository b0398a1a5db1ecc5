"""What a directory holds of earlier calls, and what that means for the trials of this one."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyfit.runs import RunDirectory, Trial, checkpoint, files, names, records
from manyfit.training.inspection.fingerprints import Fingerprinter
from manyfit.training.inspection.fingerprints.arrays import digest
from manyfit.training.resume.dependencies import Dependencies, Inputs
from manyfit.training.resume.origins import Origin, Origins, of_training
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

#: The fields of `SerializedSnapshot` that a checkpoint has among its notes.
SNAPSHOT_NOTES = ("epoch", "mode", "lacks", "planned_epochs")


@dataclass
class StoredTrial:
    """One trial's place in the directory."""

    key: str
    folder: Path | None = None
    #: The trial's result, and the notes of that or else of its checkpoint.
    trial: Trial | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    is_kept: bool = False
    #: The file that it goes on from, and the logs of the epochs up to there.
    checkpoint: Path | None = None
    logs: list[dict[str, Any]] = field(default_factory=list)
    #: What those epochs depended on.
    inputs: Inputs = field(default_factory=dict)

    @property
    def has_results(self) -> bool:
        """Tell whether there is anything to keep. A failure must not block a mended builder."""
        trial = self.trial
        return trial is None or (trial.status != "failed" and bool(trial.history or trial.metrics))

    def take_logs(self) -> list[dict[str, Any]]:
        """Hand over the checkpoint's logs, to the trial's record."""
        logs, self.logs = self.logs, []
        return logs

    def take_snapshot(self) -> SerializedSnapshot | None:
        """Read the checkpoint's state. Later calls return None."""
        path, self.checkpoint = self.checkpoint, None
        if path is None:
            return None
        try:
            about, (state, arrays) = checkpoint.read_about(path), checkpoint.read_state(path)
            return SerializedSnapshot(
                state=state, arrays=arrays, **{n: about[n] for n in SNAPSHOT_NOTES if n in about}
            )
        except (files.Damaged, FileNotFoundError) as error:
            _warn(f"{error} That trial starts again from its first epoch.")
            return None


class ResumePlan:
    """Decides for each trial whether it is kept, goes on from a checkpoint, or begins."""

    def __init__(
        self,
        run: RunDirectory,
        origins: Origins,
        dependencies: Dependencies,
        timeout: float | None,
        checkpoint_name: str,
    ) -> None:
        self._run, self._origins, self._timeout = run, origins, timeout or math.inf
        self._checkpoint = checkpoint_name
        self._entries = {e.key: e for folder in run.earlier if (e := self._read(folder))}
        with_results = [entry.notes for entry in self._entries.values() if entry.has_results]
        self._stored = {repr(notes["origin"]): notes["origin"] for notes in with_results}
        self._dependencies = dependencies
        #: What the trials that have results depended on.
        self.inputs: list[Inputs] = [notes.get("inputs", {}) for notes in with_results]
        #: Whether the highest or the lowest score wins, as earlier calls have found.
        self.mode = next(filter(None, (notes.get("mode") for notes in with_results)), None)
        self._checked: set[object] = set()
        self._occurrences: Counter[str] = Counter()
        #: A folder that holds nothing of a trial is free for one of the very same name.
        self._taken = {folder.name.lower(): folder.name for folder in run.earlier}
        self._free = set(self._taken.values()) - {
            entry.folder.name for entry in self._entries.values() if entry.folder
        }

    def match(self, plan: Sequence[PlannedTrial]) -> tuple[list[StoredTrial], list[str]]:
        """Return an entry and a folder's name for each trial, or raise if the call has changed.

        Nothing is written.
        """
        if self._stored and not self._checked:
            self._check_files()
        for planned in plan if self._stored else ():
            if (kind := (id(planned.model), frozenset(planned.params))) not in self._checked:
                for origin in self._stored.values():
                    self._origins.check(planned, origin, self._run.path)
                self._checked.add(kind)
        if any(inputs.get("callbacks_act") for inputs in self.inputs):
            self._origins.refuse(self._origins.changes_to_watchers, self._run.path)
        values = {id(value): value for planned in plan for value in planned.params.values()}
        digests = {n: Fingerprinter(is_exact=True).of(value) for n, value in values.items()}
        keys = [self._key_of(planned, digests) for planned in plan]
        entries = [self._entries.pop(key, StoredTrial(key)) for key in keys]
        for planned, entry in zip(plan, entries, strict=True):
            self._decide(planned, entry)
        self._warn_of_namesakes(plan)
        named = zip(entries, names.folders([planned.spec.name for planned in plan]), strict=True)
        return entries, [e.folder.name if e.folder else self._claim(w, e.key) for e, w in named]

    def _check_files(self) -> None:
        changed = self._dependencies.changed_files(self.inputs, self._origins.named_paths)
        self._origins.refuse([changed] if changed else [], self._run.path)

    def _key_of(self, planned: PlannedTrial, digests: Mapping[int, str]) -> str:
        params = sorted((str(name), digests[id(value)]) for name, value in planned.params.items())
        key = digest(self._origins.name_of(planned), params, planned.spec.repeat, planned.spec.fold)
        self._occurrences[key] += 1  # A point may be given twice.
        return key if self._occurrences[key] == 1 else f"{key}#{self._occurrences[key]}"

    def _warn_of_namesakes(self, plan: Sequence[PlannedTrial]) -> None:
        """Warn of other calls' trials that `open_run` would show under the names of these."""
        others = {e.trial.name for e in self._entries.values() if e.trial and e.has_results}
        if name := next((p.spec.name for p in plan if p.spec.name in others), None):
            _warn(
                f"{self._run.path} holds another trial named {name}: the builder has changed to "
                "one of another name, or a parameter has changed to a value that reads the same. "
                "Such trials are trained anew, and `open_run` lists the old ones too. To keep "
                "them apart, pass another `directory`, or the builders in a dict."
            )

    def _claim(self, name: str, key: str) -> str:
        if name.lower() in self._taken and name not in self._free:
            name = f"{name}~{digest(key)[:8]}"
        self._free.discard(name)
        self._taken[name.lower()] = name
        return name

    def _read(self, folder: Path) -> StoredTrial | None:
        try:
            trial, notes = records.read(folder)
            return StoredTrial(notes["key"], folder, trial, notes) if "key" in notes else None
        except FileNotFoundError:
            pass
        except files.Damaged as error:
            _warn(f"{error} That trial goes on from its last checkpoint.")
        about = self._about(folder)
        if about is None:
            return None
        notes = {"origin": of_training(about["origin"]), "inputs": about.get("inputs", {})}
        return StoredTrial(about["key"], folder, None, notes)

    def _about(self, folder: Path) -> dict[str, Any] | None:
        try:
            return checkpoint.read_about(folder / self._checkpoint)
        except FileNotFoundError:
            return None
        except files.Damaged as error:
            _warn(f"{error} That trial starts again from its first epoch.")
            return None

    def _decide(self, planned: PlannedTrial, entry: StoredTrial) -> None:
        if entry.folder and entry.trial and self._is_valid(planned, entry, entry.notes["origin"]):
            self._is_within_epochs(planned, entry, entry.notes["epoch"])  # It may raise.
            entry.is_kept = self._is_over(planned, entry.trial, entry.notes) and _is_whole(entry)
        if entry.is_kept:
            return
        about = self._about(entry.folder) if entry.folder else None
        if about and entry.folder and self._can_go_on(planned, entry, about):
            entry.checkpoint, entry.logs = entry.folder / self._checkpoint, about["logs"]
            entry.inputs = about.get("inputs", {})
        elif self._stored:
            self._origins.check_begins_alike(planned)

    def _can_go_on(self, planned: PlannedTrial, entry: StoredTrial, about: dict[str, Any]) -> bool:
        """Return whether the trial can go on from the checkpoint that has these notes."""
        if about["key"] != entry.key or not self._is_within_epochs(planned, entry, about["epoch"]):
            return False
        if about.get("planned_epochs") not in (None, planned.spec.options["epochs"]):
            return False
        inputs, named = about.get("inputs", {}), self._origins.named_paths
        if not entry.has_results and self._dependencies.changed_files([inputs], named):
            return False
        has_scores = entry.trial is not None and entry.has_results
        origin = about["origin"] if has_scores else of_training(about["origin"])
        if not self._is_valid(planned, entry, origin):
            return False
        if not entry.has_results:  # A failed trial's doubtful changes have not been named.
            self._origins.check(planned, origin, self._run.path)
        return True

    def _is_valid(self, planned: PlannedTrial, entry: StoredTrial, origin: Origin) -> bool:
        has_been_checked = entry.has_results and repr(origin) in self._stored
        return has_been_checked or self._origins.agrees(planned, origin)

    def _is_over(self, planned: PlannedTrial, trial: Trial, notes: dict[str, Any]) -> bool:
        if trial.status == "failed" or trial.stop_reason == "time_budget":
            return False
        if trial.stop_reason == "timeout":
            return bool(self._timeout <= (notes["timeout"] or math.inf))
        if trial.status == "stopped":  # Pruned or skipped, which more epochs would not change.
            return True
        has_stopped_itself = notes["epoch"] < notes["epochs"]
        return bool(has_stopped_itself or planned.spec.options["epochs"] <= notes["epoch"])

    def _is_within_epochs(self, planned: PlannedTrial, entry: StoredTrial, done: int) -> bool:
        """Return whether the call asks for the epochs `done`. Raise if results would be lost."""
        options = planned.spec.options
        if done > max(options["epochs"], options["initial_epoch"]) and entry.has_results:
            raise ValueError(
                f"`epochs` has changed to {options['epochs']}, and in {self._run.path} trial "
                f"{planned.spec.name} has already trained for {done}. Ask for at least as many, "
                "or pass another `directory`."
            )
        return bool(done <= options["epochs"])


def _is_whole(entry: StoredTrial) -> bool:
    """Return whether the trial's model file has its recorded size, and warn if not."""
    path = entry.trial.model_path if entry.trial else None
    if path is None:
        return True
    size, wanted = path.stat().st_size if path.exists() else 0, entry.notes["model_size"]
    if size != wanted:
        error = files.Damaged(path, f"it has {size} of its {wanted} bytes")
        _warn(f"{error} It is made again from the trial's last checkpoint.")
    return bool(size == wanted)


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)
