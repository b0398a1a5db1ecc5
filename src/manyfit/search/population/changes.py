"""The least that turns one state of a member into another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from manyfit.runs.names import describe
from manyfit.search.population.population_run import PopulationRun
from manyfit.search.population.state import MemberState, differing, first_difference, is_same
from manyfit.training.spec.errors import SkipTrial
from manyfit.training.spec.member_commands import (
    GetShapes,
    IsLearningRate,
    MemberCommand,
    UpdateMember,
)
from manyfit.training.spec.trial import OptimizerSpec


def check_in_step(params: Mapping[str, Any]) -> None:
    for name in ("epochs", "initial_epoch"):
        if name in params:
            raise ValueError(
                f"The members of a population train in step, so `{name}` cannot be a parameter."
            )


class Changes:
    """Finds out how a member can be changed. `ask` has it, or another, answer a command now."""

    def __init__(self, run: PopulationRun, ask: Callable[[int, MemberCommand], Any]) -> None:
        self._run, self._ask = run, ask
        #: By builder, parameter and other parameters: whether it is only the learning rate.
        self._answers: list[tuple[Any, str, dict[str, Any], bool]] = []
        self._valid_optimizers: set[str] = set()

    def check_params(self, member: int, state: MemberState, params: dict[str, Any]) -> None:
        """Raise unless the member can go on with these parameters."""
        check_in_step(params)
        spec = self._run.plan_at(member, params, None).spec
        changed = differing(state.params, params) & set(spec.takes.get("model", ()))
        if not changed or self.keeps_the_model(member, state.params, params):
            return
        point = ", ".join(f"{name}={describe(params[name])}" for name in sorted(changed))
        try:
            shapes = self._ask(member, GetShapes(spec))
        except SkipTrial as skip:
            raise ValueError(f"The builder skips {point}: {skip}") from None
        has_weights = state.trained is not None or state.weights is not None
        if has_weights and state.layout is not None and shapes != state.layout.shapes:
            raise ValueError(
                f"{point} makes another architecture "
                f"({first_difference(shapes, state.layout.shapes)}), so {spec.name} could not keep "
                "its weights. Copy a member that has that architecture."
            )

    def check_optimizer(self, member: int, state: MemberState, optimizer: OptimizerSpec) -> None:
        if optimizer.program not in self._valid_optimizers:
            spec = self._run.plan_at(member, state.params, optimizer).spec
            self._ask(member, GetShapes(spec))
            self._valid_optimizers.add(optimizer.program)

    def fits_in_place(self, member: int, old: MemberState, new: MemberState) -> bool:
        """Return whether two states differ only in variables. It may take a round to find out."""
        if self._run.trial_table[member].has_ended or (old.trained and not new.trained):
            return False
        if _program(old.optimizer) != _program(new.optimizer):
            return False
        if new.restarts_optimizer and new.optimizer is None:
            return False
        origins = old.params, (new.trained or old).params
        return all(self.keeps_the_model(member, params, new.params) for params in origins)

    def prepare(
        self, member: int, old: MemberState, new: MemberState, epoch: int, in_place: bool
    ) -> MemberCommand:
        """Plan the member anew, and return the command that does the rest."""
        run, trained = self._run, new.trained
        planned = run.plan_at(member, new.params, new.optimizer)
        changed = differing((trained or old).params, new.params)
        former = learning_rate = None
        if in_place:
            run.trial_table.replan(member, planned)
            if changed and new.optimizer is None:
                learning_rate = new.params[min(changed)]
        else:
            if trained is not None and changed:
                former = run.plan_at(member, trained.params, new.optimizer).spec
            run.rebuild(member, planned)
        has_it_already = in_place and trained is old.trained
        return UpdateMember(
            epoch=epoch,
            params=planned.spec.params,
            snapshot=None if trained is None or has_it_already else trained.snapshot,
            layout=new.layout,
            former=former,
            keeps_optimizer_state=not new.restarts_optimizer,
            keeps_callback_states=changed.isdisjoint(planned.spec.takes.get("callbacks", ())),
            optimizer=new.optimizer if in_place else None,
            learning_rate=learning_rate,
            weights=new.weights,
            logs=new.metrics if new.amends_history else None,
        )

    def keeps_the_model(self, member: int, old: dict[str, Any], new: dict[str, Any]) -> bool:
        """Return whether two points differ at most in what is only the learning rate."""
        if not (changed := differing(old, new)):
            return True
        name, *others = changed
        if others or not (isinstance(old.get(name), float) and isinstance(new.get(name), float)):
            return False
        planned = self._run.plan_at(member, new, None)
        takers = [role for role, names in planned.spec.takes.items() if name in names]
        if "model" not in takers or not {"model", "after"}.issuperset(takers):
            return False
        if name in planned.spec.options:
            return False
        rest = {key: new[key] for key in planned.spec.takes["model"] if key != name}
        for builder, asked, beside, is_only_rate in self._answers:
            if builder is planned.model and asked == name and is_same(beside, rest):
                return is_only_rate
        is_only_rate = bool(self._ask(member, IsLearningRate(planned.spec, name)))
        self._answers.append((planned.model, name, rest, is_only_rate))
        return is_only_rate


def _program(optimizer: OptimizerSpec | None) -> str | None:
    return None if optimizer is None else optimizer.program
