"""What manyfit promises for each program: Keras's model, but not by Keras's loop."""

from pathlib import Path

import numpy as np
import pytest

import kit

#: By backend, the programs that can never leave Keras's own loop, and why.
ON_THE_STOCK_LOOP = {
    "jax": {},
    "tensorflow": {},
    "torch": {"lookups_in_the_model": "its lookup layer hands each batch to TensorFlow"},
}

MARKS = [
    pytest.mark.oracle,
    pytest.mark.every_backend,
    pytest.mark.filterwarnings("ignore:The model logs no"),
]


def check(program, folder, monkeypatch):
    def start_in(name):
        """Anew, since training uses up generators and changes callbacks."""
        (folder / name).mkdir()
        monkeypatch.chdir(folder / name)
        build, arguments = program()
        return build, {"epochs": 2, "y": None} | arguments

    def checkpoints():
        return sorted(file.name for file in Path("checkpoints").glob("*"))

    build, arguments = start_in("manyfit")
    (trial,) = kit.here(build, arguments.pop("x"), arguments.pop("y"), shuffle=False, **arguments)
    written = checkpoints()

    build, arguments = start_in("keras")
    if callable(arguments["x"]):
        arguments["x"] = arguments["x"]()
    kit.assert_matches(trial, kit.stock(trial, build, **arguments))
    assert all(np.isfinite(values).all() for values in trial.history.values())
    assert written == checkpoints()

    if kit.fast_engine() != "keras":
        is_excused = program.__name__ in ON_THE_STOCK_LOOP[kit.backend()]
        assert (trial.engine == "keras") == is_excused, trial.engine_reason
