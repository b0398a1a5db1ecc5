"""What `engine="auto"` settles by measurement, where the work ahead pays for one."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence

from manyfit.devices.gpus import visible_gpus
from manyfit.system import timings
from manyfit.system.stopwatch import spending
from manyfit.training.compat.keras_api import BACKEND, is_on_a_gpu, keras
from manyfit.training.engines import benchmark
from manyfit.training.engines.benchmark import Timing
from manyfit.training.engines.group_pass import Member
from manyfit.training.engines.group_size import pays_to_try_stacking, runs_users_code

#: A smaller gain may be noise.
_MARGIN = 1.15
#: Keras's Python takes longer than a quicker step could lose, and threads cannot divide one.
_HEAVY_STEP = 0.002
#: What a trial must have left, in seconds, for Keras to compile it too.
_LEAST_LEFT_FOR_KERAS = 120.0
_SECONDS_OF_A_ROUND = 0.5
#: About what a new worker takes to import Keras and compile a model.
_SECONDS_TO_RESTART = 8.0
#: How many times that a trial must have left, to try a number of threads that is not measured yet.
_STAKE_OF_A_TRY = 6
_MOST_MOVES = 6

_races: dict[tuple[object, ...], Timing | None] = {}


def stacks(members: Sequence[Member]) -> bool:
    """Whether they take these steps as one program. It must be nobody's turn."""
    (engine, _, steps), size = members[0], len(members)
    if size == 1 or any(member.steps.refusal for member in members):
        return False
    if engine.is_fusion_asked_for:
        return True
    # A validation leaves only sums, whose bits could agree by chance.
    if steps.phase == "test" and not (engine.has_been_stacked or is_on_a_gpu()):
        return False
    key = "stacking", steps.fingerprint, steps.length, size
    if key not in _races and not pays_to_try_stacking(engine.trial, steps, size):
        return False
    race = _race(key, lambda: benchmark.against_stacking(members))
    # On a CPU, the groups must not show in a result. A GPU rounds differently in each run anyway.
    if race is None or not (race.is_exact or is_on_a_gpu()):
        return False
    return race.rival * _MARGIN < race.pace * size


def case_for_keras(member: Member) -> str | None:
    """Why the stock loop should take over, after an epoch alone. It must be nobody's turn."""
    engine, _, steps = member
    pace = engine.pace or 0.0
    # A recording calls Keras's own kernels, so it cannot be slower.
    if BACKEND == "torch" or engine.is_fusion_asked_for or runs_users_code(engine.trial):
        return None
    left = steps.in_an_epoch * engine.trial.epochs_ahead
    if pace < _HEAVY_STEP or pace * left < _LEAST_LEFT_FOR_KERAS:
        return None
    count = math.ceil(_SECONDS_OF_A_ROUND / (pace * steps.length))
    key = "keras", steps.fingerprint, steps.length
    race = _race(key, lambda: benchmark.against_keras(member, count))
    if race is None or race.rival * _MARGIN >= race.pace:
        return None
    return f"`Model.fit` was measured to be {race.pace / race.rival:.1f} times as fast here"


def _race(key: tuple[object, ...], run: Callable[[], Timing | None]) -> Timing | None:
    if key not in _races:
        lasting = *key, *_software(), _threads(), [gpu.name for gpu in visible_gpus()]
        match timings.recall(lasting):
            case [pace, rival, is_exact]:
                _races[key] = Timing(pace, rival, bool(is_exact))
            case _:
                with spending("compiling"):
                    _races[key] = race = run()
                if race is not None:
                    timings.remember(lasting, [*map(float, race)])
    return _races[key]


def _software() -> tuple[str, ...]:
    flags = os.environ.get("XLA_FLAGS", "")
    return keras.__version__, BACKEND, str(sys.modules[BACKEND].__version__), flags


def _threads() -> int | None:
    """A worker is given its number in this variable, among others."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdecimal() else None
