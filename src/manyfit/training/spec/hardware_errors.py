"""Recognizes errors of the hardware, which only their messages reveal, and explains them."""

from __future__ import annotations

import re
import textwrap

from manyfit.devices import Placement
from manyfit.system.memory import available_memory, format_bytes
from manyfit.training.spec.trial import TrialSpec

_OUT_OF_MEMORY = re.compile(
    r"\b(ResourceExhaustedError|OutOfMemoryError|MemoryError|RESOURCE_EXHAUSTED|OOM when)\b"
    r"|CUDA_ERROR_OUT_OF_MEMORY|(?i:out of memory)|can't allocate memory|not enough memory: you"
)
# TensorFlow calls these exhausted too.
_OTHER_RESOURCE = re.compile(r"No space left on device|Too many open files|Disk quota exceeded")
_ABORTED = re.compile(r"CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED|CUDA error: out of memory")
# A library that finds no room for its own buffers. A broken installation says the same.
_LIBRARY_ALLOCATION_FAILED = re.compile(
    r"CUBLAS_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|CUDNN_STATUS_(INTERNAL_ERROR|NOT_INITIALIZED|ALLOC_FAILED)"
    r"|Failed to get convolution algorithm|DNN library initialization failed"
    r"|Dst tensor is not initialized"
)
_GPU_FAILURE = re.compile(
    r"uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE"
    r"|CUDA-capable device.*busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE|GPU is lost"
)


def may_be_out_of_memory(text: str) -> bool:
    is_suspect = _OUT_OF_MEMORY.search(text) or _LIBRARY_ALLOCATION_FAILED.search(text)
    return bool(is_suspect) and not _OTHER_RESOURCE.search(text)


def aborted_for_gpu_memory(death: str) -> bool:
    """Tell whether a worker's death is TensorFlow's or XLA's abort after a failed allocation."""
    return "SIGABRT" in death and bool(
        _ABORTED.search(death) or _LIBRARY_ALLOCATION_FAILED.search(death)
    )


def gpu_failure_in(text: str) -> str | None:
    """Return the words of an error that blame the GPU and not the program, if it has any."""
    found = _GPU_FAILURE.search(text)
    return found and found[0]


def too_large(spec: TrialSpec, placement: Placement, error: BaseException) -> BaseException:
    """Return the error of a trial that ran out of memory alone, which quotes the framework's."""
    text = f"{type(error).__name__}: {error}".strip()
    if not (_OUT_OF_MEMORY.search(text) or _ABORTED.search(text)):
        return error  # For a trial that ran alone, this means a broken installation.
    where = ", ".join(placement.devices)
    if not placement.uuids:
        free, bound = available_memory()
        where = f"the CPU, with {format_bytes(free)} free {bound}"
    elif placement.memory is not None:
        where += f", with all {format_bytes(placement.memory)} that are free there"
    size = spec.options["batch_size"]
    remedies = "Lower `batch_size`" + (f", which is {size} and was not changed" if size else "")
    if placement.uuids:
        remedies += ', or spread the model: `gpus_per_task=2, split="model"`'
    explained = MemoryError(
        f"Trial {spec.name} ran out of memory even alone on {where}. {remedies}. "
        f"The framework said:\n{textwrap.indent(text, '    ')}"
    )
    explained.__cause__ = error.__cause__  # The traceback in the worker.
    return explained
