"""What this processor's instructions can do, and which processors compiled code is built for."""

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import cache

import torch

# The first processor of each of torch's levels. Its code runs on every later one, from either maker.
_X86_LEVELS = {"AVX2": "haswell", "AVX512": "skylake-avx512"}
_SOFT_PAUSE = 1


def sums_can_overflow() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits."""
    return platform.machine().lower() in ("x86_64", "amd64") and not torch.cpu._is_vnni_supported()


def rest_torchs_threads() -> None:
    """After an operator they spin for milliseconds, on cores that a runtime needs. The next one starts new ones."""
    if pause := _openmp_pause():
        pause(_SOFT_PAUSE)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    """That of the OpenMP library which torch is linked to. It concerns only the calling thread's team."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None) if sys.platform == "linux" else None


def portable_processor() -> str | None:
    """The name that compilers know it by. None where code is built for this very processor."""
    return _X86_LEVELS.get(torch.backends.cpu.get_cpu_capability())
