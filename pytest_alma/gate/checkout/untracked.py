"""Give a checkout copies of the work tree's untracked files, so that no write reaches the originals."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from ..ref import advice
from . import places
from .places import is_environment, library_folder
from .redirect import Redirect
from .repository import Repository

MOST_BYTES = 4 * 2**30
MOST_FILES = 50_000

_OF_TOOLS = {"node_modules", ".tox", ".nox", ".pixi", ".eggs"}
_CACHE = re.compile(r"(^|[\W_])caches?($|[\W_])", re.IGNORECASE)

Reason = Literal["too large", "an environment or a tool's cache", "compiled code", "unreadable"]
_FICLONE = 0x40049409


@dataclass
class Record:
    """What became of the untracked files, by their paths in the repository.

    `code` has the modification time of each copied module and library, which shows whether a build has replaced it.
    """

    left_out: dict[str, Reason] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    code: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, redirect: Redirect) -> Record:
        return cls(**json.loads(_record_file(redirect).read_bytes()))

    def keep(self, redirect: Redirect) -> None:
        _record_file(redirect).write_text(json.dumps(asdict(self)))

    def shares(self, name: PurePosixPath | Path) -> bool:
        return any(map(name.is_relative_to, self.shared))

    def is_copied_code(self, file: Path, redirect: Redirect) -> bool:
        """Whether a file of the checkout is still the work tree's."""
        name = file.relative_to(redirect.checkout).as_posix() if file.is_relative_to(redirect.checkout) else ""
        return name in self.code and file.exists() and self.code[name] == file.stat().st_mtime_ns

    def advice_on(self, error: str) -> str | None:
        """If the error names something that was left out."""
        # A path has a slash, a dot or quotes. A bare word is part of the message.
        paths = re.findall(r"""(?<=['"])[^'"]+(?=['"])|[^\s'",:()]*[/.][^\s'",:()]+""", error)
        parts = {part for path in paths for part in path.rstrip(".").split("/")}
        missed = {name: reason for name, reason in self.left_out.items() if PurePosixPath(name).name in parts}
        if "compiled code" in missed.values():
            return advice.BUILD
        return advice.for_left_out(missed) if missed else None


class _Entry(NamedTuple):
    path: Path
    kind: Literal["folder", "file", "library", "link"]
    size: int = 0


class _Unit(NamedTuple):
    """What git lists as one untracked path. Half of a data set would pass for all of it, so it comes whole or not."""

    path: Path
    entries: list[_Entry]
    size: int


class Copier:
    """`share` has globs on the paths in the repository. With `builds`, the checkout gets a build of its own."""

    def __init__(self, redirect: Redirect, share: Sequence[str], *, builds: bool) -> None:
        self.record = Record()
        self._redirect = redirect
        self._share = [glob for one in share for glob in _spellings(one)]
        self._builds = builds
        self._scratch = redirect.checkout.parents[2]  # TMPDIR may be inside the work tree
        self._common = places.common_folders(redirect.live)
        self._bytes = min(MOST_BYTES, shutil.disk_usage(redirect.checkout).free // 2)
        self._files = MOST_FILES
        self._of_the_change: set[Path] = set()
        self._folders: set[Path] = set()
        self._pending: list[Path] = []
        self._libraries: list[_Entry] = []

    def copy_data(self, repositories: Iterable[Repository]) -> None:
        self._pending = [path for repository in repositories for path in self._listed(repository)]
        units: list[_Unit] = []
        while self._pending:
            units += filter(None, [self._unit(self._pending.pop())])
        # The small ones first, so that one large folder cannot crowd out the rest.
        for unit in sorted(units, key=self._rank):
            if unit.size > self._bytes or len(unit.entries) > self._files:
                self._leave_out(unit.path, "too large")
                continue
            self._bytes -= unit.size
            self._files -= len(unit.entries)
            self._libraries += [entry for entry in unit.entries if entry.kind == "library"]
            for entry in unit.entries:
                if entry.kind != "library":
                    self._place(entry)

    def copy_libraries(self) -> None:
        """Those that no build made. Without them the ref might fall back on other code, and nothing would show it."""
        for entry in self._libraries:
            self._place(entry)

    def _listed(self, repository: Repository) -> list[Path]:
        # Python files that are not committed yet belong to the candidate. Ignored ones are generated.
        fresh = repository.names("ls-files", "--others", "--exclude-standard", "--", "*.py")
        self._of_the_change.update(repository.root / name for name in fresh)
        entries = repository.names("status", "--porcelain", "--no-renames", "--ignored=matching", "-unormal")
        paths = {repository.root / entry[3:] for entry in entries if entry.startswith(("?? ", "!! "))}
        return sorted(path for path in paths if paths.isdisjoint(path.parents))

    def _unit(self, path: Path) -> _Unit | None:
        entries, size, walk = [], 0, self._walk(path, ())
        for entry in walk:
            entries.append(entry)
            size += entry.size
            if size > self._bytes or len(entries) > self._files:
                self._leave_out(path, "too large")
                for _ in walk if self._share else ():
                    pass  # it links the shared paths that it meets
                return None
        return _Unit(path, entries, size)

    def _walk(self, path: Path, above: tuple[str, ...]) -> Iterator[_Entry]:
        """A link that leaves the work tree is followed, since what it leads to is the user's too."""
        if path.name in places.TOOL_FOLDERS or path in self._of_the_change or path == self._scratch:
            return
        if self._share and self._is_shared(path) and not self._target(path).is_dir():
            if target := self._vacancy(path):
                target.symlink_to(path, path.is_dir())
                self.record.shared.append(self._name(path))
            return
        try:
            if path.is_symlink() and self._leads_back(path):
                yield _Entry(path, "link")
            elif path.is_dir() and os.path.realpath(path) not in above:
                yield from self._folder(path, above)
            elif path.is_file():
                yield from self._file(path)
        except OSError:
            self._leave_out(path, "unreadable")

    def _folder(self, path: Path, above: tuple[str, ...]) -> Iterator[_Entry]:
        if is_environment(path) or library_folder(path) or path.name in _OF_TOOLS or path in self._common:
            self._leave_out(path, "an environment or a tool's cache")
        elif above and _is_cache(path) and not path.is_symlink():
            self._pending.append(path)
        elif not (self._builds and places.is_configured_build(path)):
            yield _Entry(path, "folder")
            inside = (*above, os.path.realpath(path))
            for child in path.iterdir():
                yield from self._walk(child, inside)

    def _file(self, path: Path) -> Iterator[_Entry]:
        size = path.stat().st_size
        if size > self._bytes:
            self._leave_out(path, "too large")
        elif places.is_library(path):
            yield _Entry(path, "library", size)
        elif places.is_compiled(path):
            self._leave_out(path, "compiled code")
        else:
            yield _Entry(path, "file", size)

    def _place(self, entry: _Entry) -> None:
        try:
            if (target := self._vacancy(entry.path)) is None:
                return
            if entry.kind == "folder":
                target.mkdir()
            elif entry.kind == "link":
                # Links into the work tree are bent to the checkout afterwards, with the committed ones.
                target.symlink_to(os.path.realpath(entry.path), entry.path.is_dir())
            else:
                _copy(entry.path, target)
                if entry.kind == "library" or target.suffix == ".py":
                    self.record.code[self._name(entry.path)] = target.stat().st_mtime_ns
        except (PermissionError, FileNotFoundError):
            self._leave_out(entry.path, "unreadable")

    def _vacancy(self, path: Path) -> Path | None:
        """None where the commit has something of its own, or a link of its own on the way."""
        target = self._target(path)
        return None if os.path.lexists(target) or not self._has_folder(target.parent) else target

    def _has_folder(self, folder: Path) -> bool:
        if folder not in self._folders and os.path.realpath(folder) == str(folder):
            with suppress(FileExistsError, NotADirectoryError):
                folder.mkdir(parents=True, exist_ok=True)
                self._folders.add(folder)
        return folder in self._folders

    def _leads_back(self, link: Path) -> bool:
        real, live = Path(os.path.realpath(link)), self._redirect.live
        return real.is_relative_to(live) or live.is_relative_to(real)

    def _is_shared(self, path: Path) -> bool:
        name = path.relative_to(self._redirect.live)
        return any(fnmatchcase(one.as_posix(), glob) for glob in self._share for one in (name, *name.parents[:-1]))

    def _rank(self, unit: _Unit) -> tuple[bool, float]:
        is_cache = any(
            _is_cache(path) for path in (unit.path, *unit.path.parents) if self._redirect.live in path.parents
        )
        return is_cache, unit.size / MOST_BYTES + len(unit.entries) / MOST_FILES

    def _leave_out(self, path: Path, reason: Reason) -> None:
        self.record.left_out[self._name(path)] = reason

    def _name(self, path: Path) -> str:
        return path.relative_to(self._redirect.live).as_posix()

    def _target(self, path: Path) -> Path:
        return self._redirect.checkout / path.relative_to(self._redirect.live)


def _is_cache(path: Path) -> bool:
    """It may hold a downloaded model, so it gets what the other files leave of the limit."""
    return bool(_CACHE.search(path.name)) or os.path.exists(path / "CACHEDIR.TAG")


def _spellings(glob: str) -> set[str]:
    """One link serves a whole folder, and `**/` may stand for no folder."""
    whole = re.sub(r"(/\**)+$", "", glob)
    return {whole, whole.replace("**/", "")}


def _record_file(redirect: Redirect) -> Path:
    return redirect.checkout.parents[1] / "untracked.json"


def _copy(source: Path, target: Path) -> None:
    """With its mode and times, cloned if the file system can. A write to either file never shows in the other."""
    if not _cloned(source, target):
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def _cloned(source: Path, target: Path) -> bool:
    if sys.platform == "darwin":
        return not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0)
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), source.open("rb") as original, target.open("wb") as clone:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
            return True
    return False
