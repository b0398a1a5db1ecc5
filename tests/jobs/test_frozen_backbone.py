import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "frozen_backbone.py"
RUN_AND_LIST_FRAMEWORKS = """
import runpy, sys
runpy.run_path(sys.argv.pop(), run_name="__main__")
print("frameworks:", sorted({"keras", "tensorflow", "jax", "torch"} & set(sys.modules)))
"""


@pytest.mark.example
def test_heads_learn_on_one_backbone_and_the_caller_needs_no_framework(tmp_path):
    command = [sys.executable, "-c", RUN_AND_LIST_FRAMEWORKS, SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    found = dict(re.findall(r"(\w+) \(lr=\S+\): accuracy (\S+)", done.stdout))
    assert list(found) == ["colour", "direction", "width"]
    assert min(map(float, found.values())) > 0.9  # Guessing gives 0.5 at best.
    assert len(list(tmp_path.glob("manyfit-runs/**/*.keras"))) == 6
    assert "a frozen part of 3 layers computed once for each row" in done.stdout
    assert "frameworks: []" in done.stdout
