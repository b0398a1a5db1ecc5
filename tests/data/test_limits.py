"""A container's limits, made for real in a private mount namespace."""

import shutil
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode != 0,
    reason="Needs user namespaces.",
)

MIB = 2**20
CGROUPS = {
    "v2": {
        "memory.max": 512 * MIB,
        "memory.current": 500 * MIB,
        "memory.stat": f"anon 1\nactive_file {30 * MIB}\ninactive_file {58 * MIB}",
    },
    "v1": {
        "memory/memory.limit_in_bytes": 512 * MIB,
        "memory/memory.usage_in_bytes": 500 * MIB,
        "memory/memory.stat": f"total_inactive_file {88 * MIB}",
    },
}


def run_after(mount, script):
    source = "import os, numpy as np, manyfit\n" + textwrap.dedent(script)
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'{mount} && exec "$@"',
        "sh",
        sys.executable,
        "-c",
        source,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_gigabyte_is_shared_with_dockers_64_mb_of_dev_shm():
    script = """
        x = np.broadcast_to(np.uint8(1), 2**30)
        with manyfit.Pool(2) as pool:
            print(pool.map(lambda x: int(x[::1024].sum()), [x, manyfit.share(x)]))
        """
    assert run_after("mount -t tmpfs -o size=64m tmpfs /dev/shm", script) == [f"{[2**20] * 2}"]


@pytest.mark.parametrize("version", CGROUPS)
def test_a_containers_limit_gives_an_error_with_the_figures(version, tmp_path):
    for name, content in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    script = """
        x = np.zeros(200 * 2**20, "uint8")
        with manyfit.Pool(1) as pool:
            for attempt in manyfit.share, lambda x: pool.apply(len, (x,)):
                try:
                    attempt(x)
                except MemoryError as error:
                    print(error)
            print(pool.apply(len, (manyfit.share(x[: 90 * 2**20]),)))
        """
    *errors, fitted = run_after(f"mount --bind {tmp_path} /sys/fs/cgroup", script)
    figures = "200.0 MiB of memory, but only 100.0 MiB is free under the container's limit of 512.0"
    assert [figures in error for error in errors] == [True, True]
    assert fitted == str(90 * MIB)


def test_a_python_built_without_memfd_create_needs_no_disk(tmp_path):
    script = f"""
        vars(os).pop("memfd_create", None)  # As in conda's builds.
        os.environ["TMPDIR"] = {str(tmp_path)!r}
        print(manyfit.share(np.ones(2**22)).sum() == 2**22)
        """
    assert run_after(f"mount -t tmpfs -o size=8m tmpfs {tmp_path}", script) == ["True"]


def test_running_out_of_descriptors_is_named():
    script = """
        import resource
        arrays = [manyfit.share(np.ones(2**18))]
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            arrays += (manyfit.share(np.ones(2**18)) for _ in range(64))
        except OSError as error:
            print(error)
        """
    assert "Too many open files. This process holds" in run_after("true", script)[0]


def test_without_memfd_a_file_serves_and_a_full_disk_is_no_bus_error(tmp_path):
    """This is the way that macOS takes."""
    script = f"""
        from manyfit.system.huge_pages import libc
        libc().memfd_create = lambda *_: -1
        os.environ["TMPDIR"] = {str(tmp_path)!r}
        with manyfit.Pool(1) as pool:
            print(pool.map(np.sum, [np.ones(2**18), manyfit.share(np.ones(2**18))]) == [2**18] * 2)
        print(os.listdir({str(tmp_path)!r}))
        try:
            manyfit.share(np.ones(2**22))
        except MemoryError as error:
            print(error)
        """
    works, files, error = run_after(f"mount -t tmpfs -o size=8m tmpfs {tmp_path}", script)
    assert (works, files) == ("True", "[]")
    assert "needs 32.0 MiB of memory, but the system refused it (No space left" in error


def test_an_array_larger_than_the_machine_is_refused_at_once():
    script = """
        try:
            manyfit.share(np.broadcast_to(0.0, 2**42))
        except MemoryError as error:
            print(error)
        """
    assert "needs 32.0 TiB of memory, but only" in run_after("true", script)[0]


def test_in_a_container_a_file_in_a_read_only_folder_is_mapped_or_refused(tmp_path):
    for name, content in CGROUPS["v2"].items():
        (tmp_path / "limits").mkdir(exist_ok=True)
        (tmp_path / "limits" / name).write_text(f"{content}\n")
    for folder in "data", "small disk":
        (tmp_path / folder).mkdir()
    with h5py.File(tmp_path / "data" / "x.h5", "w") as file:
        file["small"] = [1, 2, 3]
        file.create_dataset("large", (120, MIB), "uint8", chunks=(1, MIB), fillvalue=7)
    mounts = (
        f"cd {tmp_path} && mount --bind limits /sys/fs/cgroup && mount --bind -o ro data data && "
        "mount -t tmpfs -o size=8m tmpfs 'small disk'"
    )
    script = """
        import warnings
        warnings.simplefilter("ignore")
        small, large = manyfit.load("data/x.h5", "small", "large")
        print(os.access("data", os.W_OK), small.sum(), large[-1, -1], large.flags.writeable)
        os.environ["MANYFIT_CACHE_DIR"] = "small disk"
        try:
            manyfit.load("data/x.h5", "large")
        except MemoryError as error:
            print(error)
        """
    loaded, error = run_after(mounts, script)
    assert loaded == "False 6 7 False"
    assert "needs 120.0 MiB" in error
    assert "100.0 MiB is free under the container's limit of 512.0 MiB, and 8.0 MiB in" in error


def test_memory_that_the_system_refuses_is_no_bus_error_in_load_or_allocate(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2**22))
    (small := tmp_path / "small").mkdir()
    script = f"""
        import warnings
        from manyfit.data import allocate
        warnings.simplefilter("ignore")
        from manyfit.system.huge_pages import libc
        libc().memfd_create = lambda *_: -1
        os.environ["TMPDIR"] = {str(small)!r}
        for _ in range(2):
            x = allocate((2**22,), "float64")
            x += manyfit.load({str(tmp_path / "x.npy")!r})
            print(x.sum() == 2**22)
            vars(os).pop("posix_fallocate", None)
        """
    assert run_after(f"mount -t tmpfs -o size=8m tmpfs {small}", script) == ["True"] * 2
