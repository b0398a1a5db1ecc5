"""The global state that each trial has to itself, though several live in one process."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.runs.framework import without_tensorflow
from manyfit.serialization.inheritance import when_imported
from manyfit.training.compat import kernel_settings, patches
from manyfit.training.compat.keras_api import (
    BACKEND,
    IS_KERAS_2,
    keras,
    noting_xla_left_open,
    to_numpy,
)
from manyfit.workers.context import Context, using

if not IS_KERAS_2:
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator

#: The parts of Keras's global state that tell of earlier models, and are no settings.
_TRACES = ("object_name_uids", "global_seed_generator", "uninitialized_variables")

_skipped_by_saving: dict[str, Any] = {}


class GlobalState:
    """One trial's random generators, Keras's settings and name counters, and `manyfit.current()`.

    A trial starts from the settings of its process, and leaves the process as it found it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._blocks: list[Callable[[], contextlib.AbstractContextManager[Any]]] = []
        self._entries: list[contextlib.ExitStack] = []
        self._state = _Globals.capture()
        if IS_KERAS_2:
            keras.backend.clear_session()
        else:
            settings = {k: v for k, v in vars(self._state.tracker).items() if k not in _TRACES}
            self._state.tracker = threading.local()
            for name, value in settings.items():
                setattr(
                    self._state.tracker,
                    name,
                    copy.copy(value) if type(value) in (list, dict) else value,
                )

    @property
    def is_entered(self) -> bool:
        return bool(self._entries)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outside = _Globals.capture()
        self._state.install(outside)
        self._entries.append(contextlib.ExitStack())
        try:
            with using(self._context), noting_xla_left_open(), self._entries[-1] as entry:
                for block in self._blocks:
                    entry.enter_context(block())
                yield
        finally:
            self._entries.pop()
            self._state = _Globals.capture()
            outside.install(self._state)

    def update_context(self, **fields: Any) -> None:
        """Change what `manyfit.current()` gives. Call this inside `entered`."""
        self._context = dataclasses.replace(self._context, **fields)
        self._entries[-1].enter_context(using(self._context))

    def include(self, block: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Be inside `with block()` from now on, whenever this is entered."""
        self._entries[-1].enter_context(block())
        self._blocks.append(block)


def set_seed(seed: int) -> None:
    with without_tensorflow():
        keras.utils.set_random_seed(seed)


def _seed_late(tensorflow: Any) -> None:
    """Seed TensorFlow once a trial on another backend has imported it after all."""
    if (seed := global_state.get_global_attribute("global_random_seed")) is not None:
        tensorflow.random.set_seed(seed)


if "tensorflow" not in sys.modules:
    when_imported("tensorflow", _seed_late)


@dataclass(frozen=True)
class RandomState:
    """Every global generator whose state can be read. TensorFlow's cannot."""

    python: Any
    numpy: Any
    torch: Any
    cuda: Any

    @classmethod
    def capture(cls) -> RandomState:
        cpu = cuda = None
        if BACKEND == "torch":
            torch = sys.modules["torch"]
            cpu = torch.get_rng_state().numpy()
            if torch.cuda.is_initialized():
                cuda = [state.numpy() for state in torch.cuda.get_rng_state_all()]
        return cls(random.getstate(), np.random.get_state(), cpu, cuda)

    def digest(self) -> bytes:
        arrays = [self.numpy[1], *([] if self.torch is None else [self.torch]), *(self.cuda or [])]
        rest = repr((self.python, self.numpy[2:])).encode()
        return hashlib.sha256(rest + b"".join(array.tobytes() for array in arrays)).digest()

    def install(self) -> None:
        random.setstate(self.python)
        state = self.numpy
        if isinstance(state, tuple):  # NumPy takes a list in a fifth of the time of its own array.
            state = state[0], state[1].tolist(), *state[2:]
        np.random.set_state(state)
        if self.torch is not None:
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.tensor(self.torch))
            if self.cuda is not None:
                torch.cuda.set_rng_state_all([torch.tensor(state) for state in self.cuda])


def keras_settings() -> dict[str, Any]:
    """Return all that Keras 3 keeps for the present trial, but the traces of earlier models."""
    own = vars(global_state.GLOBAL_STATE_TRACKER)
    return {name: own[name] for name in sorted(own) if name not in _TRACES}


@contextlib.contextmanager
def remembering_what_saving_skips() -> Iterator[None]:
    """Keep, from one model to the next, the names of the attributes that Keras does not save.

    It finds them by making a layer, a metric or an optimizer. It does so for each one that it
    saves, since it stores them under "skipset" and looks them up under "skiplist".
    """
    own = {} if IS_KERAS_2 else vars(global_state.GLOBAL_STATE_TRACKER)
    own.update(_skipped_by_saving)
    try:
        yield
    finally:
        for name in [name for name in own if name.startswith("saving_attr_skip")]:
            names = _skipped_by_saving[name] = own.pop(name)
            _skipped_by_saving[name.replace("skipset", "skiplist")] = names


def global_seed_state() -> Any:
    """Return the state of the generator behind unseeded `keras.random` calls, if there is one."""
    generator = None if IS_KERAS_2 else global_state.get_global_attribute("global_seed_generator")
    return None if generator is None else to_numpy(generator.state)


def set_global_seed_state(state: Any) -> None:
    if state is not None:
        seed_generator.global_seed_generator().state.assign(state)


@dataclass
class _Globals:
    randomness: RandomState
    floatx: str
    epsilon: float
    image_data_format: str
    #: Keras 3 keeps the rest in one thread-local object. For Keras 2 this is the dtype policy.
    tracker: Any
    kernels: kernel_settings.Values

    @classmethod
    def capture(cls) -> _Globals:
        backend = keras.backend
        tracker = (
            keras.mixed_precision.global_policy()
            if IS_KERAS_2
            else global_state.GLOBAL_STATE_TRACKER
        )
        settings = backend.floatx(), backend.epsilon(), backend.image_data_format()
        return cls(RandomState.capture(), *settings, tracker, kernel_settings.read())

    def install(self, present: _Globals) -> None:
        self.randomness.install()
        kernel_settings.install(self.kernels, present.kernels)
        keras.backend.set_floatx(self.floatx)
        keras.backend.set_epsilon(self.epsilon)
        # Setting it makes a new string, for which each recording on PyTorch would be checked anew.
        if self.image_data_format != present.image_data_format:
            keras.backend.set_image_data_format(self.image_data_format)
        if not IS_KERAS_2:
            patches.GLOBAL_STATE_TRACKER.install(lambda stock: self.tracker, global_state)
        elif keras.mixed_precision.global_policy().name != self.tracker.name:
            keras.mixed_precision.set_global_policy(self.tracker)
