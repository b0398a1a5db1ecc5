import dataclasses
import gc
import inspect
import linecache
import multiprocessing
import os
import pickle
import queue
import random
import subprocess
import sys
import threading
import time
import traceback
import warnings
import xml.dom.minidom
from multiprocessing.pool import MaybeEncodingError, RemoteTraceback

import numpy as np
import pytest

import manyfit
from leaks import eventually
from manyfit.serialization import Payload, serialize, serialize_to_keep
from manyfit.serialization.definitions import flatten_code
from manyfit.training.inspection.fingerprints import Fingerprinter


def in_a_cell(source, name="<cell 1>"):
    """The namespace after running `source` as a notebook does: in no file, and as `__main__`."""
    source = inspect.cleandoc(source) + "\n"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


# Functions and classes


def test_closures_that_shared_a_variable_still_do(pool):
    count = 0

    def bump():
        nonlocal count
        count += 1

    assert pool.apply(lambda: (bump(), bump(), count)[-1]) == 2
    assert count == 0


def test_a_submodule_that_the_caller_imported_is_there(pool):
    assert pool.apply(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"


def test_a_cells_source_is_there_for_inspect_and_tracebacks(pool):
    cell = in_a_cell("""
        import inspect
        def divide(n):
            return inspect.getsource(divide) if n else 1 / n  # The culprit.
        """)
    assert pool.apply(cell["divide"], (1,)) == inspect.getsource(cell["divide"])
    with pytest.raises(ZeroDivisionError) as caught:
        pool.apply(cell["divide"], (0,))
    assert type(caught.value.__cause__) is RemoteTraceback
    lines = caught.value.__cause__.tb.strip().splitlines()
    assert lines[1] == '  File "<cell 1>", line 3, in divide'
    assert lines[2].endswith("# The culprit.")


class Wrapper:
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


class SlottedWrapper:
    __slots__ = ("wrapped",)
    __init__, __getattr__ = Wrapper.__init__, Wrapper.__getattr__


class Options(dict):
    __getattr__ = dict.__getitem__


def test_an_object_that_passes_on_its_attributes_travels_both_ways(pool):
    options = Options(real=1)
    options.note = "kept"
    given = [Wrapper(2), SlottedWrapper(3), options, Wrapper(random.Random(0))]
    *numbers, generator = pool.apply(list, (given,))
    assert [each.real for each in numbers] == [2, 3, 1]
    assert numbers[-1].note == "kept"
    assert (type(generator), generator.random()) == (Wrapper, given[-1].random())


def test_an_instance_of_a_cells_class_with_slots_comes_back(pool):
    cell = in_a_cell("""
        import collections, dataclasses, typing
        class Row(typing.NamedTuple):
            x: int
        class Pair(collections.namedtuple("Pair", "x y")):
            __slots__ = ()
        @dataclasses.dataclass(slots=True)
        class Point:
            x: int = 0
        class Secret:
            __slots__ = "__kept", "__weakref__"
            def __init__(self): self.__kept = 5
            def kept(self): return self.__kept
        """)
    assert pool.apply(cell["Point"], (3,)) == cell["Point"](3)
    assert pool.apply(cell["Secret"]).kept() == 5
    assert pool.apply(cell["Row"], (3,)).x == pool.apply(cell["Pair"], (2, 3)).y == 3


def test_a_class_that_comes_back_still_sees_its_globals(pool):
    cell = in_a_cell("""
        RATE = 1
        class Job:
            def rate(self):
                return RATE
        def local():
            class Local(Job):
                def rate(self):
                    return -RATE
            return Local()
        """)
    job, local = pool.apply(lambda *both: both, (cell["Job"](), cell["local"]()))
    cell["RATE"] = 2
    assert type(job) is cell["Job"]
    assert (job.rate(), local.rate()) == (2, -2)
    assert pool.apply(job.rate) == 2


def test_a_task_can_pickle_the_scripts_classes(pool):
    cell = in_a_cell("""
        import dataclasses, enum, pickle
        class Mode(enum.Enum):
            FAST = 1
        @dataclasses.dataclass
        class Point:
            mode: Mode
        def round_trip():
            return pickle.loads(pickle.dumps(Point(Mode.FAST)))
        """)
    assert pool.apply(cell["round_trip"]) == cell["Point"](cell["Mode"].FAST)


def test_every_item_of_a_long_chunk_can_pickle_the_scripts_functions(pool):
    cell = in_a_cell("""
        import pickle
        def round_trip(_):
            return pickle.loads(pickle.dumps(round_trip)) is round_trip
        """)
    assert pool.map(cell["round_trip"], range(70), chunksize=70) == [True] * 70


def test_a_scripts_cached_and_decorated_functions_travel(pool):
    cell = in_a_cell("""
        import contextlib, functools, typing
        Index = typing.NewType("Index", int)
        @functools.cache
        def fibonacci(n: Index):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @functools.singledispatch
        def size(thing):
            return len(thing)
        size.register(int, lambda n: n)
        @contextlib.contextmanager
        def given(value):
            yield value
        class Table:
            @functools.cached_property
            def rows(self):
                with given(size(40) + size("x" * 40)) as n:
                    return fibonacci(n)
        """)
    assert pool.apply(lambda table: table.rows, (cell["Table"](),)) == 23416728348467685


def test_a_payload_opens_as_a_fresh_copy_each_time_and_travels_unopened(pool):
    payload = serialize({"items": [1]})
    payload.open()["items"].append(2)
    assert pool.apply(lambda payload: payload.open(), (payload,)) == {"items": [1]}


def test_a_payload_to_keep_opens_in_a_worker_that_never_saw_its_classes(pool):
    cell = in_a_cell("class State: best = 0.5")
    frames = pool.apply(lambda state: serialize_to_keep(state).frames, (cell["State"](),))
    with manyfit.Pool(1) as other:
        assert other.apply(lambda: Payload(frames).open().best) == 0.5


@pytest.mark.parametrize(
    "imports",
    [
        "from random import random",
        "from numpy.random import random",
        "from scipy.stats import norm; random = norm.rvs",
    ],
)
def test_a_function_imported_by_name_draws_from_the_workers_own_generator(pool, imports):
    cell = in_a_cell(f"{imports}\ndef draw(_): return random()")
    assert len(set(pool.map(cell["draw"], range(8)))) == 8


def test_an_environ_imported_by_name_is_the_workers_own(pool):
    cell = in_a_cell("from os import environ\ndef pin(): return environ['CUDA_VISIBLE_DEVICES']")
    assert pool.apply(cell["pin"]) == pool.apply(os.getenv, ("CUDA_VISIBLE_DEVICES",))


# The initializer


def test_an_initializer_may_bind_the_callers_value_or_a_functions_attribute():
    cell = in_a_cell("""
        CALLS = 0
        def prepare(step):
            global CALLS
            CALLS, count.step = 0, step
        def count(_):
            global CALLS
            CALLS += count.step
            return CALLS
        """)
    with manyfit.Pool(1, cell["prepare"], (2,)) as pool, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pool.map(cell["count"], range(3)) == [2, 4, 6]


def test_an_initializer_may_bind_a_global_that_tasks_only_read_to_the_callers_value():
    cell = in_a_cell("""
        LEVEL = 1
        def prepare():
            global LEVEL
            LEVEL = 1
        def level():
            return LEVEL
        """)
    with manyfit.Pool(1, cell["prepare"]) as pool:
        cell["LEVEL"] = 2
        assert pool.apply(cell["level"]) == 1


def test_globals_that_the_initializer_bound_or_filled_keep_their_values():
    cell = in_a_cell("""
        import threading
        LOCK, TABLE, CALLS, OPTIONS = None, {}, None, {"rate": 1}
        class Shared:
            model = None
        def prepare(word):
            global LOCK, CALLS
            LOCK, CALLS = threading.Lock(), 0
            TABLE["word"] = word * OPTIONS["rate"]
            Shared.model = "loaded"
        def task(_):
            global CALLS
            with LOCK:
                CALLS += 1
            return TABLE["word"], CALLS, OPTIONS["rate"], Shared.model
        """)
    with manyfit.Pool(1, cell["prepare"], ("hi",)) as pool:
        assert pool.map(cell["task"], range(2)) == [("hi", 1, 1, "loaded"), ("hi", 2, 1, "loaded")]
        cell["OPTIONS"]["rate"] = 5  # The initializer only read this one.
        assert pool.apply(cell["task"], (0,)) == ("hi", 3, 5, "loaded")
    assert (cell["TABLE"], cell["Shared"].model) == ({}, None)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (multiprocessing.Lock, "manager.Lock()"),
        (multiprocessing.Queue, "manager.Queue()"),
        (lambda: multiprocessing.Value("i"), "manager.Value("),
        (lambda: multiprocessing.RawValue("i"), "manager.Value("),
        (lambda: multiprocessing.Pipe()[0], "manager.Queue()"),
    ],
    ids=["Lock", "Queue", "Value", "RawValue", "Pipe"],
)
def test_what_only_a_fork_could_pass_on_is_refused_with_the_remedy(make, remedy):
    with pytest.raises(pickle.PicklingError, match="Only a fork") as caught:
        manyfit.Pool(1, print, (make(),))
    assert remedy in str(caught.value)


# Managers


@pytest.fixture(scope="module")
def manager():
    with multiprocessing.get_context("spawn").Manager() as manager:
        yield manager


@pytest.mark.parametrize("package", ["multiprocessing", "multiprocess"])
def test_a_managers_proxies_work_whatever_its_key(pool, package):
    managers = pytest.importorskip(f"{package}.managers")
    context = pytest.importorskip(package).get_context("spawn")

    def work(n, inbox, lock):
        with lock:
            squares[n] = inbox.get() ** 2

    with managers.SyncManager(authkey=b"not the process's", ctx=context) as manager:
        squares, inbox = manager.dict(), manager.Queue()
        for n in range(3):
            inbox.put(n)
        # The caller drops each lock at once, before the worker has seen it.
        for pending in [pool.apply_async(work, (n, inbox, manager.Lock())) for n in range(3)]:
            pending.get(60)
        assert squares.copy() == {0: 0, 1: 1, 2: 4}


def test_collecting_an_earlier_tasks_proxy_does_not_cut_a_call_short(pool, manager):
    def leave_garbage(table):
        gc.disable()
        cycle = [table]
        cycle.append(cycle)

    def store(table):
        class Collects:
            def __reduce__(self):
                gc.enable()
                gc.collect()
                return int, (1,)

        table["key"] = Collects()

    table = manager.dict()
    pool.apply(leave_garbage, (table,))
    pool.apply(store, (table,))
    assert table.copy() == {"key": 1}


def test_a_worker_that_took_its_gpu_from_a_queue_is_not_replaced_for_its_growth(manager):
    def hoard(mib):
        vars(sys).setdefault("hoard", []).append(b"x" * (mib << 20))
        return os.getpid()

    gpus = manager.Queue()
    gpus.put(0)
    with manyfit.Pool(1, lambda gpus: gpus.get(), (gpus,)) as pool:
        workers = {pool.submit(hoard, mib).result(30) for mib in (0, 300, 300, 0)}
    assert len(workers) == 1


def take_a_gpu(gpus):
    os.environ["TAKEN"] = gpus.get()


def test_a_replacement_gets_the_gpu_that_its_predecessor_took_from_a_queue(manager):
    gpus = manager.Queue()
    gpus.put("first")
    with manyfit.Pool(1, take_a_gpu, (gpus,), maxtasksperchild=2) as pool:
        with pytest.warns(RuntimeWarning, match=r"predecessor had taken.*current\(\)\.devices"):  # noqa: PT031
            with pytest.raises(manyfit.WorkerDied, match=r"queue.*was not given back"):
                pool.apply(lambda gpus: os._exit(1), (gpus,))
            assert pool.submit(os.getenv, "TAKEN").result(60) == "first"
        gpus.put("second")
        assert pool.map(os.getenv, ["TAKEN"] * 4, 1) == ["first", "second", "second", "second"]


@pytest.mark.filterwarnings("ignore:A worker's initializer is waiting")
def test_an_initializer_that_works_through_a_queue_gets_no_job_twice(manager):
    def consume(jobs, done):
        done.put("ready")
        for job in iter(jobs.get, None):
            done.put(job)
            if job == "fatal":
                os._exit(1)

    jobs, done = manager.Queue(), manager.Queue()
    jobs.put("first")
    jobs.put("fatal")
    with manyfit.Pool(1, consume, (jobs, done)):
        assert [done.get(timeout=60) for _ in range(4)] == ["ready", "first", "fatal", "ready"]
        with pytest.raises(queue.Empty):
            done.get(timeout=0.5)


def test_an_initializers_thread_may_read_a_queue_while_tasks_run(manager):
    def listen(inbox, outbox):
        threading.Thread(target=lambda: outbox.put(inbox.get()), daemon=True).start()
        time.sleep(0.05)  # So that it is waiting before the initializer ends.

    def ask(inbox, outbox):
        inbox.put("heard")
        return outbox.get()

    queues = manager.Queue(), manager.Queue()
    with manyfit.Pool(1, listen, queues) as pool:
        assert pool.apply(ask, queues) == "heard"


def test_an_initializer_that_waits_for_a_queue_or_a_dead_workers_lock_is_named(manager, recwarn):
    gpus, lock = manager.Queue(), manager.Lock()
    with (
        manyfit.Pool(1, take_a_gpu, (gpus,)) as starved,
        manyfit.Pool(1, lambda lock: lock.acquire(), (lock,), 1) as locked,
    ):
        locked.apply(int)
        for text in ("waiting for a Manager's queue", "taking far longer than the first time"):
            assert eventually(lambda: text in str([w.message for w in recwarn]), 60)  # noqa: B023
        gpus.put("late")
        lock.release()
        assert (starved.apply(os.getenv, ("TAKEN",)), locked.apply(int)) == ("late", 0)


# Refusals


def test_a_global_that_cannot_travel_is_named_at_once(pool, tmp_path):
    cell = in_a_cell("""
        def log(text):
            OUTPUTS["log"].write(text)
        def task():
            log("hi")
        """)
    with open(tmp_path / "log", "w") as file:
        cell["OUTPUTS"] = {"log": file}
        message = r"The global `OUTPUTS\['log'\]`, which `log` uses, is .* open it in the task"
        with pytest.raises(pickle.PicklingError, match=message):
            pool.apply(cell["task"])


def test_a_captured_variable_or_attribute_is_named_too(pool):
    guard = threading.Lock()
    with pytest.raises(TypeError, match=r"The variable `guard`.*Manager\(\)\.Lock\(\)"):
        pool.map(lambda _: guard.locked(), [1])

    class Trainer:
        def train(self):
            pass

    trainer = Trainer()
    trainer.todo = queue.Queue()
    with pytest.raises(TypeError, match=r"`self\.todo`, of the object that `train` belongs to,"):
        pool.apply(trainer.train)


def test_an_object_that_refuses_has_its_reason_quoted(pool):
    class Stubborn:
        def __reduce__(self):
            raise KeyError("not me")

    with pytest.raises(pickle.PicklingError, match=r"Stubborn.*KeyError: 'not me'"):
        pool.apply(id, (Stubborn(),))


class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (RuntimeError("no"), "args"),
        (FileNotFoundError(2, "gone", "a.txt"), "filename"),
        (Refused(code=7), "code"),
    ],
)
def test_what_pickling_an_argument_raises_is_caught_as_its_own_type(pool, error, attribute):
    class Stubborn:
        def __reduce__(self):
            raise error

    def in_a_nested_pool():
        serialize(Stubborn())

    for call in (lambda: pool.map(id, [Stubborn()] * 3), lambda: pool.apply(in_a_nested_pool)):
        with pytest.raises(type(error), match=r"Stubborn.*cannot be sent") as caught:
            call()
        assert isinstance(caught.value, pickle.PicklingError)
        assert isinstance(caught.value, TypeError)
        assert getattr(caught.value, attribute) == getattr(error, attribute)


def test_a_generator_as_a_result_fails_that_task_alone(pool):
    bad, good = (pool.apply_async(kind, ([1],)) for kind in (lambda x: (i for i in x), list))
    with pytest.raises(MaybeEncodingError, match=r"generator.*Return a list"):
        bad.get(60)
    assert good.get(60) == [1]


# Exceptions


def raised_by(pool, make):
    def task():
        raise make()

    with pytest.raises(BaseException) as caught:  # noqa: PT011
        pool.apply(task)
    assert "raise make()" in "".join(traceback.format_exception(caught.value))
    return caught.value


def test_an_exception_with_two_arguments_and_a_lock_arrives_as_itself(pool):
    class Diverged(ValueError):
        def __init__(self, epoch, loss):
            super().__init__(f"loss {loss} in epoch {epoch}")
            self.epoch, self.lock = epoch, threading.Lock()

    error = raised_by(pool, lambda: Diverged(3, "nan"))
    assert (type(error), str(error), error.epoch) == (Diverged, "loss nan in epoch 3", 3)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    "make",
    [
        lambda: FileNotFoundError(2, "gone", "x.npy"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: subprocess.CalledProcessError(2, ["ls"], b"out"),
        lambda: SyntaxError("odd", ("f.py", 1, 2, "text")),
        lambda: ModuleNotFoundError("none", name="x"),
        lambda: KeyError("lr"),
        lambda: Frozen(7),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_exceptions_of_many_makes_keep_their_type_and_message(pool, make):
    error, expected = raised_by(pool, make), make()
    assert (type(error), str(error), vars(error)) == (type(expected), str(expected), vars(expected))


def test_an_exception_whose_class_cannot_travel_has_a_stand_in(pool):
    def make():
        return type("Odd", (LookupError,), {"lock": threading.Lock()})("no such row")

    error = raised_by(pool, make)
    assert isinstance(error, LookupError)
    assert (type(error).__name__, str(error)) == ("Odd", "no such row")


def test_an_exception_that_cannot_be_printed_still_arrives(pool):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    assert type(raised_by(pool, Mute)) is Mute


def test_code_with_constant_slices_travels_and_serializes_alike_each_time(pool):
    def corners(x):
        def inner():
            return x[1:, 0].tolist(), x[::2, -1].tolist()

        return inner

    x = np.arange(9).reshape(3, 3)
    before = flatten_code(corners.__code__)
    held = corners(x)  # It holds a part of the code.
    assert flatten_code(corners.__code__) == before
    assert pool.apply(corners, (x,))() == held() == ([3, 6], [2, 8])


def test_an_object_whose_type_has_no_text_for_its_module_travels(pool):
    """Such are the functions of NumPy 2.2's generators, and of all that Cython 3.1.0 has built."""

    class Compiled:
        __module__ = property(lambda self: "math")

        def __reduce__(self):
            return int, ("7",)

    compiled = Compiled()
    assert pool.apply(lambda: compiled + 1) == 8
    walk = Fingerprinter()
    walk.of(lambda: compiled)
    assert not walk.is_incomplete
