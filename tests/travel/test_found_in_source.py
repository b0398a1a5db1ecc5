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


def test_a_global_that_is_looked_up_by_name_arrives(run_script):
    run_script(
        PRELUDE
        + """
        A, B, C, D = 1, 2, 3, 4
        def spelled():
            return 0 + globals().get("A"), 0 + globals()["B"], "C" in globals(), eval("D + 1")

        with manyfit.Pool(1) as pool:
            assert warned(pool, spelled) == ((1, 2, True, 5), "")
        """
    )


def test_plug_ins_are_imported_and_assignments_to_a_library_arrive(run_script, install):
    install(
        host="FORMATS = []\nA = B = C = D = 0",
        plug_in="import host; host.FORMATS.append('new')",
        modules_plug_in="import host; host.FORMATS.append('newer')",
        unneeded="def help(): pass",
    )
    run_script(
        PRELUDE
        + """
        import sys
        import host, unneeded, helper
        import plug_in  # The plug_in adds a format.
        unneeded.help()
        if helper: host.A = host.B = 1
        host.C += 2
        def look():
            return sorted(host.FORMATS), "unneeded" in sys.modules, host.A, host.B, host.C, host.D
        with manyfit.Pool(1) as pool:
            assert warned(pool, look) == ((["new", "newer"], False, 1, 1, 2, 3), "")
        """,
        helper="import host, modules_plug_in\nhost.D = 3",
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
