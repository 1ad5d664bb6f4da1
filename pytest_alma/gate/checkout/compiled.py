"""Recognise compiled code, which a checkout gets only by a build."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

_LIBRARY = re.compile(r"\.(so(\.\d+)*|pyd|dylib|dll)$")
_OBJECTS = (".o", ".a", ".ko", ".exe")
# ELF, and thin and universal Mach-O.
_PROGRAM_SIGNS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_BUILD_SIGNS = ("CMakeCache.txt", "build.ninja", "config.status")


def is_library(file: Path) -> bool:
    return bool(_LIBRARY.search(file.name))


def is_compiled(file: Path) -> bool:
    if is_library(file) or file.suffix in _OBJECTS:
        return True
    if os.access(file, os.X_OK):
        with suppress(OSError), file.open("rb") as stream:
            return stream.read(4) in _PROGRAM_SIGNS
    return False


def is_configured_build(folder: Path) -> bool:
    """Such a folder names its sources by absolute paths, so a copy of it would build the work tree."""
    return any(os.path.exists(folder / sign) for sign in _BUILD_SIGNS)
