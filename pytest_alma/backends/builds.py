"""Files built from exported programs, kept between runs."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..worker.context import Context

# Most builds hold a model's weights, so each change of those adds one.
_KEPT_BYTES = 2 * 2**30


def reuse_or_build(context: Context, key: str | None, path: Path, build: Callable[[], object]) -> None:
    """Fill the folder of `path`, from an earlier run if one had this key. A build without a key is not kept."""
    if key is None:
        build()
        return
    entry = context.cache("graphs") / key
    try:
        os.utime(entry)
        # A complete entry has its index, and pruning renames an entry before it deletes any file.
        for name in (entry / "index").read_text().splitlines():
            _link(entry / name, path.parent / name)
    except OSError:
        for partial in path.parent.iterdir():
            partial.unlink()
        build()
        with suppress(OSError):  # a full disk, or another process was first
            _store(path.parent, entry)
            _prune(entry.parent)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _store(folder: Path, entry: Path) -> None:
    if size_of(folder) > _KEPT_BYTES:
        return
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        for file in folder.iterdir():
            _link(file, draft / file.name)
        (draft / "index").write_text("\n".join(file.name for file in folder.iterdir()))
        draft.rename(entry)


def _prune(cache: Path) -> None:
    total = 0
    for entry in _newest_first(cache.glob("[!.]*")):
        total += size_of(entry)
        if total > _KEPT_BYTES:
            with tempfile.TemporaryDirectory(dir=cache, prefix=".") as doomed:
                entry.rename(Path(doomed, "entry"))


def _newest_first(entries: Iterable[Path]) -> list[Path]:
    return sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
