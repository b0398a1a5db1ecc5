"""`fit` in a process of its own, as users run it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

import manyfit
from leaks import eventually, is_running

ROOT = Path(__file__).parents[3]
PREAMBLE = f"""
import os, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import manyfit, numpy as np
from kit import X, Y, mlp
"""


def run(script, **environment):
    Path("script.py").write_text(script)
    env = {k: v for k, v in {**os.environ, **environment}.items() if v is not None}
    done = subprocess.run([sys.executable, "script.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.example
def test_the_quickstart_learns_the_digits():
    lines = run((ROOT / "examples/quickstart.py").read_text())
    assert sum("completed" in line for line in lines if line.startswith("[")) == 8
    assert float(lines[-1].split()[-1]) > 0.93


@pytest.mark.every_backend_in_soak
def test_ordinary_data_gives_no_warning():
    script = """
import warnings
warnings.simplefilter("error", UserWarning)
warnings.simplefilter("error", RuntimeWarning)
x, y = X.astype("float64"), Y.astype("int64")
print(manyfit.fit(mlp, x, y, epochs=2, validation_split=0.25, verbose=0)[0].status)
"""
    assert run(PREAMBLE + script) == ["completed"]


@pytest.mark.every_backend
def test_the_caller_needs_no_guard_and_no_framework_and_workers_import_only_theirs():
    lines = run(
        PREAMBLE
        + """
print("top")
def after(model):
    import keras
    return {"backend": keras.backend.backend(), "tensorflow": "tensorflow" in sys.modules}
results = manyfit.fit(mlp, X, Y, after=after, verbose=0)
print(results[0].metrics["backend"], results[0].metrics["tensorflow"])
print(len(manyfit.open_run(results.directory)), results.directory.parent.name)
print({"keras", "jax", "tensorflow", "torch"} & set(sys.modules))
"""
    )
    backend = os.environ["KERAS_BACKEND"]
    assert lines == ["top", f"{backend} {backend == 'tensorflow'}", "1 manyfit-runs", "set()"]


@pytest.mark.every_backend
@pytest.mark.parametrize("engine", ["auto", "keras"])
def test_a_worker_holds_no_copy_of_the_data(fit, engine):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["growth"] = private_bytes() - self.model.bytes_at_birth

    def build():
        model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.bytes_at_birth = private_bytes()
        return model

    x = manyfit.share(np.zeros((65536, 2048), "float64"))  # 1 GiB, and half that as float32.
    (trial,) = fit(build, x, x[:, :1], batch_size=256, callbacks=[Watch()], engine=engine)
    assert trial.history["growth"][0] < x.nbytes / 4


def test_ctrl_c_ends_the_run_and_its_workers_and_keeps_the_finished_trials():
    Path("script.py").write_text(
        PREAMBLE + "manyfit.fit(mlp, X, Y, params=manyfit.grid(epochs=[1, 10**9]), directory='run')"
    )
    with psutil.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as caller:
        try:
            next(line for line in caller.stdout if "completed" in line)
            family = [child.pid for child in caller.children(recursive=True)]
            caller.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in caller.communicate(timeout=5)[1]
        finally:
            if caller.poll() is None:
                caller.kill()
    assert eventually(lambda: not any(map(is_running, family)))
    assert [trial.name for trial in manyfit.open_run("run")] == ["epochs=1"]


def test_workers_that_cannot_import_keras_are_an_error_not_a_loop():
    Path("keras.py").write_text("raise ImportError('Keras is broken')")
    lines = run(
        PREAMBLE
        + """
try:
    manyfit.fit(mlp, X, Y, repeats=100, verbose=0)
except ImportError as error:
    print(error)
"""
    )
    assert lines == ["Keras is broken"]


def test_what_a_worker_lacks_is_named_and_a_tensorflow_imported_late_is_seeded():
    lines = run(
        PREAMBLE
        + """
import logging, warnings
class Pager(logging.Handler):
    def emit(self, record): pass
logging.getLogger().addHandler(Pager())
def after(model):
    logging.warning("done")
    import tensorflow as tf
    return {"draw": tf.random.uniform([])}
with warnings.catch_warnings(record=True) as caught:
    results = manyfit.fit(mlp, X, Y, params=[{}, {}], epochs=0, after=after, processes=1, verbose=0)
print(len({trial.metrics["draw"] for trial in results}))
print(sum("Pager" in str(warning.message) for warning in caught))
"""
    )
    assert lines == ["1", "1"]


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.soak)])
@pytest.mark.soak
def test_a_data_set_with_processes_of_its_own_needs_no_guard(method):
    script = f"""
import keras, multiprocessing
print("top")
multiprocessing.set_start_method({method!r})
class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        assert multiprocessing.get_start_method() == {method!r}
        return X[index::2], Y[index::2]
print(manyfit.fit(mlp, Batches(workers=1, use_multiprocessing=True), verbose=0)[0].status)
"""
    assert run(PREAMBLE + script) == ["top", "completed"]
