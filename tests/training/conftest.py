import functools
from pathlib import Path

import pytest

import manyfit
from kit import X, Y, fast_engine
from manyfit.training.run import run
from manyfit.training.run.fit import arguments_of

#: One pool for consecutive tests, since each new worker takes seconds to import Keras.
_warm = []


@pytest.fixture
def pool():
    if not _warm:
        _warm.append(manyfit.Pool(2, devices="cpu"))
    return _warm[0]


def pytest_runtest_teardown(item, nextitem):
    """A test that looks for leaks would take a worker that is being replaced for one of its own."""
    is_here = nextitem and Path(__file__).parent in nextitem.path.parents
    looks = (
        is_here and nextitem.path != item.path and "nothing_left_behind" in vars(nextitem.module)
    )
    if _warm and (looks or not is_here):
        _warm.pop().terminate()


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fit(pool):
    return functools.partial(manyfit.fit, pool=pool, verbose=0)


@pytest.fixture
def compiles():
    if fast_engine() != "compiled":
        pytest.skip("This Keras has only its own loop.")


@pytest.fixture
def rebuilt(pool):
    """The trial of a builder that loses its model after an epoch, and goes on with a new one."""

    def rebuilt(build, after, x=X, y=Y, **options):
        arguments = arguments_of(build, x, y, pool=pool, verbose=0, **options)
        with run.Run(arguments, [{}], holds=1) as held:
            held.advance({0: after})
            held.set_aside([0])
            held.advance({0: None})
        return held.results()[0]

    return rebuilt
