"""What no setting records, and so is found by reading the user's code."""

import importlib.util
import os

import pytest

#: Starts a script. `warned(f)` is f's result in a worker, with the warnings that came with it.
PRELUDE = """
        import warnings, manyfit
        def warned(pool, function, *arguments):
            with warnings.catch_warnings(record=True) as caught:
                result = pool.apply(function, arguments)
            return result, " ".join(str(warning.message) for warning in caught)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes modules where they count as installed."""

    def install(**modules):
        (folder := tmp_path / "site-packages").mkdir()
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return install


@pytest.mark.parametrize("seed", ["random", "7"])
def test_code_that_depends_on_the_order_of_a_set_is_named(run_script, monkeypatch, seed):
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    run_script(
        PRELUDE
        + f"""
        import labels
        NAMES, NUMBERS = set("abcdef"), {{1, 2, 3}}
        def loop(): return [name for name in NAMES]
        def harmless(): return "a" in NAMES, list(NUMBERS), len(list(set("ab"))), len(set("ab"))
        def usual(): return list(set([1, 1])), any(name in "xyz" for name in NAMES)
        def in_order(): return sorted(list(set("abc")))

        with manyfit.Pool(1) as pool:
            assert warned(pool, harmless)[1] == warned(pool, in_order)[1] == ""
            assert warned(pool, usual)[1] == ""
            for function in (loop, labels.encode):
                result, warning = warned(pool, function)
                if {seed == "random"}:
                    assert f"`{{function.__name__}}` depends on the order of a set" in warning
                else:
                    assert not warning and labels.encode() == pool.apply(labels.encode)
        """,
        labels="def encode(): return {name: n for n, name in enumerate(set('abcdef'))}",
    )


def test_a_global_that_is_looked_up_by_name_arrives_or_is_named(run_script):
    run_script(
        PRELUDE
        + """
        A, B, C, D, lr_small = 1, 2, 3, 4, 5
        def spelled():
            return 0 + globals().get("A"), 0 + globals()["B"], "C" in globals(), eval("D + 1")
        def computed(name): return globals().get(name)
        def joined(name): return globals().get(f"lr_{name}")

        with manyfit.Pool(1) as pool:
            assert warned(pool, spelled) == ((1, 2, True, 5), "")
            assert "`computed` computes a name for `globals()`" in warned(pool, computed, "A")[1]
            assert "`joined` computes a name" in warned(pool, joined, "small")[1]
        """
    )


def test_a_tasks_changes_deep_in_a_global_or_to_a_class_are_named(run_script):
    run_script(
        PRELUDE
        + """
        class Log:
            count, lines = 0, []
            def __init__(self): self.best = {"loss": [1.0]}
            def bump(self): Log.count += 1
            def add(self): self.lines.append(1)
            def own(self): self.best = None
        STATE, NESTED = Log(), {"a": {"b": []}}
        def deep(): STATE.best["loss"][0] = 0.5
        def nested(): NESTED["a"]["b"].append(1)
        def calls(): calls.count += 1
        calls.count = 0

        with manyfit.Pool(1) as pool:
            assert warned(pool, lambda: repr((STATE.best, NESTED, Log.lines)))[1] == ""
            assert warned(pool, Log().own)[1] == ""  # A fork gets a copy of an argument too.
            for function, name in [
                (deep, "global `STATE`"), (nested, "global `NESTED`"), (calls, "global `calls`"),
                (Log().bump, "attribute `Log.count`"), (Log().add, "attribute `Log.lines`"),
            ]:
                assert name in warned(pool, function)[1], name
        """
    )


def test_a_plug_in_is_imported_and_a_librarys_setter_is_named(run_script, install):
    install(
        host="FORMATS, level = [], 0\ndef set_level(n):\n  global level; level = n\n"
        "def set_mode(n): pass",
        plug_in="import host; host.FORMATS.append('new')",
        unneeded="def help(): pass",
    )
    run_script(
        PRELUDE
        + """
        import sys
        import host, unneeded
        import plug_in  # The plug_in adds a format.
        unneeded.help()
        with manyfit.Pool(1) as pool:
            look = lambda: (host.FORMATS, "unneeded" in sys.modules)
            assert warned(pool, look) == ((["new"], False), "")
        """
    )
    run_script(
        PRELUDE
        + """
        import host
        def main():
            host.set_level(3)
            host.set_mode(1)
            with manyfit.Pool(1) as pool:
                assert warned(pool, int)[1] == ""
                _, warning = warned(pool, task)
            assert "call of `host.set_level()`" in warning and "set_mode" not in warning, warning
        def task(): host.set_mode(1)
        main()
        """
    )


@pytest.mark.skipif(not importlib.util.find_spec("hdf5plugin"), reason="Needs hdf5plugin.")
def test_a_task_reads_hdf5_that_needs_the_callers_plug_in(run_script):
    run_script("""
        import h5py, hdf5plugin, manyfit
        with h5py.File("data.h5", "w") as file:
            file.create_dataset("x", data=[1] * 9999, **hdf5plugin.Zstd())
        def read():
            with h5py.File("data.h5") as file:
                return file["x"][:].sum()
        with manyfit.Pool(1) as pool:
            assert pool.apply(read) == 9999
        """)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="Needs JAX.")
def test_a_task_may_choose_its_own_number_of_jax_devices(run_script):
    run_script(
        PRELUDE
        + """
        def count():
            import jax
            jax.config.update("jax_num_cpu_devices", 2)
            return jax.device_count("cpu")
        with manyfit.Pool(1) as pool:
            assert warned(pool, count) == (2, "")
            if pool.apply(lambda: __import__("jax").__version_info__) >= (0, 10):
                assert warned(pool, count) == (2, "")  # Older ones refuse the same value again.
        """
    )
