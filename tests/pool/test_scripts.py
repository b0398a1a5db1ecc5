"""Scripts as people write them: without a guard, after using a framework, with pools in pools."""

import importlib.util
import os
import subprocess
import sys

import pytest

from leaks import eventually, is_running, stretched

UNGUARDED = """\
print("top")
import manyfit
OFFSET = 10
def shift(x):
    return x + OFFSET
with manyfit.Pool(2) as pool:
    print(pool.map(shift, [1, 2]))
"""


@pytest.mark.parametrize(
    "arguments",
    [["job.py"], ["-m", "job"], ["-c", UNGUARDED], ["-"], ["-c", "import job"]],
    ids=["file", "-m", "-c", "stdin", "imported"],
)
def test_a_script_needs_no_main_guard(tmp_path, arguments):
    (tmp_path / "job.py").write_text(UNGUARDED)
    done = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, input=UNGUARDED, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("top\n[11, 12]\n", "")


def test_workers_run_with_the_callers_interpreter_flags():
    program = "import manyfit, sys; print(manyfit.Pool(1).apply(lambda: sys.flags.optimize))"
    done = subprocess.run([sys.executable, "-O", "-c", program], input=b"", capture_output=True)
    assert done.stdout.split() == [b"1"]


@pytest.mark.every_backend
def test_workers_train_after_the_caller_has_used_the_framework(run_script):
    script = """
        import keras, numpy as np, manyfit
        x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        def train(slope):
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.3), "mse")
            model.fit(x, slope * x, epochs=10, batch_size=8, verbose=0)
            return round(model.get_weights()[0].item(), 2)
        print(train(1))
        with manyfit.Pool(1) as pool:
            print(*pool.map(train, [2, 3]))
    """
    assert run_script(script).split() == ["1.0", "2.0", "3.0"]


INNER_POOLS = {
    "manyfit": "manyfit.Pool(2)",
    "multiprocessing": "multiprocessing.Pool(2)",
    "spawn": "multiprocessing.get_context('spawn').Pool(2)",
    "concurrent.futures": "concurrent.futures.ProcessPoolExecutor(2)",
}


@pytest.mark.parametrize("inner", INNER_POOLS)
def test_a_task_may_start_a_pool_which_ends_with_the_worker(run_script, inner):
    script = f"""
        import concurrent.futures, multiprocessing, os, psutil, manyfit
        def square(x):
            return x * x
        def outer():
            os.forgotten = pool = {INNER_POOLS[inner]}
            total = sum(pool.map(square, range(4)))
            return total, [child.pid for child in psutil.Process().children(recursive=True)]
        with manyfit.Pool(1) as pool:
            total, children = pool.apply(outer)
        print(total, bool(children), any(map(psutil.pid_exists, children)))
    """
    assert run_script(script).split() == ["14", "True", "False"]


LOADERS = {
    "torch": """
        import torch
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * index, os.getpid()
        def batches():
            loader = torch.utils.data.DataLoader(Squares(), num_workers=2, persistent_workers=True)
            return iter(loader)
    """,
    "keras": """
        import keras
        class Squares(keras.utils.PyDataset):
            num_batches = 4
            def __getitem__(self, index):
                return np.array([index * index]), np.array([os.getpid()])
        def batches():
            from keras.src.trainers.data_adapters import get_data_adapter
            adapter = get_data_adapter(Squares(workers=2, use_multiprocessing=True))
            adapter.on_epoch_begin()
            return adapter.get_numpy_iterator()
    """,
}


@pytest.mark.parametrize("library", LOADERS)
@pytest.mark.soak
def test_a_task_may_load_data_in_processes_which_end_with_the_worker(start_script, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    script = f"""
        import os, time, numpy as np, manyfit
        {LOADERS[library]}
        def train():
            os.forgotten = iterator = batches()
            return os.getpid(), [[column.item() for column in next(iterator)] for _ in range(4)]
        pool = manyfit.Pool(1)
        worker, rows = pool.apply(train)
        print(worker, sum(square for square, _ in rows), *[pid for _, pid in rows])
        time.sleep(600)
    """
    caller = start_script(script)
    worker, total, *loaders = map(int, caller.stdout.readline().split())
    assert total == 14
    assert not {worker, caller.pid, os.getpid()} & set(loaders)
    caller.kill()
    assert eventually(lambda: not any(map(is_running, [worker, *loaders])), within=stretched(5))
