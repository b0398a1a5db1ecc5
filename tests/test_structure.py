"""The rules of the source that import-linter cannot hold."""

import ast
import graphlib
import importlib
import importlib.util
import multiprocessing
import sys
from pathlib import Path

import pytest

import kit
import manyfit
from manyfit.system.patching import Patch

ROOT = Path(manyfit.__file__).parent
FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions, and those for types."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_no_modules_import_each_other_but_for_results_that_run_models():
    graph = {module: set(imports_of(module)) & FILES.keys() for module in FILES}
    graph["manyfit.runs.results"] -= {
        f"manyfit.training.run.{n}" for n in ("inference", "ensembles")
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def missing_targets(modules):
    import keras

    stack = {keras.backend.backend(), "keras3" if hasattr(keras, "ops") else "keras2"}
    stack |= {"keras3.16"} if [*map(int, keras.__version__.split(".")[:2])] >= [3, 16] else set()
    values = (value for name in modules for value in vars(importlib.import_module(name)).values())
    values = (each for v in values for each in (v.values() if isinstance(v, dict) else [v]))
    patches = [value for value in values if isinstance(value, Patch)]
    missing = []
    for patch in patches:
        package = patch.target.replace(":", ".").partition(".")[0]
        if stack.issuperset(patch.requires) and importlib.util.find_spec(package):
            try:
                patch.resolve()
            except (ImportError, AttributeError):
                missing.append(patch.target)
    return len(patches), missing


def attributes_that_objects_lack():
    """The private attributes that manyfit sets on single objects, which no class declares."""
    import keras

    model = kit.classifier()
    model.fit(kit.X[:2], kit.Y[:2], verbose=0)
    wanted = [(model, "_jit_compile"), (multiprocessing.current_process(), "_identity")]
    if hasattr(keras, "ops"):
        callbacks = keras.callbacks.CallbackList([])
        wanted += [(callbacks, "_async_train"), (callbacks, "_async_test")]
        wanted += [(model, "_initial_epoch")]
    if kit.backend() == "tensorflow":
        wanted += [(sys.modules["tensorflow"].Variable(0.0), "_handle")]
        wanted += [
            (model, "_distribute_strategy" if hasattr(keras, "ops") else "_distribution_strategy")
        ]
    return [name for owner, name in wanted if not hasattr(owner, name)]


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_the_target_of_each_patch_exists():
    modules = [name for name in FILES if name.endswith(".patches")]
    with manyfit.Pool(1, devices="cpu") as pool:  # So that this process imports no framework.
        count, missing = pool.apply(missing_targets, (modules,))
        missing += pool.apply(attributes_that_objects_lack)
    assert count > 0
    assert missing == []


def test_patches_are_declared_in_the_patches_file_of_their_layer():
    declaring = {name for name, file in FILES.items() if " Patch(" in file.read_text("utf-8")}
    assert declaring
    assert [name for name in declaring if not name.endswith(".patches")] == []


def test_a_patch_of_a_class_or_an_instance_ends_with_its_block():
    patch = Patch("graphlib:TopologicalSorter.is_active", "To be tested.")
    sorter, other = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    stock = graphlib.TopologicalSorter.is_active
    with patch.applied(lambda stock: lambda self: "all"):
        with patch.applied(lambda stock: lambda: f"one of {stock()}", sorter):
            assert (sorter.is_active(), other.is_active()) == ("one of all", "all")
        assert sorter.is_active() == "all"
    assert graphlib.TopologicalSorter.is_active is stock
