"""The `manyfit` command. It imports no framework, unless the file of a user's model does.

run           `manyfit run`; `translation` turns its options into the arguments of `fit`
values        parses parameters; `references` finds models and data, and hides `startup_logs`
show          `manyfit show` and `manyfit report`; `formats` has text, JSON and CSV
doctor        `manyfit doctor`; `probe` tries a framework in a child process
exits         exit codes and printing
"""

from typing import Annotated

import typer

import manyfit
from manyfit.cli.doctor import doctor
from manyfit.cli.run import run
from manyfit.cli.show import report, show

__all__ = ["main"]

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (run, show, report, doctor):
    _app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"manyfit {manyfit.__version__}")
        raise typer.Exit


@_app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train many Keras models at once, on one copy of the data."""


def main() -> None:
    _app(prog_name="manyfit")
