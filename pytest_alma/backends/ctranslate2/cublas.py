"""CTranslate2's wheels open the cuBLAS of CUDA 12 by its name alone, whichever CUDA torch was built for."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from ...errors import fixable

_PACKAGE = '"nvidia-cublas-cu12<12.8.5"'  # later ones bring an NVRTC that torch would take for its own
_FILE, _FOLDER = ("cublas64_12.dll", "bin") if sys.platform == "win32" else ("libcublas.so.12", "lib")


def require() -> None:
    """pip's copy is not on the loader's path, but once a library is loaded, its name finds it."""
    installed = (Path(entry, "nvidia", "cublas", _FOLDER, _FILE) for entry in sys.path)
    try:
        ctypes.CDLL(next((str(path) for path in installed if path.is_file()), _FILE), winmode=0)
    except OSError as error:
        raise fixable(f"CTranslate2 needs {_FILE} on a GPU: pip install {_PACKAGE}") from error
