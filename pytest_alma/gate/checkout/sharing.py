"""What both sides take from the work tree or the environment, so that a change in it cannot show."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from .redirect import Redirect, library_folder
from .repository import Repository
from .untracked import Record

_PIN_LISTS = ("*requirements*.txt", "*requirements*.in", "requirements/*", "constraints*.txt", "environment*.y*ml")
_LOCKS = ("*.lock", "pylock*.toml", "conda-lock.yml", "Pipfile", ".python-version")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_PIN = re.compile(r"""[\w.\]-]+ *(?:[=<>~!]=|[<>]|= *["'][~^<>=]+) *\d[\w.*+]*""")
# Build tools write these, and they hold no part of a model.
_VERSION_FILES = ("_version.py", "version.py", "__version__.py")


def generated_code(files: Iterable[str], redirect: Redirect, untracked: Record) -> set[str]:
    """The code that the ref's side loaded from the work tree's untracked files, as a copy or in place."""
    found = set()
    for file in map(Path, files):
        if library_folder(file) or file.name in _VERSION_FILES:
            continue
        tree = redirect.checkout if file.is_relative_to(redirect.checkout) else redirect.live
        if file.is_relative_to(tree):
            name = file.relative_to(tree)
            if untracked.shares(name) or untracked.is_copied_code(file, redirect):
                found.add(name.as_posix())
    return found


def changed_pins(repository: Repository, commit: str) -> list[str]:
    """The files whose dependencies differ between the commit and the work tree."""
    committed, changed = set(repository.files(commit)), []
    for name in sorted({*repository.present_files(), *committed}):
        path, file = PurePosixPath(name), repository.root / name
        if not any(map(path.match, (*_PIN_LISTS, *_LOCKS, *_PROJECT_FILES))):
            continue
        before = repository.run("cat-file", "blob", f"{commit}:{name}") if name in committed else ""
        after = file.read_text(errors="surrogateescape") if file.is_file() else ""
        if _pins(before, path) != _pins(after, path):
            changed.append(name)
    return changed


def _pins(text: str, path: PurePosixPath) -> set[str]:
    lines = {line.partition("#")[0].strip() for line in text.splitlines()} - {""}
    return {pin for line in lines for pin in _PIN.findall(line)} if path.name in _PROJECT_FILES else lines
