"""One model on several hosts: an executor whose every slot is a gang, of one worker on each.

    started -> addresses sent -> joined -> working -> disbanded -> lost, or started again

Commands go to all members, and reports come from the first. Whatever ends one member ends them
all, since the others would wait for it in a collective, and a framework joins others only once.
A gang that loses a host is gone for good. Its other members, with spare ones, may make a new slot.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from manyfit.devices import Placement
from manyfit.pool import HostLost, Pool, SessionEnded
from manyfit.scheduler import decisions, events
from manyfit.training.run import gang_placement
from manyfit.training.run.executors import Deliver, Executor, PoolExecutor, SlotsAdded
from manyfit.training.spec import messages
from manyfit.training.spec.gang import FAILURES, GangAddress, GangMembers
from manyfit.training.spec.trial import Serialized
from manyfit.training.trainer.gang_member import serve

#: The time that members have to import the framework and reach each other.
_SECONDS_TO_JOIN = 180.0
#: A member that has lost contact may say so before the cause is known: another's death or error.
_SECONDS_FOR_THE_CAUSE = 5.0
#: How long the last gang's trial waits for a host in place of a lost one.
_SECONDS_FOR_A_HOST = 30.0
_LOST_CONTACT = re.compile(
    r"\bGloo\b|\bNCCL\b|\bUNAVAILABLE\b|^UnavailableError|Collective ops is aborted"
    r"|[Cc]oordination service"
)

_log = logging.getLogger("manyfit")


@contextlib.contextmanager
def gangs_in(pool: Pool, size: int, at_most: int) -> Iterator[GangExecutor]:
    """Make gangs of a pool's workers, and kill those afterwards: no later task could use them."""
    with PoolExecutor(pool, at_most=sys.maxsize, is_packed=False, serves=serve) as executor:
        gang_placement.check_hosts(executor.placements, size)
        gangs = GangExecutor(executor, size, at_most)
        try:
            yield gangs
        finally:
            gangs.dismiss()


@dataclass(eq=False)
class _Gang:
    """One gang, from the start of its workers to their end."""

    slot: int
    #: Its workers' slots in the underlying executor, by rank.
    members: Sequence[int]
    #: The commands that it has been given while it could not take them.
    backlog: list[object] = field(default_factory=list)
    #: Whether the coordinator knows it to be ready, perhaps from the gang that it replaces.
    is_announced: bool = False
    is_first_in_slot: bool = False
    addresses: dict[int, GangAddress] = field(default_factory=dict)
    joined: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)
    trials: set[int] = field(default_factory=set)
    is_disbanded: bool = False
    #: What the coordinator is told when all have ended. With None, new workers take their place.
    loss: BaseException | None = None
    #: When it is lost, and why, unless it has joined or been disbanded by then.
    deadline: tuple[float, BaseException] | None = None

    @property
    def is_working(self) -> bool:
        return len(self.joined) == len(self.members) and not self.is_disbanded


class GangExecutor:
    """Runs up to `at_most` gangs, each of `size` workers that run `gang_member.serve`."""

    def __init__(
        self,
        executor: Executor,
        size: int,
        at_most: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._executor, self._size, self._at_most, self._clock = executor, size, at_most, clock
        self.placements: Sequence[Placement] = []
        self.is_packed, self.started_at = False, executor.started_at
        self._gangs: dict[int, _Gang] = {}
        #: The slot of each worker that is in a gang, and those that have yet to end outside one.
        self._slot_of: dict[int, int] = {}
        self._leaving: set[int] = set()
        self._lost_hosts: set[str | None] = set()
        self._job: messages.Job | None = None
        #: The last gang, once it has lost a host, and when the coordinator is told at the latest.
        self._awaiting_host: tuple[float, _Gang] | None = None
        self._add_slots()

    def serialize(self, obj: object) -> Serialized:
        return self._executor.serialize(obj)

    def serialize_data(self, arrays: object) -> Serialized:
        return self._executor.serialize_data(arrays)

    def start(self, slot: int, room: int | None = None) -> None:
        members = sorted(member for member, own in self._slot_of.items() if own == slot)
        self._start_gang(_Gang(slot, members, is_first_in_slot=slot not in self._gangs))

    def send(self, slot: int, command: object) -> None:
        gang = self._gangs[slot]
        if not gang.is_working:
            gang.backlog.append(command)
            return
        match command:
            case decisions.Advance(_, trials) if len(trials) > 1:
                # One by one, so that the members know which trial is running.
                for trial in trials:
                    self.send(slot, replace(command, trials=(trial,)))
                return
            case messages.Job():
                self._job = command
            case messages.OpenTrial():
                gang.trials.add(command.trial)
            case decisions.Close():
                gang.trials.discard(command.trial)
        for member in gang.members:
            self._executor.send(member, command)

    def kill(self, slot: int) -> None:
        self._disband(self._gangs[slot], RuntimeError("The workers were killed."))

    def dismiss(self) -> None:
        for slot in self._gangs:
            self.kill(slot)

    def receive(self, deliver: Deliver, timeout: float) -> None:
        now, soonest = self._clock(), self._awaiting_host[0] if self._awaiting_host else math.inf
        if soonest <= now:
            self._stop_waiting(deliver)
            return
        for gang in self._gangs.values():
            if gang.deadline and gang.deadline[0] <= now:
                self._disband(gang, gang.deadline[1])
            elif gang.deadline:
                soonest = min(soonest, gang.deadline[0])
        self._executor.receive(
            functools.partial(self._on_any, deliver), min(timeout, soonest - now)
        )

    def _add_slots(self) -> range:
        """Make gangs of the workers that are free, and return their slots."""
        everyone, before = self._executor.placements, len(self.placements)
        free = {
            member: place
            for member, place in enumerate(everyone)
            if member not in self._slot_of and place.host not in self._lost_hosts
        }
        wanted = self._at_most - len(self._slot_of) // self._size
        for members in gang_placement.gangs_among(free, self._size)[:wanted]:
            self._slot_of |= dict.fromkeys(members, len(self.placements))
            self.placements = [
                *self.placements,
                gang_placement.as_one([everyone[n] for n in members]),
            ]
        return range(before, len(self.placements))

    def _grow(self, deliver: Deliver) -> None:
        if slots := self._add_slots():
            for slot in slots:
                self.start(slot)
            deliver(slots[0], SlotsAdded(slots))
            self._stop_waiting(deliver)

    def _stop_waiting(self, deliver: Deliver) -> None:
        if self._awaiting_host:
            (_, gang), self._awaiting_host = self._awaiting_host, None
            deliver(gang.slot, SessionEnded(gang.loss))

    def _start_gang(self, gang: _Gang) -> None:
        self._gangs[gang.slot] = gang
        for member in gang.members:
            self._executor.start(member)

    def _disband(self, gang: _Gang, loss: BaseException | None) -> None:
        gang.loss, gang.deadline = gang.loss or loss, None
        if not gang.is_disbanded:
            gang.is_disbanded = True
            # The first goes last, since a member that outlives it prints a long error.
            for member in reversed(gang.members):
                if member not in gang.ended:
                    self._executor.kill(member)

    def _on_any(self, deliver: Deliver, member: int, message: object) -> None:
        if isinstance(message, SessionEnded) and isinstance(message.error, HostLost):
            self._lost_hosts.add(self._executor.placements[member].host)
        if isinstance(message, SlotsAdded):  # They have been started, whether or not in a gang.
            self._leaving.update(message.slots)
            for each in message.slots:
                self._executor.kill(each)
            self._grow(deliver)
        elif member not in self._leaving:
            self._on_message(self._gangs[self._slot_of[member]], member, message, deliver)
        elif isinstance(message, SessionEnded):
            self._leaving.remove(member)

    def _on_message(self, gang: _Gang, member: int, message: object, deliver: Deliver) -> None:
        if isinstance(message, SessionEnded):
            self._on_ended(gang, member, message.error, deliver)
        elif not isinstance(message, (GangAddress, messages.Ready, *FAILURES)):
            if isinstance(message, events.Ended):
                gang.trials.discard(message.trial)
            deliver(gang.slot, message)
        elif gang.is_disbanded:
            pass
        elif isinstance(message, GangAddress):
            self._on_address(gang, member, message)
        elif isinstance(message, messages.Ready):
            self._on_joined(gang, member, deliver)
        else:
            self._on_failure(gang, message, deliver)

    def _on_address(self, gang: _Gang, member: int, address: GangAddress) -> None:
        if address.has_framework and gang.is_first_in_slot:  # A warm worker of the user's pool.
            self._disband(gang, None)
            return
        gang.addresses[member] = address
        if len(gang.addresses) < len(gang.members):
            return
        ports = tuple(
            (self._executor.placements[m].address, gang.addresses[m].port) for m in gang.members
        )
        for rank, each in enumerate(gang.members):
            self._executor.send(each, GangMembers(rank, ports))
        gang.deadline = self._clock() + _SECONDS_TO_JOIN, _unreachable(GangMembers(0, ports))

    def _on_joined(self, gang: _Gang, member: int, deliver: Deliver) -> None:
        gang.joined.add(member)
        if not gang.is_working:
            return
        backlog, gang.backlog, gang.deadline = gang.backlog, [], None
        for command in backlog:
            self.send(gang.slot, command)
        if not gang.is_announced:
            gang.is_announced = True
            deliver(gang.slot, messages.Ready())

    def _on_failure(self, gang: _Gang, report: events.Report, deliver: Deliver) -> None:
        if isinstance(report, messages.Failed) and _is_lost_contact(report):
            due = self._clock() + _SECONDS_FOR_THE_CAUSE
            gang.deadline = gang.deadline or (due, report.failure.exception())
            return
        takes_others = bool(gang.trials - {report.trial})
        loss = RuntimeError("Another trial failed on its hosts.") if takes_others else None
        self._disband(gang, loss)
        gang.backlog = [self._job]
        deliver(gang.slot, report)

    def _on_ended(
        self, gang: _Gang, member: int, error: BaseException | None, deliver: Deliver
    ) -> None:
        gang.ended.add(member)
        if isinstance(error, HostLost):
            gang.loss = error
        if not gang.is_disbanded:
            self._disband(gang, error or RuntimeError("A worker left the run."))
        if len(gang.ended) < len(gang.members):
            return
        hosts = {self._executor.placements[each].host for each in gang.members}
        if lost := hosts & self._lost_hosts:
            if not isinstance(gang.loss, HostLost):
                gang.loss = HostLost(f"The host {lost.pop()} was lost.")
            for each in gang.members:
                del self._slot_of[each]
            self._grow(deliver)  # First, so that its trial has somewhere to go.
        if not self._slot_of:
            _log.warning("%s Waiting %g s for another.", gang.loss, _SECONDS_FOR_A_HOST)
            self._awaiting_host = self._clock() + _SECONDS_FOR_A_HOST, gang
        elif gang.loss is None:
            self._start_gang(_Gang(gang.slot, gang.members, gang.backlog, gang.is_announced))
        else:
            deliver(gang.slot, SessionEnded(gang.loss))


def _is_lost_contact(report: messages.Failed) -> bool:
    return bool(_LOST_CONTACT.search(f"{report.failure.name}: {report.failure.message}"))


def _unreachable(members: GangMembers) -> TimeoutError:
    return TimeoutError(
        f"The workers at {', '.join(members.addresses)} did not reach each other within "
        f"{_SECONDS_TO_JOIN:g} s. For `hosts_per_task`, no firewall may stand between the hosts."
    )
