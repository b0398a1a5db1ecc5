"""Runs the tests of the pool, of shared arrays and of `fit` on Windows's Python, under Wine.

    python tests/windows/run.py [pytest's arguments]

It needs Linux on x86-64, Python 3.11 and micromamba, and installs the rest: Wine through apt if run
as root, and Python with its packages into .nox/windows.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".nox" / "windows"
PYTHON = CACHE / "python"
SITE_PACKAGES = PYTHON / "Lib" / "site-packages"
VERSION = "3.11"

PACKAGES = [
    *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"],
    *("jax", "keras", "pytest", "pytest-timeout"),
    "colorama",  # pytest needs it on Windows, but pip reads that condition for this machine.
]
#: Wine's server can crash when a process is killed while it starts. Its part is then run again.
PARTS = [
    ["tests/windows", "tests/data", "tests/training/batches/test_pipeline.py"],
    ["tests/training/resume/test_resuming.py"],
    ["tests/pool"],
]
#: Longer than any test's time limit.
LONGEST_SILENCE = 360
# Under Wine a process takes a second to start, and Keras fifteen. These would double the time.
TOO_SLOW = [
    "[multiprocessing",  # The standard library's half of the comparisons.
    "-unpacking",
    "-packing",
    "_leave_",  # Thousands of tasks, and hundreds of pools and models.
    "4_gib",
    "are_no_growth",
    "kills_every_worker",
    "random_kills",  # It crashes Wine's server too often.
    "exception_at_any_moment",
    "load_data_in_processes",
    "after_the_caller_has_used_the_framework",
]

# Wine's own C runtime crashes numpy and JAX, and its debugger would keep a crashed worker alive.
RUNTIME = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1,concrt140"
WINE = {
    "WINEPREFIX": str(CACHE / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{RUNTIME}=n,b;winedbg.exe=d;mscoree=d;mshtml=d",
}


def run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env={**os.environ, **WINE})


def install_wine():
    if shutil.which("wine"):
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit("Install Wine first. On Debian: apt-get install wine wine64")
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-qq", "-y", "--no-install-recommends", "wine", "wine64")


def install_python():
    stamp, wanted = CACHE / "installed.txt", " ".join([VERSION, *PACKAGES])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not shutil.which("micromamba"):
        sys.exit("Install micromamba first: it fetches Python for Windows from conda-forge.")
    shutil.rmtree(CACHE, ignore_errors=True)
    create = ["micromamba", "create", "-q", "-y", "--platform", "win-64", "-c", "conda-forge"]
    run(*create, "-p", PYTHON, f"python={VERSION}")
    wheels = ["--platform", "win_amd64", "--python-version", VERSION, "--only-binary=:all:"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-warn-conflicts"]
    run(*pip, "--target", SITE_PACKAGES, *wheels, *PACKAGES)
    run("wine", "wineboot", "-i")
    run("wine", "winecfg", "-v", "win10")
    stamp.write_text(wanted)


def test(arguments):
    """pytest's exit status, or None if Wine's server crashed under it."""
    (SITE_PACKAGES / "manyfit.pth").write_text(f"Z:{ROOT / 'src'}\n")
    environment = {**os.environ, **WINE, "KERAS_BACKEND": "jax"}
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"):
        environment.pop(name, None)
    # Python dies at start under Wine if its output is a file, so it gets a pipe.
    with subprocess.Popen(
        ["wine", PYTHON / "python.exe", "-u", "-m", "pytest", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as pytest:
        try:
            return follow(pytest)
        finally:
            end_wine()


def follow(pytest):
    """Pass on its output. Wine's services hold the pipe too, so the end of that may never come."""
    recent, heard = b"", time.monotonic()
    while b"wineserver crashed" not in recent:
        is_ready = select.select([pytest.stdout], [], [], 1)[0]
        if output := is_ready and os.read(pytest.stdout.fileno(), 1 << 16):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            recent, heard = recent[-100:] + output, time.monotonic()
        elif pytest.poll() is not None:
            return pytest.returncode
        elif time.monotonic() > heard + LONGEST_SILENCE:
            break
    return None


def end_wine():
    """End the processes of this prefix. Those whose server has crashed wait for it for ever."""
    subprocess.run(["wineserver", "-k"], env={**os.environ, **WINE}, timeout=60)
    mark = f"WINEPREFIX={WINE['WINEPREFIX']}".encode()
    for environment in Path("/proc").glob("[0-9]*/task/*/environ"):
        with suppress(OSError):
            if mark in environment.read_bytes().split(b"\0"):
                os.kill(int(environment.parts[2]), signal.SIGKILL)


def main():
    install_wine()
    try:
        install_python()
    finally:
        end_wine()
    quick = ["-k", f"not ({' or '.join(TOO_SLOW)})"]
    statuses = []
    for arguments in [sys.argv[1:]] if sys.argv[1:] else [[*part, *quick] for part in PARTS]:
        if (status := test(arguments)) is None:
            print("\nWine itself has failed. Starting this part once more.", flush=True)
            status = test(arguments)
        statuses.append(status)
    return int(any(status != 0 for status in statuses))


if __name__ == "__main__":
    sys.exit(main())
