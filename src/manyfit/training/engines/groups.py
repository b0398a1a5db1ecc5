"""Trials that go through an epoch together, reading each batch once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines import stock, tuning
from manyfit.training.engines.choice import Engine
from manyfit.training.engines.group_pass import Lap, Member, Turn, failing


def advance(
    group: Sequence[Engine],
    to_epoch: int | None,
    turn: Turn,
    scorer: Callable[[], None],
    finish: Callable[[Engine], None],
) -> None:
    """Take each trial to `to_epoch` or to its end. One that ends before others gets `finish`.

    `scorer` may stop trials. It is called when all that train together have ended an epoch.
    """
    limit = sys.maxsize if to_epoch is None else to_epoch

    def is_due(engine: Engine) -> bool:
        return not engine.is_gone and not engine.trial.is_over and engine.trial.epoch < limit

    def finish_early() -> None:
        for engine in group:
            if not engine.is_gone and engine.trial.is_over and any(map(is_due, group)):
                finish(engine)

    for strangers in _without_shared_variables(group):
        while due := [engine for engine in strangers if engine.compiled and is_due(engine)]:
            parties = _begin_epoch(due, turn)
            for members in parties:
                _go_through_the_epoch(members, turn)
            scorer()
            finish_early()
            for member in (members[0] for members in parties if len(members) == 1):
                with failing(turn, member):
                    if is_due(member.engine) and (why := tuning.case_for_keras(member)):
                        member.engine.hand_over(why)
    for engine in filter(is_due, group):
        with turn(engine):
            stock.advance(engine.trial, min(limit, engine.trial.options["epochs"]))
        finish_early()


def _without_shared_variables(group: Sequence[Engine]) -> Iterator[Sequence[Engine]]:
    """Builders may take a metric or a frozen layer from one module. Such models take turns."""
    while len(group) > 1:
        taken: set[int] = set()
        strangers: list[Engine] = []
        others: list[Engine] = []
        for engine in group:
            model = engine.trial.model
            own = set(map(id, [*variables_of(model), *getattr(model, "metrics_variables", ())]))
            (others if own & taken else strangers).append(engine)
            taken |= own
        yield strangers
        group = others
    yield group


def _begin_epoch(group: Sequence[Engine], turn: Turn) -> list[list[Member]]:
    members = []
    for engine in group:
        with turn(engine):
            compiled = engine.compiled
            if compiled and (steps := engine.adopt(compiled.begin_epoch())):
                members.append(Member(engine, compiled, steps))
    return _by_program(members)


def _go_through_the_epoch(members: list[Member], turn: Turn) -> None:
    pace, validating = _lap(members, turn), []
    for engine, compiled, steps in _living(members):
        with turn(engine):
            engine.note_epoch(steps, len(members), pace)
            compiled.end_training(steps)
            if test_steps := compiled.begin_validation():
                validating.append(Member(engine, compiled, test_steps))
    for party in _by_program(validating):
        _lap(party, turn)
        for engine, compiled, steps in _living(party):
            with turn(engine):
                compiled.end_validation(steps)
    for engine, compiled, _ in _living(members):
        with turn(engine):
            compiled.end_epoch()


def _lap(members: list[Member], turn: Turn) -> float | None:
    lap = Lap(members, turn)
    with failing(turn, *members):
        lap.run(stacks=tuning.stacks(members))
    return lap.pace


def _by_program(members: Iterable[Member]) -> list[list[Member]]:
    """A callback may have changed some of the models."""
    parties: dict[tuple[str, int, str], list[Member]] = {}
    for member in members:
        key = member.steps.fingerprint, member.engine.trial.epoch, repr(member.steps.feed.identity)
        parties.setdefault(key, []).append(member)
    return list(parties.values())


def _living(members: Iterable[Member]) -> Iterator[Member]:
    return (member for member in members if not member.engine.is_gone)
