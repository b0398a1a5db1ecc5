"""Takes one real step on a tape, undoes it, and checks the replay. Equal models share that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from manyfit.training.compat import kernel_settings
from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.recall import recall
from manyfit.training.engines.torch import recurrent
from manyfit.training.engines.torch.passes.adam import with_fused_adam
from manyfit.training.engines.torch.passes.simplifying import simplified
from manyfit.training.engines.torch.passes.variance import with_fast_variances
from manyfit.training.engines.torch.passes.views import with_short_views
from manyfit.training.engines.torch.purity import MAKES_A_VARIABLE, only_repeatable_code
from manyfit.training.engines.torch.reach import Trail
from manyfit.training.engines.torch.reads import Reads
from manyfit.training.engines.torch.recording import Recording, memory_layout, storages_of
from manyfit.training.engines.torch.script import Script
from manyfit.training.engines.torch.tape import Tape
from manyfit.training.engines.torch.undoing import Outcome, reproduces, undone
from manyfit.training.engines.tracing import LogLayout, NotYet, TraceRequest, Unsupported
from manyfit.training.spec import nest

#: A step with more bytes of constants is not kept alive for other models.
_MOST_BYTES_TO_KEEP = 1 << 20


@dataclass(frozen=True)
class RecordedStep:
    #: Their results are the state's gradients, and for the first the logs.
    recording: Recording
    without_logs: Recording
    log_layout: LogLayout
    #: The bytes of the variables and the intermediate results.
    bytes: int
    seeds_a_generator: bool
    #: None if the step holds only for its own model.
    trail: Trail | None


def recorded(
    request: TraceRequest, state: list[Any], reads: Reads, most_bytes: int
) -> RecordedStep:
    """Return the step on a batch of tensors, and tell `reads` what it depends on."""
    batch = [(leaf.dtype, leaf.stride(), leaf.device) for leaf in nest.leaves(request.batch)]
    device = is_on_a_gpu(), most_bytes, torch.get_num_threads(), kernel_settings.read()
    step = recall(
        request,
        lambda request: _record(request, state, reads, most_bytes),
        setting=(memory_layout(state), batch, device, request.model.training, _modes()),
        may_keep=_may_keep,
    )
    if step.trail and not reads.trail:
        reads.retrace(step.trail)
    return step


def _modes() -> tuple[object, ...]:
    """Return what decides, outside any model, which operations a call becomes."""
    casts = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    observers = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    autograd = torch.is_grad_enabled(), torch.is_anomaly_enabled()
    return autograd, torch.get_default_dtype(), casts, observers


def _may_keep(step: RecordedStep) -> bool:
    constants = sum(storage.nbytes() for storage in storages_of(step.recording.tensors))
    return step.trail is not None and constants <= _MOST_BYTES_TO_KEEP


def _record(request: TraceRequest, state: list[Any], reads: Reads, most_bytes: int) -> RecordedStep:
    batch, trains = nest.leaves(request.batch), request.phase == "train"
    tape = Tape(state, batch, most_bytes)
    with undone(state), recurrent.with_own_kernels(keeps_workspaces=trains):
        logs = _take_step(request, tape, reads)
        gradients = [value.grad for value in state] * trains
        outcome = Outcome.of(state)
    layout = LogLayout(logs, request)
    script = simplified(tape.script([*gradients, *layout.values(logs)]))
    recording = Recording.of(script, keeps_workspaces=trains)

    def replay() -> None:
        with recording.below_autograd():
            recording.bound()([value.detach() for value in state], batch)

    if not reproduces(replay, state, outcome):
        raise Unsupported("a replay of the step gave another result than the step")
    if not is_on_a_gpu() and (faster := _for_a_cpu(script)).lines != script.lines:
        script, recording = faster, Recording.of(faster, keeps_workspaces=trains)
    without_logs = recording
    if layout.size:
        script = replace(script, results=script.results[: len(gradients)]).pruned()
        without_logs = Recording.of(script, keeps_workspaces=trains)
    trail = None if tape.borrows else reads.trail
    return RecordedStep(recording, without_logs, layout, tape.bytes, tape.seeds_a_generator, trail)


def _for_a_cpu(script: Script) -> Script:
    return with_fast_variances(with_fused_adam(with_short_views(script)))


def _take_step(request: TraceRequest, tape: Tape, reads: Reads) -> Any:
    """Return the step's logs."""
    step = getattr(request.model, f"{request.phase}_step")
    mode = torch.is_grad_enabled() and request.phase == "train"
    try:
        with torch.set_grad_enabled(mode), tape, only_repeatable_code(tape, reads):
            logs = step(request.batch)
    except Exception:
        if tape.refusal is None:
            raise
    if tape.refusal:
        raise (NotYet if tape.refusal.startswith(MAKES_A_VARIABLE) else Unsupported)(tape.refusal)
    return logs
