"""`manyfit show` and `manyfit report`, which present a run whether or not it has ended."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from manyfit.cli.exits import ExitCode, fail, print_escaped

if TYPE_CHECKING:
    from manyfit.runs.overview import Overview

_Directory = Annotated[
    Path,
    typer.Argument(
        metavar="DIR",
        help="A run's directory. Of a folder of runs, the latest.",
        show_default=False,
    ),
]


def show(
    directory: _Directory,
    as_json: bool = typer.Option(False, "--json", help="Print everything, as one JSON object."),
    as_csv: bool = typer.Option(False, "--csv", help="Print a row for each trial that has ended."),
    everything: bool = typer.Option(False, "--all", help="Show every row of a long table."),
    by_trial: bool = typer.Option(False, "--trials", help="Show each repeat and fold, not means."),
    monitor: str | None = typer.Option(None, metavar="METRIC", help="Rank by another metric."),
    mode: str = typer.Option("auto", metavar="min|max", help="Where it does not say which wins."),
) -> None:
    """Print a run's ranking, and what it is training now."""
    from manyfit.cli import formats

    if as_json and as_csv:
        fail(ExitCode.BAD_USAGE, "Pass --json or --csv, not both.")
    overview = _open(directory, monitor=monitor, mode=mode)
    if as_json:
        print_escaped(formats.as_json(overview))
    elif as_csv:
        # Bytes, since Windows would double the line ends, and use an encoding that lacks letters.
        sys.stdout.buffer.write(formats.as_csv(overview).encode())
        sys.stdout.buffer.flush()
    else:
        print_escaped(formats.as_text(overview, everything, by_trial))


def report(
    directory: _Directory,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Default: DIR/report.html.", show_default=False
        ),
    ] = None,
) -> None:
    """Write one HTML page with a run's ranking, curves, parameters, timeline and failures."""
    from manyfit.display.report import is_report, page_of

    overview = _open(directory)
    path = output or overview.results.directory
    if is_in_folder := os.path.isdir(path):
        path /= "report.html"
    try:
        if is_in_folder and path.exists() and not is_report(path):
            fail(
                ExitCode.BAD_USAGE,
                f"{path} exists, and manyfit did not make it. Pass --output FILE.",
            )
        path.write_bytes(page_of(overview).encode())
    except ValueError as error:  # A damaged file of the run.
        fail(ExitCode.CANNOT_RUN, str(error))
    except OSError as error:
        code = ExitCode.BAD_USAGE if isinstance(error, FileNotFoundError) else ExitCode.CANNOT_RUN
        fail(code, f"Cannot write {path}: {error.strerror}. Pass another place as --output.")
    print_escaped(str(path))


def _open(directory: Path, **ranking: str | None) -> Overview:
    from manyfit.runs.directory import MANIFEST
    from manyfit.runs.files import Damaged
    from manyfit.runs.overview import Overview

    directory = directory.expanduser()
    try:
        if not (directory / MANIFEST).is_file():
            if not (inside := list(directory.glob(f"*/{MANIFEST}"))):
                fail(ExitCode.BAD_USAGE, f"{directory} is no run directory: it has no {MANIFEST}.")
            directory = max(inside, key=os.path.getmtime).parent
            print_escaped(f"The latest run there is {directory}", sys.stderr)
        return Overview.of(directory, **ranking)
    except (OSError, ValueError) as error:
        text, named = re.subn(r"`(monitor|mode)`", r"--\1", str(error))
        if named and not isinstance(error, Damaged):
            fail(ExitCode.BAD_USAGE, text)
        fail(ExitCode.CANNOT_RUN, str(error))
