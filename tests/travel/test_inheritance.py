"""What a fork would have inherited arrives, or is named in a warning."""

import importlib.util
import json
import logging
import os
import pickle
import subprocess
import sys

import pytest

import manyfit
from manyfit.serialization.inheritance import Inheritance


def test_an_inheritance_is_plain_data_and_equal_until_something_changes(monkeypatch):
    first = Inheritance.capture()
    assert pickle.loads(pickle.dumps(first)) == Inheritance.capture()
    monkeypatch.setenv("SOME_FOLDER", "here")
    assert Inheritance.capture() != first
    assert not Inheritance.capture().needs_new_worker(first)


def test_environment_variables_follow_the_caller(pool, monkeypatch):
    worker = pool.apply(os.getpid)
    monkeypatch.setenv("SOME_FOLDER", "here")
    assert pool.apply(os.getenv, ("SOME_FOLDER",)) == "here"
    monkeypatch.delenv("SOME_FOLDER")
    assert pool.apply(os.getenv, ("SOME_FOLDER",)) is None
    assert pool.apply(os.getpid) == worker

    monkeypatch.setenv("XLA_FLAGS", "--read-once")
    assert pool.apply(os.getenv, ("XLA_FLAGS",)) == "--read-once"
    assert pool.apply(os.getpid) != worker


@pytest.mark.parametrize(
    ("variable", "in_file", "missing", "expected"),
    [
        ("torch", "jax", [], "torch"),
        ("", "torch", [], "torch"),
        ("", "tensorflow", [], "tensorflow"),
        ("", "tensorflow", ["tensorflow"], "jax"),
        ("", None, ["tensorflow", "jax"], "torch"),
    ],
)
def test_the_backend_is_the_chosen_one_or_else_an_installed_one(
    variable, in_file, missing, expected, tmp_path
):
    for name in {"tensorflow", "jax", "torch"} - set(missing):
        (tmp_path / f"{name}.py").write_text("raise AssertionError('imported')")
    if in_file:
        (tmp_path / "keras.json").write_text(json.dumps({"backend": in_file}))
    source = f"""if True:
        import sys, manyfit.serialization.inheritance as inheritance
        sys.modules.update(dict.fromkeys({missing}))
        print(inheritance.Inheritance.capture().environment()["KERAS_BACKEND"])"""
    environment = {**os.environ, "KERAS_BACKEND": variable, "KERAS_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, env=environment)
    assert output.decode().strip() == expected


def test_the_standard_librarys_and_numpys_settings_arrive(run_script):
    run_script("""
        import csv, decimal, http.client, json, socket, sys, warnings
        import numpy as np, manyfit

        class Picky(UserWarning):
            pass

        def raises(action):
            try:
                action()
            except Exception as error:
                return type(error).__name__

        def look():
            return (
                sys.argv, sys.getrecursionlimit(), socket.getdefaulttimeout(),
                csv.field_size_limit(), str(decimal.Decimal(1) / 3), str(np.array([1 / 3])),
                raises(lambda: np.ones(1) / 0), raises(lambda: warnings.warn("hm", Picky)),
                __import__("http.client").client._MAXHEADERS, json.dumps({"a": 1}),
            )

        with manyfit.Pool(1) as pool:
            before = pool.apply(look)
            sys.argv.append("--fast")
            sys.setrecursionlimit(1234)
            socket.setdefaulttimeout(77)
            csv.field_size_limit(10**6)
            decimal.getcontext().prec = 3
            np.set_printoptions(precision=2)
            np.seterr(divide="raise")
            warnings.simplefilter("error", Picky)
            http.client._MAXHEADERS = 1000
            json.dumps = lambda obj, **options: "patched"
            assert pool.apply(look) == look()
            assert all(old != new for old, new in zip(before, look())), before
        """)


@pytest.mark.parametrize(
    ("library", "choose", "look"),
    [
        ("pandas", "set_option('display.precision', 2)", "get_option('display.precision') == 2"),
        ("sklearn", "set_config(assume_finite=True)", "get_config()['assume_finite']"),
        ("matplotlib", "rc('figure', figsize=(2, 3))", "rcParams['figure.figsize'] == [2, 3]"),
    ],
)
def test_a_data_librarys_options_arrive(run_script, library, choose, look):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"Needs {library}.")
    run_script(f"""
        import {library}, manyfit
        {library}.{choose}
        with manyfit.Pool(1) as pool:
            assert pool.apply(lambda: {library}.{look})
        """)


def test_workers_agree_on_the_order_of_a_set(pool):
    def classes():
        return list({f"class {n}" for n in range(20)})

    with manyfit.Pool(1) as other:
        assert other.apply(classes) == pool.apply(classes)


def test_what_the_initializer_set_survives_the_callers_changes(tmp_path, monkeypatch):
    def prepare():
        os.chdir(tmp_path)
        os.environ["ROLE"] = "worker"
        logging.root.setLevel(13)

    with manyfit.Pool(1, prepare) as pool:
        pool.apply(int)
        monkeypatch.setenv("OTHER", "1")
        monkeypatch.setattr(logging.getLogger("some.library"), "level", logging.ERROR)
        found = pool.apply(lambda: (os.getcwd(), os.environ["ROLE"], logging.root.level))
    assert found == (str(tmp_path), "worker", 13)


def test_logging_goes_where_the_callers_does_once(run_script, tmp_path):
    done = run_script(
        """
        import logging, logging.handlers, warnings, manyfit, worker

        logging.basicConfig(level="INFO", filename="run.log", filemode="w", format="> %(message)s")
        logging.info("caller")
        with manyfit.Pool(1) as pool:
            pool.apply(worker.say, ("first",))
            worker.log.setLevel("ERROR")
            pool.apply(worker.say, ("unheard",))
            worker.log.setLevel("NOTSET")
            logging.root.addHandler(logging.handlers.BufferingHandler(10))
            with warnings.catch_warnings(record=True) as caught:
                pool.apply(worker.say, ("second",))
        assert "logging handler `BufferingHandler`" in str(caught[0].message)
        """,
        worker="""
        import logging, sys
        log = logging.getLogger(__name__)
        log.addHandler(logging.StreamHandler(sys.stdout))
        def say(text):
            log.info(text)
        """,
    )
    assert (tmp_path / "run.log").read_text() == "> caller\n> first\n> second\n"
    assert done.stdout == "first\nsecond\n"


def test_a_modules_handler_is_as_the_caller_left_it(run_script):
    done = run_script(
        """
        import logging, manyfit, worker

        kept, removed = worker.log.handlers
        worker.log.removeHandler(removed)
        with manyfit.Pool(1) as pool:
            for layout in ("> %(message)s", ">> %(message)s"):
                kept.setFormatter(logging.Formatter(layout))
                pool.apply(worker.say)
            kept.setLevel("ERROR")
            pool.apply(worker.say)
        """,
        worker="""
        import logging, sys
        log = logging.getLogger(__name__)
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.addHandler(logging.StreamHandler(sys.stderr))
        def say():
            log.warning("once")
        """,
    )
    assert (done.stdout, done.stderr) == ("> once\n>> once\n", "")


@pytest.mark.filterwarnings("error")
def test_logging_under_pytest_gives_no_warning(pool):
    assert any(type(handler).__name__ == "LogCaptureHandler" for handler in logging.root.handlers)
    pool.apply(logging.warning, ("heard",))


def test_a_module_that_was_imported_to_patch_a_library_patches_the_workers_too(run_script):
    run_script(
        """
        import textwrap, warnings, manyfit, later, shout

        with manyfit.Pool(1) as pool, warnings.catch_warnings(record=True) as caught:
            assert pool.apply(lambda: textwrap.fill("hi")) == "HI!"
            assert not caught
            later.patch()
            pool.apply(int)
        assert "`textwrap.shorten`: `later` assigned it" in str(caught[0].message)
        """,
        shout="""
        import textwrap
        fill = textwrap.fill
        textwrap.fill = lambda text: fill(text).upper() + "!"
        """,
        later="""
        import textwrap
        def patch():
            textwrap.shorten = lambda text: text
        """,
    )


def test_a_seeded_generator_goes_on_in_the_worker_and_an_unseeded_one_differs(run_script):
    run_script(
        """
        import numpy as np, manyfit

        def first_draws(draw):
            with manyfit.Pool(1) as one, manyfit.Pool(1) as other:
                return [one.apply(draw), one.apply(draw)], other.apply(draw)

        np.random.rand()
        (a, _), b = first_draws(lambda: np.random.rand())
        assert a != b

        import seeding
        np.random.seed(7)
        draws, _ = first_draws(seeding.draw)
        assert draws == [np.random.rand(), np.random.rand()]
        """,
        seeding="import numpy as np\nnp.random.seed(0)\ndef draw(): return np.random.rand()",
    )


def test_a_worker_imports_no_framework_for_the_sake_of_a_setting(pool):
    import keras

    assert keras.__name__ in sys.modules
    assert (
        pool.apply(eval, ("{'keras', 'jax', 'numpy'} & set(__import__('sys').modules)",)) == set()
    )
