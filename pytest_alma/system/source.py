"""The code that a run measures: its commit and its modules."""

import ctypes
import os
import site
import sys
import sysconfig
from datetime import datetime, timezone
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from ..errors import UsageError
from ..results import Source
from . import git


def describe(folder: Path) -> Source:
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return Source(time)
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return Source(time, commit, _git(folder, "branch", "--show-current") or None, bool(changes))


def library_folders() -> tuple[str, ...]:
    """The standard library and site-packages, each with a trailing separator."""
    folders = [
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        # Another environment's, which a .pth file or PYTHONPATH may add.
        *(entry for entry in sys.path if os.path.basename(entry) in ("site-packages", "dist-packages")),
    ]
    return tuple(os.path.join(folder, "") for folder in (*folders, site.getusersitepackages()))


def module_namespaces() -> dict[str, dict[str, Any]]:
    """The globals of each imported module, read past `__getattr__`, which imports things in lazy modules."""
    modules = list(sys.modules.items())
    return {name: object.__getattribute__(one, "__dict__") for name, one in modules if isinstance(one, ModuleType)}


def module_files() -> dict[str, str]:
    files = {name: namespace.get("__file__") for name, namespace in module_namespaces().items()}
    return {name: file for name, file in files.items() if isinstance(file, str) and os.path.isabs(file)}


def libraries() -> dict[str, str]:
    """The shared libraries in this process, however they were loaded. Each has its path for a name."""
    if sys.platform == "darwin":
        dyld = ctypes.CDLL(None)
        dyld._dyld_get_image_name.restype = ctypes.c_char_p
        files = [os.fsdecode(dyld._dyld_get_image_name(number)) for number in range(dyld._dyld_image_count())]
    elif sys.platform == "linux":
        # Weights are mapped too, but not as executable. psutil would count every page of them.
        rows = (line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
        files = [row[5] for row in rows if len(row) == 6 and "x" in row[1]]
    else:
        files = [region.path for region in psutil.Process().memory_maps() if region.path.endswith((".dll", ".pyd"))]
    return {file: file for file in files if os.path.isabs(file)}


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        return git.run(folder, *arguments, timeout=30).strip()
    except UsageError:
        return None
