"""Each item's folder under the user's: it appears whole, keeps its owner, and goes only by being replaced."""

from __future__ import annotations

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable
from hashlib import sha256
from itertools import count
from pathlib import Path
from zlib import crc32

import psutil

from ..errors import UsageError
from ..system import atomic
from . import manifest

_LONGEST_NAME = 120
_SCRATCH = ".alma-unfinished"


def scratch(root: Path) -> Path:
    """A new hidden folder, from which a model gets to its place by a rename."""
    root.mkdir(parents=True, exist_ok=True)
    return root / Path(tempfile.mkdtemp(dir=root, prefix=f"{_scratch_prefix()}{os.getpid()}-")).name


def sweep(root: Path) -> None:
    """Remove what a process that was killed on this machine could not."""
    for folder in root.glob(f"{_scratch_prefix()}*"):
        owner = folder.name.removeprefix(_scratch_prefix()).partition("-")[0]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, root: Path, nodeid: str, others: Iterable[str] = ()) -> Path:
    """Move a model from a scratch folder to the item's place. `others` are the node ids that may want that name."""
    with atomic.exclusive(root):
        target = own_folder(root, nodeid) or _new_place(root, nodeid, others)
        put(staged, target, nodeid)
        return target


def put(staged: Path, target: Path, nodeid: str) -> Path | None:
    """An earlier folder that is another's, or that the user has changed or added to, is kept. Returns its new name."""
    if not os.path.lexists(target):
        staged.rename(target)
        return None
    is_spare = _is_as_saved(target, nodeid) or (target.is_dir() and not os.listdir(target))
    # In plain sight, so that a process which is killed between the two renames loses nothing.
    places = (target.with_name(f"{target.name}.outdated-{number}") for number in count(1))
    aside = next(place for place in places if not os.path.lexists(place))
    try:
        target.rename(aside)
        staged.rename(target)
    finally:
        if not os.path.lexists(target):
            aside.rename(target)
    if is_spare:
        shutil.rmtree(aside.rename(staged.with_name(".replaced")), ignore_errors=True)
    return None if is_spare else aside


def own_folder(root: Path, nodeid: str) -> Path | None:
    """The one that a run has saved for this item."""
    return next((folder for folder in _named(root, nodeid, r"(\.[0-9a-f]+)?") if _owner(folder) == nodeid), None)


def models(root: Path) -> dict[Path, tuple[int, int]]:
    """The saved folders, each with a mark that outlasts a rename and changes when it is replaced."""
    stats = {file.parent: file.stat() for file in sorted(root.glob(f"[!.]*/{manifest.FILE}")) if file.is_file()}
    return {folder: (stat.st_ino, stat.st_mtime_ns) for folder, stat in stats.items()}


def name_of(nodeid: str) -> str:
    """As `test_cnn-test_speed-ONNX_CPU`."""
    file, separator, test = nodeid.partition("::")
    name = re.sub(r"[^A-Za-z0-9_+]+", "-", f"{Path(file).stem}-{test}" if separator else nodeid).strip("-")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME // 2]}-{crc32(name.encode()):08x}-{name[-_LONGEST_NAME // 3 :]}"


def _new_place(root: Path, nodeid: str, others: Iterable[str]) -> Path:
    """Items that collide all get a suffix, so that their order and their outcomes have no say in a name."""
    name = name_of(nodeid)
    # Some file systems ignore case.
    collides = any(other != nodeid and name_of(other).lower() == name.lower() for other in others)
    has_rival = any(_owner(one) not in (None, nodeid) for one in _named(root, nodeid, r"(\.[0-9a-f]+|\.outdated-\d+)"))
    if collides or has_rival or os.path.lexists(root / name):
        name += f".{sha256(nodeid.encode(errors='surrogatepass')).hexdigest()[:8]}"
    return root / name


def _named(root: Path, nodeid: str, suffix: str) -> list[Path]:
    pattern = re.escape(name_of(nodeid)) + suffix
    return sorted(one for one in root.glob("*") if re.fullmatch(pattern, one.name) and not one.is_symlink())


def _owner(folder: Path) -> str | None:
    try:
        return manifest.read(folder).nodeid
    except UsageError:
        return None


def _is_as_saved(folder: Path, nodeid: str) -> bool:
    if folder.is_symlink() or _owner(folder) != nodeid:
        return False
    checksums = {folder / name: checksum for name, checksum in manifest.read(folder).files.items()}
    written = {folder / manifest.FILE, *checksums, *(parent for file in checksums for parent in file.parents)}
    return all(
        path in written
        and not path.is_symlink()
        and (path not in checksums or manifest.is_intact(path, checksums[path]))
        for path in folder.rglob("*")
    )


def _scratch_prefix() -> str:
    return f"{_SCRATCH}-{crc32(socket.gethostname().encode()):08x}-"
