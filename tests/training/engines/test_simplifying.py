"""The passes over a script on PyTorch, against the calls that they replace."""

import numpy as np
import pytest

import kit

pytestmark = pytest.mark.every_backend


@pytest.fixture
def torch():
    kit.only_on("torch")
    return pytest.importorskip("torch")


def rewritten(step, state, rewrite):
    """Return the names of the calls that are left. Two steps must give the plain results."""
    import torch

    from manyfit.training.engines.torch.recording import Recording
    from manyfit.training.engines.torch.tape import Tape

    recorded, played, plain = ([tensor.clone() for tensor in state] for _ in range(3))
    with Tape(recorded, [], 1 << 20) as tape:
        results = step(*recorded)
    script = rewrite(tape.script(results))
    play = Recording.of(script, keeps_workspaces=False).bound()
    got, wanted = (
        [take() for _ in range(2)] for take in (lambda: play(played, []), lambda: step(*plain))
    )
    torch.testing.assert_close([got, played], [wanted, plain], rtol=1e-6, atol=1e-7, equal_nan=True)
    return [line.function.__name__.partition(".")[0] for line in script.lines]


def copy_of(tensor):
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


STEPS = {
    "a repeat": (lambda a, b: [a * 2 + a * 2], "mul add"),
    "another type of number": (lambda a, b: [b * 2, b * 2.0], "mul mul"),
    "a write in between": (lambda a, b: [a * 2, a.add_(1) * 1, a * 2], "mul add_ mul mul"),
    "a write to a view": (lambda a, b: [a * 2, a[0].add_(1) * 1, a * 2], "mul select add_ mul mul"),
    "a write to a result": (lambda a, b: [a * 2, (a * 2).add_(1)], "mul mul add_"),
    "a copy": (lambda a, b: [copy_of(a * 2)], "mul"),
    "a copy of the state": (
        lambda a, b: [copy_of(a), a.add_(1) * 1],
        "new_empty_strided copy_ add_ mul",
    ),
    "a copy that is changed": (
        lambda a, b: [c := a * 2, copy_of(c).add_(1)],
        "mul new_empty_strided copy_ add_",
    ),
    "an assignment": (lambda a, b: [a.copy_(a + 1) * 1], "add_ mul"),
    "an assignment that is used": (lambda a, b: [c := a + 1, a.copy_(c) * 1], "add copy_ mul"),
    "an assignment that casts": (lambda a, b: [b.copy_(b + 1.5) * 1], "add copy_ mul"),
    "an assignment of a view": (lambda a, b: [a.copy_(a + a.t()) * 1], "t add copy_ mul"),
}


@pytest.mark.parametrize(("step", "calls"), STEPS.values(), ids=STEPS)
def test_only_calls_that_change_nothing_are_taken_out(torch, step, calls):
    from manyfit.training.engines.torch.passes.simplifying import simplified

    state = [torch.arange(9.0).view(3, 3), torch.arange(3)]
    assert rewritten(step, state, simplified) == calls.split()


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"beta_1": 0.0, "epsilon": 0.1, "weight_decay": 0.1}, True),
        ({"amsgrad": True}, False),
    ],
)
@pytest.mark.usefixtures("compiles")
def test_fused_adam_trains_as_keras_does(torch, monkeypatch, options, is_fused):
    import keras

    def build():
        return kit.classifier(optimizer=keras.optimizers.Adam(0.05, **options))

    def fused(*given, stock=torch._fused_adam_, **named):
        calls.append(len(given[0]))
        stock(*given, **named)

    calls, x = [], np.pad(kit.X[:, :5], [(0, 0), (0, 1)])  # One input has no gradient at all.
    monkeypatch.setattr(torch, "_fused_adam_", fused)
    (trial,) = kit.here(build, x, kit.Y, epochs=3, shuffle=False)
    assert calls == [4] * 9 * is_fused
    kit.assert_matches(trial, kit.stock(trial, build, x, epochs=3))
