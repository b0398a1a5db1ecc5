"""`python -m benchmarks.gpu_sweep` and `manyfit doctor --benchmark`, on a stand-in for a GPU."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def gpu_sweep(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_sweep", "--backends=jax", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout


def cases_in(output):
    return [json.loads(line) for line in output.splitlines()[1:]]


def test_without_a_gpu_it_skips_and_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert gpu_sweep() == (0, "Skipped: there is no GPU here.\n")


def test_a_carried_wheel_is_imported_but_never_hides_an_installed_package(machine, tmp_path):
    machine("t")
    modules = {"numpy": "numpy", "not_installed": "sitecustomize"}
    leaves = "import numpy, os; os._exit(7 + hasattr(numpy, 'ndarray'))"
    for name, module in modules.items():
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{module}/__init__.py", leaves)
    code, output = gpu_sweep("probe", f"--wheels={tmp_path}")
    assert code == 1
    assert cases_in(output)[0]["error"].endswith("ended with 8")


def test_a_part_that_overruns_is_reported(machine):
    machine("t")
    code, output = gpu_sweep("tests", "--seconds=0.2")
    assert code == 1
    assert cases_in(output)[0]["error"].startswith("the time was up")


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_the_probe_and_the_sweeps_print_a_line_for_each_case(machine):
    machine("t")
    code, output = gpu_sweep("probe", "sweeps", "--toy", "--cases", "MLP", "--workloads", "mlp64")
    probe, *ways, ratios = cases_in(output)
    assert code == 0
    assert probe["difference"] < 1e-4
    assert [way["way"] for way in ways] == ["manyfit", "vmap by hand", "for loop", "tuned loop"]
    assert ratios["for loop"]["ratio"] == round(ways[2]["seconds"] / ways[0]["seconds"], 2)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_doctors_benchmark_has_a_row_and_a_reason_for_each_kind_of_model():
    from manyfit.cli.benchmark.cases import CASES

    command = [sys.executable, "-m", "manyfit", "doctor", "--benchmark"]
    lines = subprocess.check_output(command, text=True).partition("Benchmark\n")[2].splitlines()
    for name, row in zip(CASES, lines[1:], strict=False):
        models, *_, difference = row.removeprefix(f"  {name}").split()[:6]
        assert (int(models), float(difference) < 1e-3) == (2, True)
        assert any(line.startswith(f"  {name}, 2 models: compiled") for line in lines)
