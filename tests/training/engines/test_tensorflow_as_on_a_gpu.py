"""TensorFlow's programs for a GPU, counted on the CPU. Each round of an open loop is a wait."""

import functools
import re

import pytest
from keras import layers

import kit
from kit import X, Y

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]

#: An epoch is a full chunk of four batches, and then a chunk of three.
OPTIONS = {"epochs": 2, "batch_size": 10}
here = functools.partial(kit.here, shuffle=False, tuning={"longest_chunk": 4}, **OPTIONS)


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Switches the GPU's branches on, and collects the functions that are given to XLA."""
    kit.only_on("tensorflow")
    import tensorflow as tf

    from manyfit.training.engines import programs
    from manyfit.training.engines.tensorflow import formula_trace, functions, graph_trace
    from manyfit.training.engines.tensorflow.passes import stacking

    def concrete(function, signature, uses_xla):
        traced = tf.function(function, jit_compile=uses_xla, autograph=False)
        made.append((traced, signature))
        return traced.get_concrete_function(*signature)

    made = []
    monkeypatch.setattr(programs.programs, "_kept", type(programs.programs._kept)())
    for module in (functions, stacking):
        monkeypatch.setattr(module, "is_on_a_gpu", lambda: True)
    for module in (formula_trace, graph_trace, stacking):
        monkeypatch.setattr(module, "concrete", concrete)
    return made


def network(noise=layers.Dropout, jit_compile=True):
    return kit.classifier(noise(0.3), optimizer="sgd", jit_compile=jit_compile)


def loops_in(function, signature):
    graph = function.get_concrete_function(*signature).graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return sum(node.op.endswith("While") for node in nodes)


def test_a_stack_has_two_loops_of_steps_and_none_over_its_members(programs):
    last = here(network, X, Y, repeats=2, engine="fused")[-1]
    assert kit.way_of(last) == "stacked into one program, in a group of 2"
    assert loops_in(*programs[-1]) == 2
    kit.assert_matches(last, kit.stock(last, network, **OPTIONS))


def test_xla_knows_the_rounds_of_a_full_chunk():
    import tensorflow as tf

    from manyfit.training.engines.tensorflow.functions import loop

    @tf.function(jit_compile=True)
    def steps(count, x):
        return loop(lambda index, x: [index + 1, x @ x], [x], count, 64, uses_xla=True)

    text = steps.experimental_get_compiler_ir(tf.constant(3), tf.eye(4))("optimized_hlo")
    assert re.findall(r'known_trip_count":\{"n":"(\d+)', text) == ["64"]


@pytest.mark.soak
@pytest.mark.parametrize("noise", [layers.Dropout, layers.GaussianNoise], ids=["formula", "graph"])
def test_a_model_alone_takes_a_full_chunk_in_a_loop_of_its_own(programs, noise):
    build = functools.partial(network, noise=noise)
    (trial,) = here(build, X, Y)
    assert loops_in(*programs[-1]) == 2
    kit.assert_matches(trial, kit.stock(trial, build, **OPTIONS))


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": False}, pytest.param({"noise": layers.GaussianNoise}, marks=pytest.mark.soak)],
)
def test_draws_without_a_batched_form_are_not_stacked(options):
    last = here(functools.partial(network, **options), X, Y, repeats=2, engine="fused")[-1]
    assert re.search(
        "no stacking: the operation Stateless.* has no batched form", last.engine_reason
    )
