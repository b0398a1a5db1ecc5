"""One pool, used from the cells of a real Jupyter kernel."""

import os
import textwrap
import time

import pytest

from leaks import stretched

jupyter_client = pytest.importorskip("jupyter_client")


class Notebook:
    def __init__(self, kernel, client, folder):
        self.kernel, self.client, self.folder = kernel, client, folder

    def run(self, source, interrupt_at=None):
        """Return the cell's output. The stop button is pressed once it shows `interrupt_at`."""
        shown = []

        def show(message):  # Only the messages that belong to this cell.
            content = message["content"]
            shown.append(content.get("text", "") + "\n".join(content.get("traceback", [])))
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.interrupted_at = time.monotonic()
                self.kernel.interrupt_kernel()

        self.client.execute_interactive(
            textwrap.dedent(source), output_hook=show, timeout=60, stop_on_error=False
        )
        return "".join(shown)


@pytest.fixture(autouse=True)
def _every_test_cleans_up():
    """The kernel and its pool are shared, and its workers come and go."""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython")}
    environment.pop("PYTEST_CURRENT_TEST", None)  # The kernel treats output differently under it.
    kernel, client = jupyter_client.manager.start_new_kernel(cwd=folder, env=environment)
    try:
        notebook = Notebook(kernel, client, folder)
        assert notebook.run("%colors nocolor\nimport manyfit\npool = manyfit.Pool(1)") == ""
        yield notebook
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_functions_and_classes_from_cells_travel_both_ways(notebook):
    notebook.run("""
        class Point:
            def __init__(self, x):
                self.x = x
            def moved(self, by):
                return Point(self.x + by * SCALE)
    """)
    notebook.run("SCALE = 10")
    assert notebook.run(
        "print([(type(p) is Point, p.x) for p in pool.map(Point(1).moved, [2])])"
    ) == ("[(True, 21)]\n")


def test_an_edited_cell_takes_effect(notebook):
    notebook.run("def task(x): return Model().predict(helper(x))")
    for step, scale, expected in [(1, 10, 20), (2, 10, 30), (2, 100, 300)]:
        notebook.run(f"def helper(x): return x + {step}")
        notebook.run(f"class Model:\n  def predict(self, x): return x * {scale}")
        assert notebook.run("print(pool.apply(task, [1]))") == f"{expected}\n"


def test_an_edited_module_takes_effect_once_reloaded(notebook):
    module = notebook.folder / "builders.py"
    module.write_text("def units(): return 64")
    assert notebook.run("import builders; print(pool.apply(builders.units))") == "64\n"
    module.write_text("def units(): return 128")
    notebook.run("import importlib; importlib.reload(builders)")
    assert notebook.run("print(pool.apply(builders.units))") == "128\n"


def test_a_workers_output_shows_in_the_cell_that_asked_for_it(notebook):
    shown = notebook.run("""
        import os
        def speak():
            print("from Python")
            os.write(1, b"from C\\n")
        pool.apply(speak)
        print("from the cell")
    """)
    assert shown == "from Python\nfrom C\nfrom the cell\n"


def test_a_traceback_shows_the_cells_line(notebook):
    notebook.run("def divide(x):\n    return 1 / x  # the culprit")
    assert "return 1 / x  # the culprit" in notebook.run("pool.apply(divide, [0])")


def test_an_interrupt_returns_at_once_and_leaves_the_pool_usable(notebook):
    source = "import time; pool.map(lambda _: print('training') or time.sleep(600), range(9))"
    assert "KeyboardInterrupt" in notebook.run(source, interrupt_at="training")
    assert time.monotonic() - notebook.interrupted_at < stretched(2)
    assert notebook.run("print(pool.map(abs, [-1, -2]))") == "[1, 2]\n"
