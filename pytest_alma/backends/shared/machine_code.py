"""The processors that compiled code is built for."""

import torch

# The first processor of each of torch's levels. Its code runs on every later one, from either maker.
_X86_LEVELS = {"AVX2": "haswell", "AVX512": "skylake-avx512"}


def portable_processor() -> str | None:
    """The name that compilers know it by. None where code is built for this very processor."""
    return _X86_LEVELS.get(torch.backends.cpu.get_cpu_capability())
