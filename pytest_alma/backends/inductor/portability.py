"""Which processors an AOTInductor package is built for. Left alone, inductor builds it with -march=native."""

from __future__ import annotations

import re
import sys
import zipfile
from pathlib import Path
from typing import Any

from torch._inductor import config, cpu_vec_isa

from ..shared import machine_code

# Inductor adds these compiler flags where it can. The instructions serve only types narrower than 32 bits.
_EXTENSIONS = {"avx512vnni": "vnni", "avx512bf16": "avx512_bf16", "amx-tile": "amx_tile", "amx-fp16": "amx_fp16"}
_NARROW_TYPES = re.compile(rb"\b(BFloat16|Half|bfloat16|half|Float8\w*|u?int(8|16)_t)\b")


def options() -> dict[str, Any]:
    """The kernels name their vector instructions themselves, so they stay the same. Old releases lack the option."""
    processor = machine_code.portable_processor()
    is_open = getattr(config.cpp, "march", "") is None
    return {"cpp.march": f"{processor} -mtune=native"} if processor and is_open else {}


def needs(package: Path) -> dict[str, Any]:
    """Options for the saved build, while inductor is configured as it was for the package."""
    flags = cpu_vec_isa.pick_vec_isa().build_arch_flags().split()
    extensions = [name for flag, name in _EXTENSIONS.items() if f"-m{flag}" in flags]
    with zipfile.ZipFile(package) as archive:
        kernels = [archive.read(name) for name in archive.namelist() if name.endswith(".kernel.cpp")]
    is_narrow = not kernels or any(map(_NARROW_TYPES.search, kernels))
    target = str(getattr(config.cpp, "march", None) or "native").split()[0]
    # Only on Linux does inductor build for the processor that it finds.
    is_tied = sys.platform == "linux" and target not in (machine_code.portable_processor(), "x86-64", "x86-64-v3")
    return {"instructions": extensions if is_narrow else [], "this_processor": is_tied}
