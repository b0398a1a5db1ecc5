"""A gang's life, on an executor that only takes notes."""

from collections import deque
from types import SimpleNamespace

import pytest

import manyfit
from kit import X, Y, mlp
from manyfit.cluster.allocation import Resources, allocate
from manyfit.devices import Placement
from manyfit.pool import HostLost, SessionEnded
from manyfit.scheduler import decisions, events
from manyfit.serialization import Failure
from manyfit.training.run import executor_setup, gang_placement, gangs
from manyfit.training.run.executors import SlotsAdded
from manyfit.training.run.fit import arguments_of
from manyfit.training.spec import messages
from manyfit.training.spec.gang import GangAddress, GangMembers
from manyfit.training.trainer.gang_member import FirstMemberConnection, LaterMemberConnection

JOB = messages.Job(None, "loss", False, "auto", False, "auto", "data", has_many_trials=True)
KILLED = RuntimeError("killed")


def on(hosts):
    return [Placement(("cpu",), 1, host=host, address=f"10.0.0.{ord(host)}") for host in hosts]


def opening(trial):
    return messages.OpenTrial(trial, 1, None, None, None)


def failed(trial, error):
    return messages.Failed(trial, 1, Failure.capture(error), is_setup_error=False)


class Bench:
    """The executor under one gang of two, and the coordinator above it."""

    started_at = 0.0

    def __init__(self, hosts="ab"):
        self.placements, self.inbox = on(hosts), deque()
        self.starts, self.sent, self.heard = [], {}, []
        self.now = 0.0
        self.gangs = gangs.GangExecutor(self, size=2, at_most=1, clock=lambda: self.now)
        self.gangs.start(0)
        self.gangs.send(0, JOB)

    def start(self, slot):
        self.starts.append(slot)
        self.sent[slot] = []

    def send(self, slot, command):
        self.sent[slot].append(command)

    def kill(self, slot):
        self.inbox.append((slot, SessionEnded(KILLED)))

    def receive(self, deliver, timeout):
        while self.inbox:
            deliver(*self.inbox.popleft())

    def say(self, *said):
        """Have members say these things, and return what the coordinator hears."""
        self.inbox.extend(said)
        self.heard = []
        self.gangs.receive(lambda slot, message: self.heard.append(message), 0)
        return self.heard

    def join(self, members=(0, 1)):
        self.say(*((n, GangAddress(7000 + n, has_framework=False)) for n in members))
        return self.say(*((n, messages.Ready()) for n in members))


@pytest.fixture
def working():
    bench = Bench()
    bench.join()
    bench.gangs.send(0, opening(0))
    return bench


def test_members_learn_ranks_and_addresses_and_then_all_get_each_command():
    bench = Bench()
    assert bench.join() == [messages.Ready()]
    bench.gangs.send(0, opening(0))
    ports = ("10.0.0.97", 7000), ("10.0.0.98", 7001)
    assert bench.sent == {rank: [GangMembers(rank, ports), JOB, opening(0)] for rank in (0, 1)}
    assert GangMembers(0, (("fd00::1", 5), ("a", 6))).addresses == ["[fd00::1]:5", "a:6"]


def test_only_the_first_member_reports_waits_at_rungs_and_has_the_trials_folder(tmp_path):
    order, said = messages.OpenTrial(0, 1, None, tmp_path, None, rungs=(1, 3)), []
    connection = SimpleNamespace(receive=lambda: order, send=said.append, poll=lambda: True)
    helper, failure = LaterMemberConnection(connection, 1, *on("b")), failed(0, KeyError())
    for report in (messages.Checkpoint(0, 1, None), failure, events.Paused(0, 1, 1)):
        helper.send(report)
    own = helper.receive()
    assert (said, own.rungs, helper.poll()) == ([failure], (), False)
    assert list(tmp_path.iterdir()) == [own.directory]


def test_the_first_member_sees_a_stop_early_only_while_the_others_run_that_trial(working):
    stops = [decisions.Stop(0, trial, decisions.Cause.OUT_OF_TIME) for trial in (1, 0)]
    working.gangs.send(0, decisions.Advance(0, (0, 1), 5))
    one_by_one = [decisions.Advance(0, (trial,), 5) for trial in (0, 1)]
    assert working.sent[0][-2:] == working.sent[1][-2:] == one_by_one
    coming = deque([*one_by_one, *stops])
    first = FirstMemberConnection(
        SimpleNamespace(receive=coming.popleft, poll=lambda: bool(coming))
    )
    for advance, stop in zip(one_by_one, reversed(stops), strict=True):
        assert (first.receive(), first.poll()) == (advance, True)
        assert (first.receive(), first.poll()) == (stop, False)


def test_a_death_is_one_lost_worker_after_the_last_checkpoint(working):
    death, checkpoint = SessionEnded(RuntimeError("SIGSEGV")), messages.Checkpoint(0, 1, None)
    assert working.say((1, death), (0, checkpoint)) == [checkpoint, death]
    assert working.starts == [0, 1]


def test_after_a_failure_on_any_host_the_next_trial_gets_new_workers(working):
    first, second = failed(0, KeyError("a")), failed(0, KeyError("b"))
    assert working.say((1, first), (0, second)) == [first]
    working.gangs.send(0, opening(1))
    assert (working.join(), working.starts) == ([], [0, 1, 0, 1])
    assert working.sent[0][1:] == working.sent[1][1:] == [JOB, opening(1)]


def test_a_failure_costs_the_gangs_other_trials_their_worker_unless_they_have_left(working):
    for trial in (1, 2):
        working.gangs.send(0, opening(trial))
    working.gangs.send(0, decisions.Close(0, 1))
    working.say((0, events.Ended(2, 1)))
    assert len(working.say((0, failed(0, KeyError())))) == 1
    working.join()
    for trial in (3, 4):
        working.gangs.send(0, opening(trial))
    assert list(map(type, working.say((0, failed(3, KeyError()))))) == [
        messages.Failed,
        SessionEnded,
    ]


def test_a_kill_while_new_workers_start_is_answered(working):
    working.say((0, failed(0, MemoryError())))
    working.gangs.kill(0)
    assert list(map(type, working.say())) == [SessionEnded]


@pytest.mark.parametrize("cause", [SessionEnded(KILLED), failed(0, KeyError("mine")), None])
def test_lost_contact_is_never_the_trials_failure(working, cause):
    reset = RuntimeError("Gloo all-reduce failed: Connection reset by peer")
    assert working.say((0, failed(0, reset))) == []
    if cause is None:
        working.now += 10
        assert [str(ended.error) for ended in working.say()] == [str(reset)]
    else:
        assert working.say((1, cause)) == [cause]


@pytest.mark.parametrize("third", ["spare", "joins first", "joins later"])
def test_a_lost_hosts_place_goes_to_another(third):
    def joins():
        bench.placements += on("c")
        bench.start(2)
        return bench.say((2, SlotsAdded([2])), (2, GangAddress(1, has_framework=False)))

    bench, lost = Bench("abc" if third == "spare" else "ab"), SessionEnded(HostLost("b is gone"))
    bench.join()
    assert third != "joins first" or joins() == []
    if third == "joins later":
        assert (bench.say((1, lost)), joins()) == ([], [SlotsAdded(range(1, 2)), lost])
    else:
        assert bench.say((1, lost)) == [SlotsAdded(range(1, 2)), lost]
    assert bench.join([0, 2]) == [messages.Ready()]
    assert [each.label for each in bench.gangs.placements] == ["a/cpu,b/cpu", "a/cpu,c/cpu"]


def test_the_wait_for_another_host_is_announced_and_ends(working, caplog):
    lost = SessionEnded(HostLost("b is gone."))
    assert working.say((1, lost)) == working.say() == []
    assert "b is gone. Waiting 30 s for another." in caplog.text
    working.now += 31
    assert (working.say(), working.say()) == ([lost], [])


def test_hosts_that_cannot_reach_each_other_are_named():
    bench = Bench()
    bench.say((0, GangAddress(1, has_framework=False)), (1, GangAddress(2, has_framework=False)))
    bench.now += 1000
    (ended,) = bench.say()
    assert "10.0.0.97:1, 10.0.0.98:2 did not reach each other" in str(ended.error)


def test_a_warm_worker_is_replaced_once():
    bench = Bench()
    for _ in range(2):  # An initializer may import the framework in every worker.
        bench.say((0, GangAddress(1, has_framework=True)), (1, GangAddress(2, has_framework=True)))
    assert bench.say((0, messages.Ready()), (1, messages.Ready())) == [messages.Ready()]
    assert (bench.starts, bench.sent[1][1:]) == ([0, 1, 0, 1], [JOB])


@pytest.mark.parametrize(
    ("hosts", "size", "count"), [("abab", 2, 2), ("aabc", 2, 2), ("aaab", 2, 1), ("abcabc", 2, 3)]
)
def test_there_are_as_many_gangs_as_can_be_each_on_different_hosts(hosts, size, count):
    found = gang_placement.gangs_among(dict(enumerate(on(hosts))), size)
    assert [len({hosts[slot] for slot in gang}) for gang in found] == [size] * count
    assert len({slot for gang in found for slot in gang}) == size * count


@pytest.mark.parametrize(
    ("trials", "options", "hosts", "workers"),
    [
        (1, {"hosts_per_task": 3, "devices": "cpu"}, [(100, 0), (1, 0), (1, 0)], [1, 1, 1]),
        (3, {"hosts_per_task": 2, "devices": "cpu"}, [(64, 0), (4, 0)], [3, 3]),
        (9, {"hosts_per_task": 2, "processes": 5}, [(8, 8), (8, 2)], [2, 2]),
        (1, {"hosts_per_task": 2, "gpus_per_task": 2}, [(8, 1), (8, 8), (8, 2), (8, 2)], [1, 1]),
    ],
)
def test_a_cluster_is_asked_for_whole_gangs_and_no_gpu_is_packed(
    monkeypatch, trials, options, hosts, workers
):
    class Asked(Exception):
        pass

    def connect(engine, request):
        raise Asked(request)

    monkeypatch.setattr("manyfit.pool.interface.connect", connect)
    given = arguments_of(mlp, X, Y, cluster="ray", **options)
    with pytest.raises(Asked) as asked, executor_setup.start_executor(trials, given):
        pass
    (request,) = asked.value.args
    claims = allocate(request, {str(n): Resources(*host) for n, host in enumerate(hosts)})
    assert [claim.request.limit for claim in claims.values()] == workers
    assert request.per_gpu == 1


def test_pytorch_is_refused_before_any_worker_starts(monkeypatch):
    monkeypatch.setattr(gang_placement, "keras_backend", lambda: "torch")
    monkeypatch.delattr("manyfit.pool.interface.connect")
    with pytest.raises(ValueError, match="JAX or TensorFlow, and this is its torch backend"):
        manyfit.fit(mlp, X, Y, hosts_per_task=2, cluster="ray")


def test_what_the_hosts_cannot_meet_is_refused(monkeypatch):
    monkeypatch.delattr("manyfit.pool.interface.connect")
    with pytest.raises(ValueError, match=r"needs 3 hosts .* only on a/cpu, b/cpu\."):
        gang_placement.check_hosts(on("aab"), 3)
    with pytest.raises(ValueError, match="this pool has none"):
        gang_placement.check_hosts([Placement(("cpu",), 1)] * 2, 2)
    for options, words in [
        ({}, 'Pass `cluster="ray"`'),
        ({"processes": 0}, 'Pass `cluster="ray"`'),
        ({"cluster": "ray", "processes": 1}, "processes=1 allows fewer"),
        ({"cluster": "ray", "split": "model"}, "only among the GPUs of one host"),
    ]:
        with pytest.raises(ValueError, match=words):
            manyfit.fit(mlp, X, Y, hosts_per_task=2, **options)
