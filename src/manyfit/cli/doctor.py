"""`manyfit doctor`. Each of its checks yields lines of facts, and the problems among them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import typer
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from manyfit.cli.probe import ProbeFailed, probe
from manyfit.devices import limits, mps, nvml
from manyfit.devices.capacity import gpu_capacity, host_capacity, is_mostly_held
from manyfit.devices.defaults import GROW_ON_DEMAND
from manyfit.devices.frameworks import TITLES
from manyfit.devices.gpus import visible_gpus
from manyfit.devices.holders import name_holders
from manyfit.devices.nvml import Gpu
from manyfit.serialization.inheritance import keras_backend
from manyfit.system.memory import available_memory, format_bytes
from manyfit.system.process.usage import usable_cores

_SHM = "/dev/shm"
#: NCCL passes data between GPUs through /dev/shm, of which Docker gives only 64 MB.
_SHM_FOR_NCCL = 2**30


class Problem(NamedTuple):
    """Something that keeps manyfit from working well here, and what to do about it."""

    what: str
    remedy: str = ""
    """The remedy is empty if `what` includes it."""


Findings = Iterator[str | Problem]


def doctor(
    timeout: float = typer.Option(60, min=0, help="The seconds that a framework has to answer."),
    benchmark: bool = typer.Option(
        False, "--benchmark", help="Also time small sweeps against stock Keras, for some minutes."
    ),
) -> None:
    """Show the GPUs, frameworks, cores and memory, and the remedy for each problem."""
    console = Console(highlight=False, markup=False, emoji=False)
    problems: list[Problem] = []

    def show(text: str, indent: int = 0, style: str = "") -> None:
        line = Text(text, style)  # A process's name stays text.
        if console.is_terminal:
            console.print(Padding.indent(line, indent))
        else:
            console.print(" " * indent, line, sep="", soft_wrap=True)

    gpus, gpu_findings = _check_gpus()
    sections = {
        "GPUs": gpu_findings,
        "Frameworks": _check_frameworks(len(gpus), timeout),
        "Host": _check_host(len(gpus)),
    }
    for title, findings in sections.items():
        show(title, style="bold")
        for finding in findings:
            if isinstance(finding, Problem):
                problems.append(finding)
            else:
                show(finding, 2)
        console.print()
    if benchmark:
        show("Benchmark", style="bold")
        for line in _benchmark():
            show(line, 2)
        console.print()
    if not problems:
        show("No problems found.", style="bold green")
        return
    show("1 problem" if len(problems) == 1 else f"{len(problems)} problems", style="bold red")
    for number, problem in enumerate(problems, 1):
        show(f"{number}. {problem.what}", 2)
        if problem.remedy:
            show(problem.remedy, 5, "cyan")


def _benchmark() -> Iterator[str]:
    try:
        from manyfit.cli.benchmark import measuring, table
    except ImportError as error:  # The checks have found the cause, and its remedy.
        yield f"Not run: {error}"
        return
    yield from table.lines_of(measuring.measure_all())


def _check_gpus() -> tuple[list[Gpu], Findings]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        installed, visible = nvml.installed_gpus(), visible_gpus()
    driver_warnings = dict.fromkeys(str(warning.message) for warning in caught)
    return visible, _about_gpus(installed, visible, driver_warnings)


def _check_frameworks(gpus: int, timeout: float) -> Findings:
    installed = [name for name in TITLES if importlib.util.find_spec(name)]
    yield from _about_keras(installed)
    for name in TITLES:
        if name in installed:
            yield from _about_framework(name, gpus, timeout)
        else:
            yield f"{TITLES[name]}: not installed"


def _check_host(gpus: int) -> Findings:
    cores, machines = usable_cores(), os.cpu_count() or 1
    bound = f" of {machines}, by affinity, a container's quota or Slurm" if cores < machines else ""
    yield f"Cores: {cores}{bound}"
    available, where = available_memory()
    yield f"Memory: {format_bytes(available)} free {where}"
    if (capacity := host_capacity()).workers < cores:
        yield Problem(
            f"The memory holds workers for {capacity.workers} of the {cores} cores: "
            f"{capacity.reason}.",
            "Free some, or raise the limit: `docker run --memory`, `sbatch --mem`.",
        )
    if not os.path.isdir(_SHM):
        yield "Shared memory: arrays are bound by the memory above"
        return
    shm = shutil.disk_usage(_SHM)
    yield (
        f"Shared memory: {_SHM} has {format_bytes(shm.free)} of {format_bytes(shm.total)} free; "
        "manyfit's arrays do not use it"
    )
    if shm.free < _SHM_FOR_NCCL and gpus > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        yield Problem(
            f"{_SHM} may be too small for NCCL, which trains one model on several GPUs.",
            "Start the container with `--shm-size=1g`, or set NCCL_SHM_DISABLE=1.",
        )


def _about_gpus(
    installed: Sequence[Gpu], visible: Sequence[Gpu], driver_warnings: Iterable[str]
) -> Findings:
    yield from map(Problem, driver_warnings)
    if not installed:
        yield "None: no NVIDIA driver shows a GPU here, so workers use the CPU."
        yield "If there is one, install its driver. Docker needs `--gpus all`, Slurm `--gpus`."
        return
    yield f"Driver: {nvml.driver_version() or 'version unknown'}"
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield f"CUDA_VISIBLE_DEVICES={chosen!r} shows {len(visible)}; {len(installed)} installed"
        if chosen.strip() not in ("", "-1") and len(visible) < len(chosen.split(",")):
            yield Problem(
                f"An entry of CUDA_VISIBLE_DEVICES={chosen!r} names no GPU, which ends the list "
                "for CUDA, or repeats one, which hides them all.",
                "List numbers or UUIDs from `nvidia-smi -L`, each once, or unset it.",
            )
    for index, gpu in enumerate(visible):
        yield from _about_gpu(f"gpu:{index}", gpu)
    state = "running, and workers use it" if mps.daemon_runs() else "not running"
    yield f"MPS: {state} ({mps.pipe_directory()})"
    if visible:
        yield from _about_variables()


def _about_gpu(name: str, gpu: Gpu) -> Findings:
    memory = "memory unknown"
    if gpu.free is not None and gpu.total is not None:
        memory = f"{format_bytes(gpu.free)} of {format_bytes(gpu.total)} free"
    mode = "" if gpu.mode == "shared" else f", {gpu.mode} mode"
    yield f"{name}  {gpu.name}, {memory}{mode} ({gpu.uuid})"
    for holder in gpu.holders:
        yield f"       held by {name_holders([holder])}"
    capacity = gpu_capacity(gpu)
    if capacity.workers < 2 or is_mostly_held(gpu):
        yield Problem(f"{name} ({gpu.name}) {capacity.reason}.", capacity.remedy)
    elif gpu.free is None:
        yield Problem(
            f"The driver does not tell the memory of {name}, so `fit` runs one trial at a time "
            "on it.",
            "Pass a number as `per_gpu` to run more. They then have no memory limit.",
        )


def _about_variables() -> Findings:
    for name, value in limits.growth(os.environ).items():
        if value != GROW_ON_DEMAND[name]:
            yield Problem(
                f"With {name}={os.environ[name]}, a framework takes most of a GPU as it starts.",
                "Unset it.",
            )
    if all(map(os.environ.get, limits.JAX_FRACTIONS)):
        new, old = limits.JAX_FRACTIONS
        yield Problem(f"JAX refuses to start with both {new} and {old}.", f"Unset {old}.")


def _about_keras(installed: Sequence[str]) -> Findings:
    backend = keras_backend()
    try:
        yield f"Keras {importlib.metadata.version('keras')}: on {TITLES.get(backend, backend)}"
    except importlib.metadata.PackageNotFoundError:
        yield "Keras: not installed"
        extra = backend if backend in installed else "jax"
        yield Problem(
            "`fit` needs Keras; `Pool` does not.", f"Run `pip install 'manyfit[{extra}]'`."
        )
        return
    if backend not in installed:
        other = f"Set KERAS_BACKEND={installed[0]}, or install" if installed else "Install"
        extra = backend if backend in TITLES else "jax"
        yield Problem(
            f"Keras's backend is {backend!r}, and `fit` needs an installed one of "
            f"{', '.join(TITLES)}.",
            f"{other} one: `pip install 'manyfit[{extra}]'`.",
        )


def _about_framework(name: str, gpus: int, timeout: float) -> Findings:
    title = TITLES[name]
    try:
        seen = probe(name, timeout)
    except ProbeFailed as failure:
        yield f"{title}: does not work"
        yield Problem(f"{title} {failure.what}", failure.remedy)
        return
    devices = {0: "only the CPU", 1: "1 GPU"}.get(seen.gpus, f"{seen.gpus} GPUs")
    yield f"{title} {seen.version}: sees {devices}"
    if gpus and not seen.gpus:
        unless = "" if name == keras_backend() else " That matters only if you train with it."
        yield Problem(f"{title} sees only the CPU: {seen.cause}.{unless}", seen.remedy)
    if name == "tensorflow" and [*map(int, seen.version.split(".")[:2])] < [2, 10]:
        yield Problem(f"`fit` needs TensorFlow 2.10 or later, not {seen.version}.", "Upgrade it.")
