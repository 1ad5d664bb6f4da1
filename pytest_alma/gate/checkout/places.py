"""Tell the project's own files from compiled code, environments and caches."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

# They hold nothing that a commit could change.
TOOL_FOLDERS = frozenset({".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
# torch sets these once any test imports its compiler.
COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# What these hold is keyed by its content, so neither side can spoil it for the other.
COMMON_VARIABLES = re.compile(
    r"TMPDIR|TEMP|TMP|TORCH_HOME|SENTENCE_TRANSFORMERS_HOME|PYTHONPYCACHEPREFIX|HF_HOME|XDG_\w+"
    r"|(PYTEST_ALMA|HF_|TORCH|PYTORCH|TRITON|CUDA|JAX|NUMBA|TRANSFORMERS|HUGGINGFACE|PIP|UV)\w*CACHE\w*|S?CCACHE_DIR"
)
_LIBRARY = re.compile(r"\.(so(\.\d+)*|pyd|dylib|dll)$")
_OBJECTS = (".o", ".a", ".ko", ".exe")
# ELF, and thin and universal Mach-O.
_PROGRAM_SIGNS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_BUILD_SIGNS = ("CMakeCache.txt", "build.ninja", "config.status")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")


def is_extension(file: Path) -> bool:
    return file.suffix in (".so", ".pyd")


def is_environment(folder: Path) -> bool:
    return str(folder) == sys.base_prefix or any(os.path.exists(folder / sign) for sign in _ENVIRONMENT_SIGNS)


def library_folder(file: Path) -> Path | None:
    return next((folder for folder in (file, *file.parents) if folder.name in _LIBRARY_FOLDERS), None)


def common_folders(live: Path) -> list[Path]:
    """The caches and scratch folders inside the work tree, which both sides use in place."""
    named = [value for name, value in os.environ.items() if COMMON_VARIABLES.fullmatch(name)]
    named += map(os.path.expanduser, ("~", "~/.cache"))
    folders = (Path(os.path.realpath(one)) for one in named if os.path.isabs(one))
    return [folder for folder in folders if live in folder.parents]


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
