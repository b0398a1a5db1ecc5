"""What trials were observed to depend on: the files that they read, and the data that they got."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from manyfit.training.inspection.dataset_files import paths_in
from manyfit.training.inspection.file_use import FileLog
from manyfit.training.resume.input_files import InputFiles
from manyfit.training.spec.messages import Observed

#: In a trial's notes: "files" has the names of records of `InputFiles`, "received" the digests of
#: what its data functions gave, and "callbacks_act" whether one that seems only to watch does more.
Inputs = dict[str, Any]

#: An error names so many of the files that have changed, and counts the others.
_NAMED_FILES = 3


class Dependencies:
    """Collects the inputs of one call's trials, by trial number. Get it from `of`."""

    def __init__(self, files: InputFiles) -> None:
        self._files = files
        #: The files that are opened by the threads which run the data sets in this process.
        self._log = FileLog({thread.ident for thread in threading.enumerate()})
        self._inputs: defaultdict[int, Inputs] = defaultdict(dict)

    @classmethod
    @contextlib.contextmanager
    def of(cls, run: Path, datasets: Collection[Any]) -> Iterator[Dependencies]:
        with contextlib.closing(InputFiles(run)) as files:
            dependencies = cls(files)
            for dataset in datasets:
                files.add_named(paths_in(dataset))
            with dependencies._log.listening() if datasets else contextlib.nullcontext():
                yield dependencies

    def inherit(self, trial: int, inputs: Inputs) -> None:
        """Start a trial with the inputs of the checkpoint that it goes on from."""
        self._inputs[trial] = dict(inputs)

    def add(self, observed: Observed) -> None:
        self._files.add(observed.trial, observed.files)
        own = self._inputs[observed.trial]
        own["received"] = {**own.get("received", {}), **observed.received}
        own["callbacks_act"] = own.get("callbacks_act", False) or observed.callbacks_act

    def of_trial(self, trial: int) -> Inputs:
        """Return the trial's inputs so far. This waits for the digests of its files."""
        self._files.add(None, self._log.take())
        own = dict(self._inputs[trial])
        own["files"] = list(dict.fromkeys([*own.get("files", ()), *self._files.names_for(trial)]))
        return {name: value for name, value in own.items() if value}

    def changed_files(self, stored: Iterable[Inputs], named_now: Collection[str]) -> str | None:
        """Say which of the files that these trials read have changed, if any have."""
        names = (name for inputs in stored for name in inputs.get("files", ()))
        if not (paths := self._files.changed(names, named_now)):
            return None
        more = len(paths) - _NAMED_FILES
        listing = ", ".join(paths[:_NAMED_FILES]) + f" and {more} more" * (more > 0)
        return f"the contents of {listing}, which they read, have changed"


def received_by(stored: Iterable[Inputs]) -> Mapping[str, str]:
    """Return the digests of what data functions gave, but for those that gave several."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for inputs in stored:
        for key, digest in inputs.get("received", {}).items():
            found[key].add(digest)
    return {key: digests.pop() for key, digests in found.items() if len(digests) == 1}
