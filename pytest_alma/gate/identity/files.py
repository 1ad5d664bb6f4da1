"""Hold what was used in the work tree against the same places in the ref's checkout."""

from __future__ import annotations

import filecmp
import os
import stat
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ..checkout import places
from ..checkout.places import TOOL_FOLDERS, is_environment
from ..checkout.redirect import Redirect
from .tracing import Use

# No native code looks for these.
_PYTHON_AND_PROSE = (".py", ".pyi", ".md", ".rst", ".ipynb")


class Files:
    """`caches` are the folders of the work tree that compilers write to. `links` are its symbolic links."""

    def __init__(self, redirect: Redirect, caches: Sequence[Path], links: Iterable[str]) -> None:
        self._redirect = redirect
        self._caches = caches
        self._links = links
        self._own: dict[str, bool] = {}
        self._same: dict[tuple[object, ...], bool] = {}

    def difference(self, uses: Iterable[Use]) -> str | None:
        """The first difference, or else the first doubt."""
        ordered = sorted(uses, key=lambda use: (use.kind != "read", use.kind == "doubt", use.subject))
        return next(filter(None, map(self._of, ordered)), None) or self._untraceable

    def _of(self, use: Use) -> str | None:
        if use.kind == "doubt":
            return use.subject
        if not self._is_projects(use.subject):
            return None
        ours = Path(use.subject)
        name = ours.relative_to(self._redirect.live)
        theirs = self._redirect.checkout / name
        try:
            if os.path.exists(ours) != os.path.exists(theirs):
                return f"{name} is {'not at the ref' if os.path.exists(ours) else 'only at the ref'}"
            if use.kind == "sought" or not os.path.exists(ours):
                return None
            if use.kind == "listed" and ours.is_dir():
                return None if _entries(ours) == _entries(theirs) else f"the folder {name} has other files"
            if places.is_compiled(ours):
                return f"{name} is compiled code"
            return None if self._are_same(ours, theirs) else f"{name} differs"
        except OSError as error:
            return f"{name} cannot be compared: {error.strerror}"

    def _is_projects(self, file: str) -> bool:
        if file not in self._own:
            path = Path(file)
            self._own[file] = (
                self._redirect.is_live(path)
                and (TOOL_FOLDERS - {".git"}).isdisjoint(path.relative_to(self._redirect.live).parts)
                and not any(map(path.is_relative_to, self._caches))
            )
        return self._own[file]

    def _are_same(self, ours: Path, theirs: Path) -> bool:
        states = ours.stat(), theirs.stat()
        if os.path.samestat(*states) or all(stat.S_ISDIR(one.st_mode) for one in states):
            return True
        key = ours, *((one.st_mtime_ns, one.st_size) for one in states)
        if key not in self._same:
            self._same[key] = filecmp.cmp(ours, theirs, shallow=False)
        return self._same[key]

    @cached_property
    def _untraceable(self) -> str | None:
        """Linux reports neither a file that was not found, nor the link through which one was reached."""
        live, checkout = self._redirect.live, self._redirect.checkout
        for link in filter(self._is_projects, sorted(self._links)):
            name = Path(link).relative_to(live)
            ours, theirs = (Path(os.path.realpath(tree / name)) for tree in (live, checkout))
            if os.path.lexists(checkout / name) and theirs not in (ours, self._redirect.moved(ours)):
                return f"the link {name} leads elsewhere, and native code may follow it unseen"
        for folder, inner, names in os.walk(checkout):
            inner[:] = [one for one in inner if one not in TOOL_FOLDERS and not is_environment(Path(folder, one))]
            for name in (Path(folder, one).relative_to(checkout) for one in names):
                if name.suffix not in _PYTHON_AND_PROSE and not os.path.lexists(live / name):
                    return f"{name} was removed, and native code may look for it unseen"
        return None


def _entries(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - TOOL_FOLDERS
