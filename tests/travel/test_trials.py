"""A trial gets the code and the values of its caller, or fails and says what it lacks."""

import importlib
import os
import subprocess
import sys
import threading
import types

import pytest

import manyfit
from kit import X, Y, mlp

MODULES = {
    "edited_later": "def rate(): return 0.01",
    "edited_early": "def rate(): return 0.01",
    "only_commented": "def rate(): return 0.01",
    "options": """
import threading, types
HOOK = _CACHE = None
TABLE = {"lock": threading.Lock(), "inner": types.SimpleNamespace(lock=threading.Lock(), rate=1)}
def hooked(): return 0.5 if HOOK is None else HOOK.rate
def tabled(): return TABLE["inner"].rate
def cached():
    global _CACHE
    _CACHE = _CACHE or threading.Lock()
    return 0.01
""",
}


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """All are written and edited before the first trial, so that one worker serves every test."""
    folder = tmp_path_factory.mktemp("modules")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        for name, source in MODULES.items():
            (folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        yield types.SimpleNamespace(folder=folder, **{n: __import__(n) for n in MODULES})
    for name in MODULES:
        del sys.modules[name]


@pytest.fixture(scope="module")
def pool(modules):
    (modules.folder / "edited_early.py").write_text("def rate(): return 0.25")
    (modules.folder / "only_commented.py").write_text("# A note.\n" + MODULES["only_commented"])
    with manyfit.Pool(1) as pool:
        (modules.folder / "edited_later.py").write_text("def rate(): return 0.25")
        assert pool.apply(modules.edited_later.rate) == 0.25
        yield pool


@pytest.fixture
def fit(pool, tmp_path_factory):
    def fit(build, **options):
        directory = tmp_path_factory.mktemp("run")
        options = {"pool": pool, "directory": directory, "verbose": 0, **options}
        return manyfit.fit(build, X[:32], Y[:32], **options)[0]

    return fit


@pytest.fixture
def trained_at(fit):
    """Gives the learning rate of a trial whose builder takes it from a function."""

    def after(model):
        return {"rate": round(float(model.optimizer.learning_rate.numpy()), 4)}

    return lambda rate: fit(lambda: mlp(rate()), after=after).metrics["rate"]


def test_a_trial_runs_the_code_that_the_caller_imported(trained_at, modules):
    assert trained_at(modules.edited_later.rate) == 0.01
    assert trained_at(modules.only_commented.rate) == 0.01
    with pytest.raises(ValueError, match=r"edited after.*reload\(edited_early\)"):
        trained_at(modules.edited_early.rate)


def test_a_lock_in_a_configuration_does_not_hold_back_its_other_values(trained_at, modules):
    modules.options.TABLE["inner"].rate = 0.02
    assert trained_at(modules.options.tabled) == 0.02


def test_a_value_that_cannot_travel_is_an_error_unless_the_trial_makes_its_own(trained_at, modules):
    modules.options.HOOK = types.SimpleNamespace(rate=0.01, lock=threading.Lock())
    with pytest.raises(ValueError, match=r"`options\.HOOK`: a SimpleNamespace cannot be sent"):
        trained_at(modules.options.hooked)
    modules.options.cached()
    with pytest.warns(RuntimeWarning, match=r"`options\._CACHE`"):
        assert trained_at(modules.options.cached) == 0.01


def test_a_global_with_a_computed_name_is_never_replaced_by_its_default(trained_at):
    script = {"__name__": "__main__", "RATE_small": 0.01}
    source = """
def rate(size):
    globals()[size] = globals().get(f"RATE_{size}", 0.5)
    return eval(size, globals())
def by_a_loop():
    return next((v for name, v in globals().items() if name.startswith("RATE")), 0.5)
"""
    exec(source, script)
    rate = script["rate"]
    assert trained_at(lambda: rate("large")) == 0.5
    with pytest.raises(ValueError, match=r"global `RATE_small`.*in a dict"):
        trained_at(lambda: rate("small"))
    with pytest.warns(RuntimeWarning, match="lack the caller's other globals"):
        trained_at(script["by_a_loop"])


def test_tqdms_callback_shows_its_bar_in_the_trials_log(fit):
    callback = pytest.importorskip("tqdm.keras").TqdmCallback
    first = fit(mlp, callbacks=[callback(verbose=0)], epochs=2)
    folder = first.model_path.parent
    assert "2/2" in (folder / "output.log").read_text()
    again = fit(mlp, callbacks=[callback(verbose=0)], epochs=3, directory=folder.parents[1])
    assert len(again.history["loss"]) == 3


def test_the_workers_of_a_later_call_order_sets_alike():
    script = "import manyfit; print(manyfit.Pool(1).apply(hash, ['cat']))"
    unseeded = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    hashes = {subprocess.check_output([sys.executable, "-c", script], env=unseeded) for _ in "ab"}
    assert len(hashes) == 1
