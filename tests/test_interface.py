"""What a program may rely on. A line of `interface.txt` may be added or extended, never removed."""

import inspect
from pathlib import Path

import typer

import manyfit
from manyfit import cli
from manyfit.decoding import Images
from manyfit.runs.summary import Summary
from manyfit.search.population.member import Member
from manyfit.workers.context import Context

#: Users get objects of these classes, and never make one.
HANDED_OUT = manyfit.Results, manyfit.Trial, Context, Images, Member, Summary


def signature_of(function):
    """Without `*more`, which is only there to explain a mistake."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name not in ("self", "more")]))


def lines_of(kind):
    if issubclass(kind, Exception):
        yield f"{kind.__name__}: {kind.__base__.__name__}"
    elif kind not in HANDED_OUT:
        yield kind.__name__ + signature_of(kind)
    own = [base for base in kind.__mro__ if base.__module__.startswith("manyfit")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield f"{kind.__name__}.{name}{signature_of(member) if inspect.isfunction(member) else ''}"


def interface():
    for each in dict.fromkeys([*(getattr(manyfit, name) for name in manyfit.__all__), *HANDED_OUT]):
        yield from lines_of(each) if inspect.isclass(each) else [each.__name__ + signature_of(each)]
    root = typer.main.get_command(cli._app)
    for name, command in [("", root), *root.commands.items()]:
        for parameter in command.params:
            yield " ".join(["manyfit", *name.split(), *parameter.opts, *parameter.secondary_opts])


def test_the_names_arguments_defaults_and_flags_are_the_promised_ones():
    promised = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert list(interface()) == promised
