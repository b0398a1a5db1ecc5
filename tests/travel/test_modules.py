"""A worker imports the user's modules afresh, yet has to see them as the caller does."""

import datetime
import importlib
import os
import sys
import textwrap
import threading
import types
import warnings

import numpy as np
import pytest

import manyfit


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module where only `sys.path.insert` finds it, and returns it imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, source, *, load=True):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        names.add(name)
        importlib.invalidate_caches()
        return importlib.import_module(name) if load else None

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def pool():
    """Its worker is already running when the test's modules appear."""
    with manyfit.Pool(1) as pool, warnings.catch_warnings():
        warnings.simplefilter("error")
        pool.apply(int)
        yield pool


def test_modules_and_relative_paths_follow_the_caller(pool, write, tmp_path, monkeypatch):
    reader = write("reader", "import pathlib\ndef read(): return pathlib.Path('a.txt').read_text()")
    for name in "one", "two":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        (tmp_path / name / "a.txt").write_text(name)
        pool.apply(os.chdir, (tmp_path,))
        assert pool.apply(reader.read) == name


def test_values_changed_at_run_time_arrive(pool, write):
    config = write(
        "config",
        """
        import argparse
        LR, LAYERS, DATA, ACTIVATION = 0.5, [8], None, abs
        ARGS = argparse.Namespace(epochs=1)
        class Defaults:
            batch = 32
        """,
    )
    trainer = write(
        "trainer",
        """
        import config
        from config import LAYERS, ARGS, Defaults
        def _rate():
            import config as late
            return late.LR
        def describe(args=ARGS):
            return _rate(), LAYERS, args.epochs, Defaults.batch, config.ACTIVATION(-2)
        def total():
            return config.DATA.sum(), config.ARGS is ARGS, ARGS.epochs
        """,
    )
    assert pool.apply(trainer.describe) == (0.5, [8], 1, 32, 2)
    config.LR, config.ARGS.epochs, config.Defaults.batch = 0.1, 9, 64
    config.ACTIVATION = lambda x: x * config.LR
    config.LAYERS.append(4)
    assert pool.apply(trainer.describe) == (0.1, [8, 4], 9, 64, -0.2)
    config.DATA = np.ones(500_000)
    assert pool.apply(trainer.total) == (500_000, True, 9)
    config.DATA[0] = 0
    assert pool.apply(trainer.total) == (499_999, True, 9)
    config.ADDED = {"a": 1}
    assert pool.apply(lambda name: getattr(config, name), ("ADDED",)) == {"a": 1}


def test_attributes_of_classes_and_functions_arrive_whatever_their_type(pool, write):
    source = """
        class Split:
            day = None
        def look(): return Split.day, look.scale
        look.scale = 1
        """
    dated = write("dated", source)
    dated.Split.day, dated.look.scale = datetime.date(2020, 1, 2), 3
    assert pool.apply(dated.look) == (datetime.date(2020, 1, 2), 3)


def test_a_changed_value_is_found_behind_a_librarys_decorator(pool, write):
    source = """
        import contextlib, functools
        A = B = 0
        @contextlib.contextmanager
        def quiet():
            yield
        @quiet()
        def wrapped(): return A
        @functools.cache
        def cached(): return B
        """
    decorated = write("decorated", source)
    decorated.A, decorated.B = 1, 2
    assert (pool.apply(decorated.wrapped), pool.apply(decorated.cached)) == (1, 2)


def test_what_the_caller_has_not_changed_is_left_alone(pool, write):
    cached = write(
        "cached",
        """
        import threading
        MISSING, LOCK, SEEN = object(), threading.Lock(), []
        def visit(n, default=MISSING):
            with LOCK:
                SEEN.append(n)
            return default is MISSING, SEEN
        """,
    )
    assert [pool.apply(cached.visit, (n,)) for n in (1, 2)] == [(True, [1]), (True, [1, 2])]


def test_a_changed_value_that_cannot_travel_is_named_in_a_warning(pool, write):
    store = write("store", "CONNECTION = None\ndef connected(): return CONNECTION is not None")
    store.CONNECTION = threading.Lock()
    with pytest.warns(RuntimeWarning, match=r"`store\.CONNECTION`.*initializer"):
        assert not pool.apply(store.connected)


def test_a_value_that_pickles_but_does_not_unpickle_is_named_in_a_warning(pool, write):
    source = """
        class Broken:
            def __reduce__(self): return int, ("not a number",)
        THING = None
        def look(): return THING
        """
    odd = write("odd", source)
    odd.THING = odd.Broken()
    with pytest.warns(RuntimeWarning, match=r"`odd\.THING`: unpickling it raised ValueError"):
        assert pool.apply(odd.look) is None


def test_an_initializer_in_a_module_outranks_the_caller(write):
    state = write(
        "state",
        """
        MODEL, TABLE = None, {}
        def prepare():
            global MODEL
            MODEL, TABLE["a"] = "worker's", 1
        def reader():
            return lambda: (MODEL, TABLE)
        """,
    )
    with manyfit.Pool(1, state.prepare) as pool:
        assert pool.apply(state.reader()) == ("worker's", {"a": 1})
        state.MODEL = "caller's"
        assert pool.apply(state.reader()) == ("worker's", {"a": 1})


def test_a_reloaded_module_runs_its_new_code(pool, write):
    helper = write("helper", "def answer(): return 1")
    outer = write("outer", "import helper\ndef ask(): return helper.answer()")
    assert pool.apply(outer.ask) == 1
    write("helper", "def answer(): return 22")
    importlib.reload(helper)
    assert pool.apply(outer.ask) == 22
    write("helper", "def answer(): return 333")
    del sys.modules["helper"]
    assert pool.apply(importlib.import_module("helper").answer) == 333


def test_a_module_loaded_by_its_path_travels_by_value(pool, tmp_path, monkeypatch):
    (path := tmp_path / "plugin.py").write_text("K = 2\nclass Box:\n  def get(self): return K")
    spec = importlib.util.spec_from_file_location("plugin", path)
    plugin = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "plugin", plugin)
    spec.loader.exec_module(plugin)
    plugin.K = 3
    assert pool.apply(lambda: plugin.Box().get()) == 3


def test_a_module_that_travels_by_value_shares_its_globals_with_its_functions(pool):
    settings = types.ModuleType("settings")
    exec("RATE = 1\ndef rate(): return RATE", vars(settings))

    def task():
        settings.RATE = 2
        return settings.rate()

    assert pool.apply(task) == 2


def test_a_task_can_import_a_module_that_is_only_in_sys_modules(pool, write, monkeypatch):
    def register(name, **values):
        vars(module := types.ModuleType(name)).update(values)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    def task():
        from made.by_hand import rate

        return rate

    register("made")
    by_hand = register("made.by_hand")
    for by_hand.rate in (1, 2):
        assert pool.apply(task) == by_hand.rate

    write("hidden", "rate = 'of the file'", load=False)
    register("hidden", rate=3)
    assert pool.apply(write("user", "import hidden\ndef rate(): return hidden.rate").rate) == 3

    register("locked", lock=threading.Lock())
    for name in ("locked", "made"):
        with pytest.raises(ModuleNotFoundError, match=f"'{name}'. The caller has it.*sys.path"):
            pool.apply(importlib.import_module, (name,))
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'nowhere'$"):
        pool.apply(importlib.import_module, ("nowhere",))


def test_a_module_may_open_a_pool_while_it_is_imported(write):
    source = """
        import manyfit
        def double(n): return 2 * n
        with manyfit.Pool(1) as pool:
            RESULTS = pool.map(double, [1, 2])
        """
    assert write("eager", source).RESULTS == [2, 4]
