"""What this processor's instructions can do, and which processors compiled code is built for."""

import platform

import torch

# The first processor of each of torch's levels. Its code runs on every later one, from either maker.
_X86_LEVELS = {"AVX2": "haswell", "AVX512": "skylake-avx512"}


def sums_can_overflow() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits."""
    return platform.machine().lower() in ("x86_64", "amd64") and not torch.cpu._is_vnni_supported()


def portable_processor() -> str | None:
    """The name that compilers know it by. None where code is built for this very processor."""
    return _X86_LEVELS.get(torch.backends.cpu.get_cpu_capability())
