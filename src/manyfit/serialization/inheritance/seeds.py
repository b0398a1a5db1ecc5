"""The global random generators of NumPy, PyTorch and Keras 2, and Python's own.

As after a fork, a worker goes on from the state of a generator that the caller has seeded, and
Python's `random` is seeded afresh. Unlike after a fork, a generator that nobody seeded does not
give every worker the same numbers.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from manyfit.serialization.import_hooks import imported, when_imported


class _Generator(NamedTuple):
    is_seeded: Callable[[Any], bool]
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]
    reseed: Callable[[Any], object]


def _numpy_is_seeded(module: Any) -> bool:
    # The generator starts with a seed sequence, which `seed()` discards.
    return module.mtrand._rand._bit_generator._seed_seq is None


def _read_numpy(module: Any) -> object:
    kind, key, *rest = module.get_state()
    return (kind, key.tobytes(), *rest)


def _write_numpy(module: Any, state: tuple[Any, ...]) -> None:
    module.seed()  # So that it counts as seeded, should this worker start workers.
    module.set_state((state[0], memoryview(state[1]).cast("I").tolist(), *state[2:]))


def _write_keras_2(backend: Any, state: tuple[Any, ...]) -> None:
    backend._SEED_GENERATOR.generator = random.Random()
    backend._SEED_GENERATOR.generator.setstate(state)


#: What `set_random_seed` gives Keras 2 to draw its layers' seeds from.
_KERAS_2 = _Generator(
    lambda backend: bool(getattr(vars(backend).get("_SEED_GENERATOR"), "generator", None)),
    lambda backend: backend._SEED_GENERATOR.generator.getstate(),
    _write_keras_2,
    lambda backend: "_SEED_GENERATOR" in vars(backend) and vars(backend._SEED_GENERATOR).clear(),
)

_GENERATORS = {
    **dict.fromkeys(("keras.backend", "keras.src.backend", "tf_keras.src.backend"), _KERAS_2),
    "numpy.random": _Generator(_numpy_is_seeded, _read_numpy, _write_numpy, lambda m: m.seed()),
    "torch": _Generator(
        lambda torch: torch.initial_seed() < 2**32,  # Left alone, it takes 64 random bits.
        lambda torch: (torch.initial_seed(), torch.get_rng_state().numpy().tobytes()),
        lambda torch, state: (
            torch.manual_seed(state[0]),
            torch.set_rng_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8)),
        ),
        lambda torch: torch.seed(),
    ),
}

#: In a worker, the state that each seeded generator started from.
_starts: dict[str, object] = {}
#: The state of `random` before the initializer ran, and after it, if that seeded it.
_python_before: object = None
_python_start: tuple[Any, ...] | None = None


def capture() -> dict[str, object]:
    """Return the state of each generator that has been seeded, by its module."""
    states = {}
    for name, generator in _GENERATORS.items():
        module = imported(name) if name in sys.modules else None
        if module is not None and generator.is_seeded(module):
            states[name] = generator.read(module)
    return states


def inherit(states: Mapping[str, object]) -> None:
    """Start each generator from the first state that the caller sends for it.

    Going back to a later state would repeat this worker's draws.
    """
    for name in states.keys() - _starts.keys():
        _starts[name] = states[name]
        when_imported(name, functools.partial(_restart, name))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Undo the seeding that a module does as it is imported: the caller is past that point."""
    python, others = random.getstate(), capture()
    yield
    random.setstate(python)
    for name, state in {**_starts, **others}.items():
        if (module := imported(name)) is not None:
            _GENERATORS[name].write(module, state)


def before_initializer() -> None:
    global _python_before
    _python_before = random.getstate()


def keep_changes() -> None:
    """Start from what the initializer has seeded."""
    global _python_start
    _starts.update(capture())
    if random.getstate() != _python_before:
        _python_start = random.getstate()


def forget_task(*, seeded: bool) -> None:
    """Undo a task's effect on the generators.

    Keras draws its seeds from `random`, so that is always renewed. The others are renewed if the
    task has `seeded` them.
    """
    if _python_start is None:
        random.seed()
    elif seeded:
        random.setstate(_python_start)
    for name in _GENERATORS if seeded else ():
        if (module := imported(name)) is not None:
            _restart(name, module)


def _restart(name: str, module: Any) -> None:
    if name in _starts:
        _GENERATORS[name].write(module, _starts[name])
    else:
        _GENERATORS[name].reseed(module)
