"""Put the work tree's tests into another commit's checkout."""

from __future__ import annotations

import filecmp
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from .places import library_folder
from .redirect import Redirect
from .repository import Repository

_PYTESTS_OWN = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_TEST_FOLDER = re.compile(r"tests?|testing|bench|benchmarks?|perf")


def differing(commit: str, redirect: Redirect, patterns: Collection[str], named: Collection[Path]) -> list[str]:
    """The files to add, replace or remove in the checkout.

    `patterns` are pytest's `python_files`. `named` has its ini file, and the files that it was pointed at.
    """
    repository = Repository(redirect.live)
    committed = set(repository.files(commit))
    present = {name for name in repository.present_files() if not library_folder(Path(name))}
    tests = {name for name in committed | present if redirect.live / name in named or _is_test(name, patterns)}
    # New helpers come along. Those that the ref has may hold the model, so they stay its own.
    helpers = set(filter(_is_among_tests, present - committed))
    alike = set(filecmp.cmpfiles(redirect.live, redirect.checkout, tests & committed, shallow=False)[0])
    return sorted((tests | helpers) - alike)


def _is_test(name: str, patterns: Collection[str]) -> bool:
    path = PurePosixPath(name)
    # With python_files = *.py, the project's own code would pass for tests.
    telling = [one for one in patterns if _is_among_tests(name) or not PurePosixPath("model.py").match(one)]
    return path.name in _PYTESTS_OWN or (path.suffix == ".py" and any(map(path.match, telling)))


def overlay(redirect: Redirect, names: Iterable[str]) -> None:
    for name in names:
        source, target = redirect.live / name, redirect.checkout / name
        # A link could lead back into the work tree.
        if not target.parent.resolve().is_relative_to(redirect.checkout) or target.is_dir():
            continue
        target.unlink(missing_ok=True)
        if source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)


def _is_among_tests(name: str) -> bool:
    return any(map(_TEST_FOLDER.fullmatch, PurePosixPath(name).parts[:-1]))
