"""llama.cpp's log, which is where it says what it loaded and why it failed."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import llama_cpp

_LOGGER = logging.getLogger("llama-cpp-python")

# Without a level, the package prints hundreds of lines for each model.
_LOGGER.setLevel(_LOGGER.level or logging.CRITICAL)
llama_cpp.llama_backend_init()


@contextmanager
def log() -> Iterator[io.StringIO]:
    level = _LOGGER.level
    _LOGGER.setLevel(logging.DEBUG)
    try:
        with redirect_stderr(io.StringIO()) as text:
            yield text
    finally:
        _LOGGER.setLevel(level)


def explain_amx_crash() -> None:
    """For the worker's log, which a crash shows. A faulty build cannot be told from a sound one without running it."""
    if b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info():
        print(
            "If llama.cpp crashes here: GCC 12 miscompiles its AMX kernels. To rebuild it, run"
            ' CXXFLAGS="-fno-tree-dse -fno-dse"'
            " pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python",
            file=sys.stderr,
            flush=True,
        )


def complaint(text: io.StringIO) -> str:
    lines = text.getvalue().splitlines()
    return next((line for line in lines if "error" in line or "failed" in line), "it gave no reason")
