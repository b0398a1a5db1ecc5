"""`nox` runs the tests. `nox --list` shows the other targets."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

#: The newest is the last that all three backends support.
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
# First and pinned, so that pip takes a CPU build where it finds one. The package itself pins none.
TORCH = "torch==2.13.0"
TENSORFLOW = "tensorflow" if sys.platform == "darwin" else "tensorflow-cpu"
FRAMEWORKS = ["keras", "jax", TENSORFLOW, "numpy<2.6"]  # As in the extra `tensorflow`.
PYTEST = ["hypothesis", "multiprocess", "pandas", "pytest", "pytest-timeout", "pytest-xdist"]
NOTEBOOK = ["ipykernel", "jupyter-client", "nbclient"]
USERS_LIBRARIES = [
    *("hdf5plugin", "joblib", "keras-tuner", "matplotlib", "optuna", "pillow"),
    *("scikit-learn", "scipy", "tensorboard", "tqdm"),
]
MLFLOW = ["alembic", "mlflow-skinny", "sqlalchemy"]
FOR_THE_TESTS = [*PYTEST, *NOTEBOOK, *USERS_LIBRARIES, *MLFLOW]
CLUSTERS = ["mpi4py", "mpich", "ray"]
#: Debian's packages with programs of Slurm. Installing them would start its daemons.
SLURM = ["munge", "slurm-client", "slurmctld", "slurmd"]
#: KerasTuner's own search imports TensorBoard on TensorFlow.
PEERS = ["joblib", "keras-tuner", "loky", "optuna", "ray[tune]", "tensorboard"]
#: The markers of the tests that have targets of their own.
FURTHER = ["benchmark", "browser", "cluster", "example", "oracle", "soak"]
#: The targets that only a release has to pass.
SLOW = [
    "packages",
    "browser",
    "clusters",
    "old_stack",
    "windows",
    "soak",
    "toys",
    "oldest",
    "newest",
]
# A file's tests share warm workers, so they stay together.
IN_PARALLEL = ["--numprocesses=2", "--dist=loadfile"]


def install_manyfit(session: nox.Session, *others: str) -> None:
    """Not editable: the tests then run what users get, with its bytecode compiled."""
    session.install(".", *others)
    session.install("--force-reinstall", "--no-deps", ".")


def lowest(*extras: str) -> list[str]:
    """The oldest versions that manyfit declares for these extras; "" for its own dependencies."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    groups = project["optional-dependencies"] | {"": project["dependencies"]}
    return [each.split(",")[0].replace(">=", "==") for name in extras for each in groups[name]]


def install_program(session: nox.Session, program: str, package: str) -> None:
    if not shutil.which(program):
        install_packages(session, package)


def install_packages(session: nox.Session, *packages: str) -> None:
    if not shutil.which("apt-get") or os.geteuid() != 0:
        session.error(f"This needs Debian's {', '.join(packages)}, which only root can install.")
    session.run("apt-get", "update", "-qq", external=True)
    session.run("apt-get", "install", "-qqy", "--no-install-recommends", *packages, external=True)


def install_benchmarks(session: nox.Session) -> None:
    session.install(TORCH)
    install_manyfit(
        session, *FRAMEWORKS, *CLUSTERS, *PEERS, *PYTEST, "pillow", "pyte", "scikit-learn"
    )
    if not Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")).exists():
        install_packages(session, "dataset-fashion-mnist")


def install_slurm(session: nox.Session) -> None:
    """Install its libraries, but only unpack its programs, into the session's environment."""
    install_packages(session, "libpmix-dev", "slurm-wlm-basic-plugins")
    # Not `create_tmp`, which moves the temporary folder to where Ray's workers refuse to start.
    programs = Path(session.bin).resolve()
    folder = programs.with_name("slurm")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with session.chdir(folder):
        session.run("apt-get", "download", "-qq", *SLURM, external=True)
    for package in list(folder.iterdir()):
        session.run("dpkg", "--extract", package, folder, external=True)
    for program in folder.glob("usr/*bin/*"):
        link = programs / program.name.removesuffix("-wlm")  # A daemon goes by its plain name.
        link.unlink(missing_ok=True)
        link.symlink_to(program)


def environment_for(backend: str) -> dict[str, str]:
    # The tests' models are tiny, and optimizing their code would take a third of the time.
    unoptimized = {"XLA_FLAGS": "--xla_backend_optimization_level=0"} if backend == "jax" else {}
    return {"KERAS_BACKEND": backend, **unoptimized}


def run_marked(session: nox.Session, marker: str, backend: str = "jax") -> None:
    """In the environment of `tests`, which takes minutes to make."""
    arguments = [*IN_PARALLEL, "-m", marker, *session.posargs]
    command = [sys.executable, "-m", "nox", "--sessions", "tests", "--", *arguments]
    session.run(*command, env=environment_for(backend))


def run_on(session: nox.Session, backend: str, *files: str) -> None:
    marked = f"not ({' or '.join(FURTHER)})"
    marked += " and every_backend and not every_backend_in_soak" * (backend != "jax")
    session.run("pytest", *IN_PARALLEL, "-m", marked, *files, env=environment_for(backend))


def run_on_each_backend(session: nox.Session) -> None:
    if session.posargs:
        session.run("pytest", *session.posargs)
        return
    for backend in ("jax", "tensorflow", "torch"):
        run_on(session, backend)


def run_on_clusters(session: nox.Session, *arguments: str) -> None:
    """In a network namespace, which Ray's look for a cloud cannot leave."""
    install_program(session, "ip", "iproute2")
    pytest = ["python", "-m", "pytest", "-m", "cluster and not soak", *arguments]
    session.run("python", "-m", "benchmarks.offline", *pytest)


def run_with(session: nox.Session, *versions: str) -> None:
    """What `tests` runs, and what `clusters` runs on Ray and MPICH."""
    install_manyfit(session, *versions, *FRAMEWORKS, *FOR_THE_TESTS, *CLUSTERS)
    run_on_each_backend(session)
    if not session.posargs:
        run_on_clusters(session, "-k", "not openmpi and not srun")


@nox.session
def tests(session: nox.Session) -> None:
    """All tests on JAX, and those that depend on the backend on TensorFlow and PyTorch too."""
    session.install(TORCH)
    install_manyfit(session, *FRAMEWORKS, *FOR_THE_TESTS)
    run_on_each_backend(session)


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """The tests and the clusters, with the oldest versions that the extras declare."""
    versions = lowest("tensorflow", "jax", "torch", "ray", "mpi", "optuna", "keras-tuner", "demo")
    versions = [each.replace("tensorflow", TENSORFLOW) for each in versions if "==" in each]
    run_with(session, *versions, "numpy<2")
    if not session.posargs:
        session.install("keras==3.14.0")  # The first whose steps are recorded on PyTorch.
        engines = ("oracle", "fusion", "as_on_a_gpu", "any_model", "keras_arguments")
        run_on(session, "torch", *(f"tests/training/engines/test_{name}.py" for name in engines))


@nox.session(python=NEWEST_PYTHON, reuse_venv=False)
def newest(session: nox.Session) -> None:
    """The tests and the clusters, with the newest version of everything."""
    run_with(session, "torch")


@nox.session(python=False)
def oracle(session: nox.Session) -> None:
    """The further families of models against stock Keras, on each backend."""
    run_marked(session, "oracle")
    for backend in ("tensorflow", "torch"):
        run_marked(session, "oracle and not every_backend_in_soak", backend)


@nox.session(python=False)
def release(session: nox.Session) -> None:
    """All the slow targets. One that cannot run here fails it."""
    session.run(sys.executable, "-m", "nox", "--sessions", *SLOW)


@nox.session(python=False)
def examples(session: nox.Session) -> None:
    """The scripts of `examples/`, small, and the manual's examples."""
    run_marked(session, "example")


@nox.session(python=False)
def browser(session: nox.Session) -> None:
    """The report, in Chromium."""
    install_program(session, "chromium", "chromium")
    run_marked(session, "browser")


@nox.session(python=False)
def soak(session: nox.Session) -> None:
    """Faults repeated many times, long runs, and variations of other tests."""
    run_marked(session, "soak and not cluster")
    for backend in ("tensorflow", "torch"):
        run_marked(
            session, "soak and every_backend and not cluster or every_backend_in_soak", backend
        )


@nox.session
def clusters(session: nox.Session) -> None:
    """Ray, MPICH, Open MPI 4 and 5, and Slurm, on hosts that are network namespaces."""
    install_manyfit(session, *FRAMEWORKS, *PYTEST, *CLUSTERS)
    install_program(session, "mpiexec.openmpi", "openmpi-bin")
    install_slurm(session)
    run_on_clusters(session, *session.posargs)
    if not session.posargs:
        folder = str(Path(session.bin).resolve().with_name("openmpi"))
        create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "openmpi=5"]
        session.run(*create, external=True)
        session.env["TESTBED_OPEN_MPI"] = folder
        run_on_clusters(session, "-k", "openmpi")


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code; mypy and the layering on the source."""
    session.install("-e", ".", "import-linter", "mypy", "ruff", "types-psutil")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session: nox.Session) -> None:
    """The manual, into `site/`."""
    session.install("mkdocs>=1.6,<2", "mkdocstrings[python]", "ruff")
    session.run("mkdocs", "build")


@nox.session(python=[OLDEST_PYTHON, NEWEST_PYTHON])
def quickstart(session: nox.Session) -> None:
    """The README's first command, on the oldest and the newest Python, without a warning.

    JAX is the only backend there, and nobody has chosen it.
    """
    install_manyfit(session, ".[demo]")
    script = os.path.abspath("examples/quickstart.py")
    with session.chdir(session.create_tmp()):
        strict = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
        session.run("python", *strict, script, env={"KERAS_BACKEND": None})


@nox.session(python=OLDEST_PYTHON)
def packages(session: nox.Session) -> None:
    """The wheel, the sdist and the last commit, each outside the checkout; on the oldest JAX."""
    root, folder = Path.cwd(), Path(session.create_tmp()).resolve()
    shutil.rmtree(folder / "dist", ignore_errors=True)
    session.install(".", "build", "scikit-learn", *lowest("jax"))
    session.run("python", "-m", "build", "--outdir", folder / "dist")
    for source in (*(folder / "dist").iterdir(), f"git+{root.as_uri()}"):
        session.install("--force-reinstall", "--no-deps", str(source))
        with session.chdir(folder):
            session.run("python", root / "examples/quickstart.py", env={"KERAS_BACKEND": None})


@nox.session(python=OLDEST_PYTHON)
def old_stack(session: nox.Session) -> None:
    """The pool's jobs and `fit` on Python 3.10 with TensorFlow 2.12 and the oldest dependencies."""
    install_manyfit(session, f"{TENSORFLOW}==2.12.*", *lowest("", "images", "keras-tuner"), *PYTEST)
    arguments = session.posargs or [*IN_PARALLEL, "-m", "old_stack"]
    session.env["KERAS_BACKEND"] = "tensorflow"
    session.run("pytest", *arguments)
    if not session.posargs:
        session.install("numpy==1.24.0")  # The first whose arrays TensorFlow reads in place.
        session.run("pytest", "-m", "old_stack", "tests/data/test_tensorflow_copies.py")


@nox.session(python=False)
def windows(session: nox.Session) -> None:
    """The pool, shared arrays and `fit` on Windows's Python, under Wine."""
    session.run(sys.executable, "tests/windows/run.py", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Speed and memory against peers. It takes many hours on two cores."""
    install_benchmarks(session)
    session.run("python", "-m", *(session.posargs or ["benchmarks"]))


@nox.session
def toys(session: nox.Session) -> None:
    """A toy run of each benchmark."""
    install_benchmarks(session)
    install_program(session, "ip", "iproute2")
    session.run("pytest", "-m", "benchmark", "tests/test_benchmarks.py", *session.posargs)
