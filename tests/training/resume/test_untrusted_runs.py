"""A run that comes from a stranger is data, and never code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import manyfit
from manyfit.runs.directory import FORMAT


@pytest.fixture
def strangers():
    """A run whose model would make a file, as would its record if that could name code."""
    shutil.copytree(Path(__file__).parents[1] / "formats" / str(FORMAT) / "plain", "run")
    folder = Path("run/trials/lr=0.1")
    marking = keras.layers.Lambda(lambda x: open("ran", "w").close() or x, output_shape=(3,))
    keras.Sequential([keras.Input((3,)), marking]).save(folder / "model.keras")
    Path("ran").unlink(missing_ok=True)
    record = json.loads((folder / "trial.json").read_text())
    record |= {"_loader": "os.system", "params": {"lr": {"$object": "open('ran', 'w')"}}}
    (folder / "trial.json").write_text(json.dumps(record))


@pytest.mark.usefixtures("strangers")
def test_opening_a_run_runs_no_code_and_imports_no_framework():
    script = """
import sys, manyfit
events = []
sys.addaudithook(lambda event, _: event == "pickle.find_class" and events.append(event))
results = manyfit.open_run("run")
print(results, results[0].params)
assert not events and not {"keras", "jax", "tensorflow", "torch"} & sys.modules.keys()
"""
    assert "open('ran', 'w')" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not Path("ran").exists()


@pytest.mark.usefixtures("strangers")
def test_a_model_of_another_process_loads_in_safe_mode():
    (trial,) = manyfit.open_run("run")
    with pytest.raises(ValueError, match="safe_mode"):
        trial.load_model()
    assert not Path("ran").exists()
    trial.load_model(safe_mode=False)(np.ones((1, 3)))
    assert Path("ran").exists()
