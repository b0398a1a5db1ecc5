"""Recognizes sticky CUDA errors, after which every CUDA call of the process fails."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator

_STICKY = re.compile(
    # CUDA's descriptions, which all three frameworks quote.
    r"device-side assert|an illegal (memory access|instruction) was encountered"
    r"|unspecified launch failure|the launch timed out and was terminated|hardware stack error"
    r"|(CUDA|cuda\w+).*(misaligned address|invalid program counter)|CUDA error: unknown error"
    r"|operation not supported on global/shared address space"
    r"|uncorrectable (ECC|NVLink) error|Invalid access of peer GPU memory"
    # The driver's names, as in TensorFlow and JAX, and the runtime's, as in PyTorch.
    r"|CUDA_ERROR_(ASSERT|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_PC"
    r"|INVALID_ADDRESS_SPACE|HARDWARE_STACK_ERROR|LAUNCH_FAILED|LAUNCH_TIMEOUT|UNKNOWN|CONTAINED"
    r"|(ECC|NVLINK)_UNCORRECTABLE)"
    r"|cudaError(Assert|IllegalAddress|IllegalInstruction|MisalignedAddress|InvalidPc"
    r"|InvalidAddressSpace|HardwareStackError|LaunchFailure|LaunchTimeout|Unknown|Contained)"
    # What a library reports when it is the first to meet one of those.
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_EXECUTION_FAILED|CUFFT_EXEC_FAILED"
)


def is_sticky(error: BaseException) -> bool:
    """Tell whether an error, or one that led to it, says that CUDA is unusable in its process."""
    for each in _with_causes(error):
        with contextlib.suppress(Exception):  # An exception's `__str__` may raise.
            if _STICKY.search(str(each)):
                return True
    return False


def cuda_is_broken() -> bool:
    """Tell whether PyTorch's CUDA has a sticky error, which a task may have caught or missed.

    This waits for the GPU. TensorFlow and JAX have no call that tells.
    """
    try:
        if "torch.cuda" in sys.modules and (cuda := sys.modules["torch.cuda"]).is_initialized():
            cuda.synchronize()
    except Exception as error:
        return is_sticky(error)
    return False


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    found, seen = [error], {id(error)}
    for each in found:  # The list grows meanwhile.
        yield each
        members = each.exceptions if _is_group(each) else ()  # type: ignore[attr-defined]
        for cause in (each.__cause__, each.__context__, *members):
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                found.append(cause)


def _is_group(error: BaseException) -> bool:
    return any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__)
