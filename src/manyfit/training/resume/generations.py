"""The store of a population. Its members depend on each other, so they are saved as a set."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyfit.runs import RunDirectory, Trial, checkpoint, files
from manyfit.training.resume.dependencies import Dependencies
from manyfit.training.resume.origins import Origins
from manyfit.training.resume.resume_plan import ResumePlan, StoredTrial
from manyfit.training.resume.run_store import ResumePoint, RunStore
from manyfit.training.spec.plan import PlannedTrial

_FILE = "manyfit-mark.json"
#: The checkpoint writer knows the job of writing a generation by this, which is no trial's number.
_WHOLE_GENERATION = -1


@dataclass(frozen=True)
class GenerationCommit:
    """Says which checkpoints belong together. Its fields are part of the run format."""

    #: Counts the commits from 1, and is in the names of their checkpoints' files.
    number: int = 0
    #: What the population needs beside the checkpoints.
    note: dict[str, Any] | None = None
    #: The keys of the trials that had ended.
    ended: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, run: Path) -> GenerationCommit:
        try:
            return cls(**files.read_json(run / _FILE))
        except FileNotFoundError:
            return cls()
        except files.Damaged as error:
            warnings.warn(f"{error} The population starts again.", RuntimeWarning, stacklevel=1)
            return cls()


class GenerationStore(RunStore):
    """A store whose trials go on from the last generation that was committed whole."""

    kind_of_run = "a population"
    last_commit: GenerationCommit

    def save(self, index: int, point: ResumePoint) -> None:
        """Do nothing: a member is saved only with its generation."""

    def train_again(self, index: int) -> bool:
        """Refuse, since a member cannot be trained without the others."""
        return False

    def commit_generation(
        self, note: Mapping[str, Any], points: Mapping[int, ResumePoint], ended: Iterable[int]
    ) -> None:
        """Save the members' checkpoints and a note in the background, all or nothing."""
        number, keys = self.last_commit.number + 1, [self.entries[index].key for index in ended]
        self.last_commit = GenerationCommit(number, dict(note), keys)
        content = files.to_json(vars(self.last_commit))  # Now, since the note's parts may change.
        folders = [self._run.folder(index) for index in range(len(self.entries))]
        name = checkpoint.file_name(number)

        def write() -> None:
            for index, folder in enumerate(folders):
                if index in points:
                    self._write(index, points[index], name)
                else:  # A call that was cut may have left one.
                    (folder / name).unlink(missing_ok=True)
            files.write((self._run.path / _FILE, content))  # Until now, the last commit counts.
            for path in (path for folder in folders for path in folder.glob("checkpoint-*.zip")):
                if path.stem.removeprefix("checkpoint-").isdigit() and path.name != name:
                    path.unlink()

        self._writer.submit(_WHOLE_GENERATION, write)

    def _read_directory(self) -> ResumePlan:
        self.last_commit = GenerationCommit.read(self._run.path)
        return _GenerationPlan(self._run, self.origins, self._dependencies, self.last_commit)


class _GenerationPlan(ResumePlan):
    """Takes each member as of a commit. Whatever happened after that will happen again."""

    def __init__(
        self,
        run: RunDirectory,
        origins: Origins,
        dependencies: Dependencies,
        commit: GenerationCommit,
    ) -> None:
        super().__init__(run, origins, dependencies, None, checkpoint.file_name(commit.number))
        self._ended = commit.ended

    def _is_over(self, planned: PlannedTrial, trial: Trial, notes: dict[str, Any]) -> bool:
        return notes["key"] in self._ended

    def _is_within_epochs(self, planned: PlannedTrial, entry: StoredTrial, done: int) -> bool:
        return True  # A member trains for as long as its population is told to.
