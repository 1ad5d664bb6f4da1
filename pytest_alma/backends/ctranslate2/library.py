"""Import CTranslate2 with int8 sums that cannot overflow. It chooses its kernels as it is imported."""

import os
import sys
from importlib import import_module
from typing import Any

from ...errors import UsageError
from ...system import machine
from ..shared.processor import sums_can_overflow

# On Intel's processors it takes MKL by itself. On others it takes oneDNN, whose sums overflow without VNNI.
_NEEDS_MKL = sums_can_overflow() and "Intel" not in machine.cpu_name() and "CT2_USE_MKL" not in os.environ
_IS_TOO_LATE = _NEEDS_MKL and "ctranslate2" in sys.modules
if _NEEDS_MKL:
    os.environ["CT2_USE_MKL"] = "1"

ctranslate2: Any = import_module("ctranslate2")


def require_exact_sums() -> None:
    if _IS_TOO_LATE:
        raise UsageError(
            "ctranslate2 was already imported, and took int8 kernels whose sums overflow on this processor."
            " Set CT2_USE_MKL=1 in the environment."
        )
