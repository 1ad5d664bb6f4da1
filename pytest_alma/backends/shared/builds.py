"""Files built from models, kept between runs."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from ...worker.context import Context

# Most builds hold a model's weights, so each change of those adds one.
_KEPT_BYTES = 2 * 2**30
# Language models are larger, and should not push the other builds out, so they have a folder of their own.
_KEPT_ENGINE_BYTES = 8 * 2**30
_INDEX = "index"


def reuse_or_build(
    context: Context, key: str | None, path: Path, build: Callable[[], object], *, for_engine: bool = False
) -> None:
    """Fill the folder of `path`, from an earlier run if one had this key. A build without a key is not kept."""
    if key is None or context.inputs.own_steps:
        build()
        return
    cache, room = ("engines", _KEPT_ENGINE_BYTES) if for_engine else ("graphs", _KEPT_BYTES)
    entry = context.store.cache(cache) / key
    if _fetch(entry, path.parent):
        return
    build()
    with suppress(OSError):  # a full disk, or another process was first
        _store(path.parent, entry, room)
        _prune(entry.parent, room)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _fetch(entry: Path, folder: Path) -> bool:
    """Whether the entry was there and whole. If not, nothing is left of it or in the folder."""
    if not entry.exists():
        return False
    with suppress(OSError):
        os.utime(entry)
        for file in entry.iterdir():
            if file.name != _INDEX:
                _link(file, folder / file.name)
        if (entry / _INDEX).read_bytes() == _index_of(folder):
            return True
    for partial in folder.iterdir():
        partial.unlink()
    with suppress(OSError):
        _discard(entry)
    return False


def _store(folder: Path, entry: Path, room: int) -> None:
    if size_of(folder) > room:
        return
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        for file in folder.iterdir():
            _link(file, draft / file.name)
        (draft / _INDEX).write_bytes(_index_of(folder))
        draft.rename(entry)


def _index_of(folder: Path) -> bytes:
    return repr([(file.name, _checksum(file)) for file in sorted(folder.iterdir())]).encode()


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = crc32(block, checksum)
    return checksum


def _discard(entry: Path) -> None:
    """Renamed first, so that its name is free at once for a whole entry."""
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as doomed:
        entry.rename(Path(doomed, "entry"))


def _prune(cache: Path, room: int) -> None:
    total = 0
    for entry in _newest_first(cache.glob("[!.]*")):
        total += size_of(entry)
        if total > room:
            _discard(entry)


def _newest_first(entries: Iterable[Path]) -> list[Path]:
    return sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
