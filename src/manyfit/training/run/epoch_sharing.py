"""Has trials of one identity train the epochs that they have in common once.

A worker proves a trial's identity as it opens it. The first such trial leads: it trains, and sends
a snapshot at its end and wherever a trial of its family would end. A later one takes over the
longest of those that it can use, and waits if a longer one is on its way.

A family is only a guess from the parameters. It decides which snapshots there are, never who gets
them.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from manyfit.runs import progress
from manyfit.scheduler import Scheduler, events
from manyfit.training.pruning.pruner import Pruner
from manyfit.training.run.beginnings import Beginning, Beginnings
from manyfit.training.run.trial_table import TrialTable
from manyfit.training.spec.messages import (
    Checkpoint,
    EpochLogged,
    Finished,
    Identified,
    OpenTrial,
    TakeOver,
)
from manyfit.training.spec.order import family_of


@dataclass(eq=False)
class _Attempt:
    """One opening of a trial."""

    slot: int
    began: float
    epochs: int
    #: The epochs after which it sends a snapshot if it leads.
    milestones: frozenset[int]
    logged: list[EpochLogged] = field(default_factory=list)
    opened: Identified = field(init=False)

    def will_leave(self, after: int, up_to: int) -> bool:
        """Tell whether a snapshot of an epoch between these is yet to come."""
        first = max(after + 1, self.logged[-1].epoch if self.logged else 0)
        return any(first <= epoch <= up_to for epoch in self.milestones)


class EpochSharing:
    """Hears what happens to a run's trials, and acts on that in `settle`."""

    def __init__(
        self,
        table: TrialTable,
        scheduler: Scheduler,
        pruner: Pruner,
        *,
        send: Callable[[int, object], None],
        watch: Callable[[progress.Progress], None],
    ) -> None:
        self._table, self._scheduler, self._pruner = table, scheduler, pruner
        self._send, self._watch = send, watch
        self._families: dict[int, Hashable] = {}
        self._identities: dict[int, str] = {}
        self._sizes: Counter[Hashable] = Counter()
        #: By family and by identity, the trials that have yet to begin training.
        self._unbegun: dict[Hashable, set[int]] = {}
        self._beginnings = Beginnings()
        self._opening: dict[int, _Attempt] = {}
        self._leading: dict[int, _Attempt] = {}
        self._waiting: dict[str, dict[int, _Attempt]] = {}
        #: Until when each waiting trial keeps its worker from other work. Building it anew would
        #: cost more than such a short wait.
        self._patience: dict[int, float] = {}
        #: The identities whose waiting trials have news, and those whose leader has let them down.
        self._changed: set[str] = set()
        self._let_down: set[str] = set()
        self._reasons: dict[int, str] = {}

    @property
    def next_deadline(self) -> float:
        """The time at which `settle` is due, if nothing else happens."""
        return min(self._patience.values(), default=math.inf)

    def on_added(self, trials: Iterable[int]) -> None:
        for trial in trials:
            family = self._families[trial] = family_of(self._table[trial].planned)
            self._sizes[family] += 1
            self._unbegun.setdefault(family, set()).add(trial)

    def prepare(self, slot: int, order: OpenTrial) -> OpenTrial:
        """Return the order with what the trial's family needs of it."""
        if order.snapshot is not None:
            return order
        family, epochs = self._families[order.trial], order.spec.options["epochs"]
        ends = (
            self._table[n].planned.spec.options["epochs"] for n in self._unbegun.get(family, ())
        )
        milestones = frozenset({epochs, *(end for end in ends if end < epochs)})
        self._opening[order.trial] = _Attempt(slot, time.monotonic(), epochs, milestones)
        self._reasons.pop(order.trial, None)
        return replace(order, milestones=milestones, has_relatives=self._sizes[family] > 1)

    def on_identified(self, report: Identified) -> None:
        """Take in a report that the scheduler hears of only from here."""
        trial, identity, now = report.trial, report.identity, time.monotonic()
        attempt = self._waiting.setdefault(identity, {})[trial] = self._opening.pop(trial)
        attempt.opened, self._identities[trial] = report, identity
        is_alone = len(self._scheduler.attempts_in(attempt.slot)) == 1
        self._patience[trial] = now + (now - attempt.began if is_alone else 0)
        self._unbegun.setdefault(identity, set()).add(trial)
        self._changed.add(identity)

    def on_epoch(self, logged: EpochLogged) -> None:
        if leader := self._leading.get(logged.trial):
            leader.logged.append(logged)
            if logged.epoch - 1 in leader.milestones:  # It may have had no snapshot to send.
                self._changed.add(leader.opened.identity)

    def on_checkpoint(self, report: Checkpoint) -> None:
        if report.metric_values is not None and (leader := self._leading.get(report.trial)):
            self._keep(leader, report, is_last=False)

    def on_finished(self, report: Finished) -> Finished:
        """Return the report, with what the trial has taken over in its `engine_reason`."""
        if report.snapshot and (leader := self._leading.pop(report.trial, None)):
            self._keep(leader, report, is_last=report.has_stopped_itself)
        self.on_gone(report.trial)
        if (reason := self._reasons.pop(report.trial, None)) and report.history:
            return replace(report, engine_reason=f"{report.engine_reason}; {reason}")
        return report

    def on_gone(self, trial: int) -> None:
        """Hear that a trial has ended, or has lost its place."""
        self._opening.pop(trial, None)
        self._patience.pop(trial, None)
        self._stop_waiting(trial)
        self._stop_expecting(trial)
        if leader := self._leading.pop(trial, None):
            # The next would probably fare the same, and the others wait for each in turn.
            self._let_down.add(leader.opened.identity)
            self._changed.add(leader.opened.identity)

    def settle(self) -> Iterator[events.Event]:
        """Yield what the scheduler has to hear: who goes on, and who waits."""
        while self._changed:
            waiting = self._waiting.get(self._changed.pop(), {})
            for trial, attempt in sorted(waiting.items(), key=lambda item: -item[1].epochs):
                if trial in waiting and not self._is_worth_waiting(attempt):
                    yield self._release(trial, attempt)
        now = time.monotonic()
        for trial in [trial for trial, end in self._patience.items() if end <= now]:
            if self._patience.pop(trial, None) is not None:
                opened = self._waiting[self._identities[trial]][trial].opened
                yield replace(opened, waits=True)

    def _is_worth_waiting(self, attempt: _Attempt) -> bool:
        identity = attempt.opened.identity
        # Under a time limit the leader may be cut off, and the trial would have trained meanwhile.
        if self._scheduler.has_time_limit or identity in self._let_down:
            return False
        best = self._beginnings.longest(identity, attempt.epochs)
        if best and best.is_last:
            return False
        done = best.epoch if best else attempt.opened.epoch
        leaders = (each for each in self._leading.values() if each.opened.identity == identity)
        return any(leader.will_leave(done, attempt.epochs) for leader in leaders)

    def _release(self, trial: int, attempt: _Attempt) -> events.Event:
        opened, has_waited = attempt.opened, self._patience.pop(trial, None) is None
        self._stop_waiting(trial)
        if self._scheduler.is_stale(opened):  # It has given up its worker, and will be built anew.
            return events.Recalled(trial, opened.epoch)
        self._stop_expecting(trial)
        self._leading[trial] = attempt
        if beginning := self._beginning_for(trial, attempt):
            self._hand_over(trial, attempt, beginning)
            size = 1 if _is_whole(beginning, attempt) else opened.group_size
            opened = replace(opened, epoch=beginning.epoch, group_size=size)
        return events.Recalled(trial, opened.epoch) if has_waited else opened

    def _beginning_for(self, trial: int, attempt: _Attempt) -> Beginning | None:
        """Return the longest beginning whose rungs the trial passes, as if it had trained them."""
        identity, planned = attempt.opened.identity, self._table[trial].planned
        if (best := self._beginnings.longest(identity, attempt.epochs)) is None:
            return None
        rungs = self._pruner.rungs(planned)
        for logged in best.logged:
            self._pruner.on_epoch(planned, logged)
            is_over = logged.epoch == best.epoch and _is_whole(best, attempt)
            if logged.epoch in rungs and not is_over and not self._pruner.goes_on(planned, logged):
                # It needs the model of that epoch, where it will hear the same again.
                return self._beginnings.longest(identity, logged.epoch - 1)
        return best

    def _hand_over(self, trial: int, attempt: _Attempt, beginning: Beginning) -> None:
        record = self._table[trial]
        self._send(attempt.slot, TakeOver(trial, beginning.snapshot, beginning.metric_values))
        attempt.logged = list(beginning.logged)
        for logged in beginning.logged:
            record.logs.append(dict(logged.logs))
            self._watch(progress.EpochEnded(record.planned.spec.name, logged.epoch, logged.logs))
        first, last = beginning.logged[0].epoch, beginning.epoch
        epochs = f"epoch {last}" if first == last else f"epochs {first} to {last}"
        self._reasons[trial] = f"{epochs} shared with trial {beginning.name}"

    def _keep(self, leader: _Attempt, report: Checkpoint | Finished, *, is_last: bool) -> None:
        assert report.snapshot is not None
        trial, identity = report.trial, leader.opened.identity
        self._changed.add(identity)
        if report.snapshot.planned_epochs is not None:  # A callback has told the lengths apart.
            self._let_down.add(identity)
            return
        beginning = Beginning(
            identity,
            self._table[trial].planned.spec.name,
            self._families[trial],
            tuple(leader.logged),
            report.snapshot,
            report.metric_values or (),
            is_last,
        )
        self._beginnings.keep(beginning, self._is_expected)

    def _is_expected(self, beginning: Beginning) -> bool:
        return beginning.family in self._unbegun or beginning.identity in self._unbegun

    def _stop_waiting(self, trial: int) -> None:
        if waiting := self._waiting.get(identity := self._identities.get(trial, "")):
            waiting.pop(trial, None)
            if not waiting:
                del self._waiting[identity]

    def _stop_expecting(self, trial: int) -> None:
        for key in self._families.get(trial), self._identities.pop(trial, None):
            if trials := self._unbegun.get(key):
                trials.discard(trial)
                if not trials:
                    del self._unbegun[key]


def _is_whole(beginning: Beginning, attempt: _Attempt) -> bool:
    return beginning.is_last or beginning.epoch == attempt.epochs
