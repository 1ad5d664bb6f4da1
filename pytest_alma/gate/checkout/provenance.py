"""Verify that each side ran its own commit's code. Otherwise a commit would be compared with itself."""

from __future__ import annotations

import filecmp
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlparse

from packaging.utils import canonicalize_name

from ...errors import UsageError
from ...system import machine
from ..ref import advice
from . import places
from .places import is_extension, library_folder
from .redirect import Redirect
from .repository import PROJECT_FILES, Repository
from .untracked import Record

_OURS = (__name__.partition(".")[0], "__main__", "__mp_main__")
# Build tools write these, and they hold no part of a model.
_VERSION_FILES = ("_version.py", "version.py", "__version__.py")
_PROJECT_NAME = re.compile(r"""(?:^|setup\()\s*name\s*=\s*["']?([\w.-]+)""", re.MULTILINE)
_USE_EDITABLE = "Install the project from this work tree with `pip install -e`, or put it on pytest's pythonpath."


class SharedCode(UsageError):
    """Both sides would run the same code."""


class Provenance:
    def __init__(self, redirect: Redirect) -> None:
        self._redirect = redirect
        self.untracked = Record.of(redirect)
        self._installed: dict[Path, set[Path]] = {}
        self._cleared: set[tuple[str, str, Path]] = set()

    def require(self, modules: Mapping[str, str], home: Path) -> None:
        """Raise SharedCode if one of the project's modules was loaded from anywhere but `home`.

        A shared library that is no module has its path for a name.
        """
        caches, imported = self.caches(), {file for name, file in modules.items() if name != file}
        for name, file in modules.items():
            top = name.partition(".")[0]
            if top in _OURS or (name, file, home) in self._cleared:
                continue
            if self._is_generated(name, Path(file), caches) or (name == file and file in imported):
                continue
            fault = self._unbuilt(Path(file), home) if name == file or is_extension(Path(file)) else None
            if name != file:
                fault = fault or self._fault(name, Path(file), Path(modules.get(top, file)), home)
            if fault:
                what = f"the library {Path(file).name}" if name == file else f"the module {name}"
                raise SharedCode(
                    f"{what} cannot be made to come from each commit, so both sides would run the same code: {fault}"
                )
            self._cleared.add((name, file, home))

    def generated_code(self, files: Iterable[str]) -> set[str]:
        """The code that the ref's side loaded from the work tree's untracked files, as a copy or in place."""
        redirect, found = self._redirect, set()
        for file in map(Path, files):
            tree = redirect.checkout if file.is_relative_to(redirect.checkout) else redirect.live
            if file.is_relative_to(tree) and not library_folder(file) and file.name not in _VERSION_FILES:
                name = file.relative_to(tree)
                if self.untracked.shares(name) or self.untracked.is_copied_code(file, redirect):
                    found.add(name.as_posix())
        return found

    def caches(self) -> list[Path]:
        """The work tree's folders that compilers write modules to, but none that holds the project's own."""
        live = self._redirect.live
        given = [str(machine.cache_folder()), tempfile.gettempdir()]
        given += [os.environ[name] for name in places.COMPILER_CACHES if os.environ.get(name)]
        given += map(str, places.common_folders(live))
        inside = [folder for folder in (Path(path).resolve() for path in given) if live in folder.parents]
        sources = [file for file in self._tracked if file.suffix == ".py"] if inside else []
        return [folder for folder in inside if not any(f.is_relative_to(folder.relative_to(live)) for f in sources)]

    def _is_generated(self, name: str, file: Path, caches: list[Path]) -> bool:
        if not caches or library_folder(file):
            return False
        real = file.resolve()
        # The checkout is in the temporary folder too.
        return self._redirect.is_live(real) and any(map(real.is_relative_to, caches)) and not self._is_copy(name, real)

    def _unbuilt(self, file: Path, home: Path) -> str | None:
        """What is wrong with compiled code that the ref has no build of its own of."""
        redirect, real = self._redirect, file.resolve()
        if real.is_relative_to(redirect.checkout):
            name = real.relative_to(redirect.checkout)
            is_shared = self.untracked.is_copied_code(real, redirect)
        elif not redirect.is_live(real) or self.untracked.shares(name := real.relative_to(redirect.live)):
            return None
        elif home == redirect.live:
            # Where the ref lacks it, it may have fallen back on slower code.
            is_shared = any(map(name.is_relative_to, self.untracked.left_out)) and not redirect.moved(real).exists()
        else:
            return f"it was loaded from the work tree, {real}. Load it by a path relative to the project's files."
        if is_shared:
            return f"{name} is a compiled extension or library that was not rebuilt for the ref. {advice.BUILD}"
        return None

    def _fault(self, name: str, file: Path, package: Path, home: Path) -> str | None:
        library = library_folder(file)
        real = file if library else file.resolve()
        if not library and real.is_relative_to(home):
            built = self.untracked.is_copied_code(real, self._redirect) and self._is_copy(name, real)
            return (
                f"it was loaded from a build of the work tree, {real.relative_to(home)}. {_USE_EDITABLE}"
                if built
                else None
            )
        if self._redirect.is_live(real) and self.untracked.shares(real.relative_to(self._redirect.live)):
            return None
        if is_extension(file) and package.is_relative_to(home) and not library:
            return f"{real} is a compiled extension, which is not rebuilt for the ref. {advice.BUILD_IN_PLACE}"
        if not library and file.is_relative_to(home):
            return None  # shared on purpose, through a link
        if self._redirect.is_live(real):
            return f"it was loaded from the work tree, {file}. Import it by name, not by an absolute path."
        split_off = package.is_relative_to(home) and not library_folder(package) and is_extension(file)
        if split_off or (library and file in self._installed_in(library)) or self._is_copy(name, file):
            if is_extension(file):
                return f"{file} is a compiled extension, which is not rebuilt for the ref. {advice.BUILD_IN_PLACE}"
            return f"it was loaded from an installed copy, {file}. {_USE_EDITABLE}"
        return None

    def _is_copy(self, name: str, file: Path) -> bool:
        """Whether the repository has this module too. A library may share a name with it by chance."""
        depth = name.count(".") + 1 + (file.stem == "__init__")
        for tracked in self._importable.get(file.parts[-depth:], ()):
            if depth > 1 and not library_folder(file) and not self._is_standard(file, depth):
                return True
            for tree in (self._redirect.live, self._redirect.checkout):
                with suppress(OSError):
                    if file.stat().st_size and filecmp.cmp(file, tree / tracked, shallow=False):
                        return True
        return False

    @staticmethod
    def _is_standard(file: Path, depth: int) -> bool:
        return (file.parents[depth - 1] / "os.py").exists()

    @cached_property
    def _tracked(self) -> set[PurePosixPath]:
        return set(map(PurePosixPath, Repository(self._redirect.live).names("ls-files", "--recurse-submodules")))

    @cached_property
    def _importable(self) -> dict[tuple[str, ...], list[PurePosixPath]]:
        """The tracked Python files, by each relative path that they could be imported under."""
        found = defaultdict(list)
        for file in self._tracked:
            if file.suffix == ".py":
                for folder in file.parents:
                    if folder / "__init__.py" not in self._tracked:
                        found[file.relative_to(folder).parts].append(file)
        return found

    @cached_property
    def _project_names(self) -> set[str]:
        names: set[str] = set()
        for file in self._tracked:
            if file.name in PROJECT_FILES:
                with suppress(OSError):
                    text = (self._redirect.live / file).read_text(errors="replace")
                    names.update(map(canonicalize_name, _PROJECT_NAME.findall(text)[:1]))
        return names

    def _installed_in(self, library: Path) -> set[Path]:
        if library not in self._installed:
            self._installed[library] = {file for info in library.glob("*.dist-info") for file in self._own_files(info)}
        return self._installed[library]

    def _own_files(self, info: Path) -> Iterator[Path]:
        """What a distribution of this project put into site-packages, but for an editable install's import hook."""
        distribution = metadata.PathDistribution(info)
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        built_here = "dir_info" in origin and self._redirect.is_live(Path(unquote(urlparse(origin["url"]).path)))
        if built_here or canonicalize_name(info.name.partition("-")[0]) in self._project_names:
            editable = origin.get("dir_info", {}).get("editable")
            files = (info.parent / file for file in distribution.files or ())
            yield from (file for file in files if is_extension(file) or not editable)
