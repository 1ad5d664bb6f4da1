"""Make imports from the work tree, such as an editable install's, and absolute paths lead to the checkout."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from .places import COMMON_VARIABLES, is_environment, library_folder

_SEPARATOR = rf"""[=,;'"\s{re.escape(os.pathsep)}]"""
# After a separator or a short flag, or as the path of a URL such as sqlite:////data/runs.db.
_START = re.compile(rf"(?:(?<={_SEPARATOR})|(?<=^-\w)|(?<=\s-\w)|(?<=//))(?=/[^/])")
# These place programs. Imports are redirected by other means.
_LEFT_ALONE = re.compile(r"HOME|PATH|_|LD_PRELOAD|(PYTHON|GIT_).*")


@dataclass(frozen=True)
class Redirect:
    """`roots` are the checkout's folders to look in for a package that nothing else finds."""

    live: Path
    checkout: Path
    roots: tuple[str, ...] = ()

    def is_live(self, path: Path) -> bool:
        """Whether this is the project's, and not part of an environment that is kept in its folder."""
        if not path.is_relative_to(self.live) or path.is_relative_to(self.checkout) or library_folder(path):
            return False
        return not any(is_environment(folder) for folder in (path, *path.parents) if self.live in folder.parents)

    def moved(self, path: Path | str) -> Path:
        """The same place in the checkout. Any path that is not the project's stays as it is."""
        given = Path(os.path.abspath(path))
        if not given.is_relative_to(self.checkout):
            for spelling in (given, given.resolve()):
                if self.is_live(spelling):
                    return self.checkout / spelling.relative_to(self.live)
        return Path(path)

    def moved_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value if _LEFT_ALONE.fullmatch(name) or COMMON_VARIABLES.fullmatch(name) else self.moved_word(value)
            for name, value in environment.items()
        }

    def moved_word(self, word: str) -> str:
        """A path in it moves whether or not it exists, since it may name a file that the test is going to write."""
        return "".join(map(self._piece, _START.split(word)))

    def install(self) -> None:
        sys.path[:] = [str(self.moved(entry)) if os.path.exists(entry) else entry for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == __name__.partition(".")[0]:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None:
            return self._from_roots(name)
        if not spec.has_location or spec.origin is None:
            return self._moved_namespace(spec)
        file = self.moved(spec.origin)
        if file == Path(spec.origin):
            return spec
        if found := spec_from_file_location(name, file) if file.exists() else self._reshaped(name, file):
            return found
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _moved_namespace(self, spec: ModuleSpec) -> ModuleSpec:
        folders = list(spec.submodule_search_locations or ())
        moved = [str(self.moved(folder)) if os.path.isdir(folder) else folder for folder in folders]
        if moved != folders:
            spec.submodule_search_locations = moved
        return spec

    def _reshaped(self, name: str, file: Path) -> ModuleSpec | None:
        """The module where it was before it became a package, or before the project moved to src/."""
        folder = file.parent.parent if file.stem == "__init__" else file.parent
        return PathFinder.find_spec(name, [str(folder)]) or self._from_roots(name)

    def _from_roots(self, name: str) -> ModuleSpec | None:
        spec = None if "." in name else PathFinder.find_spec(name, list(self.roots))
        return spec if spec and spec.has_location else None

    def _piece(self, text: str) -> str:
        """The text starts with its only path, which may end at any separator."""
        if not os.path.isabs(text):
            return text
        heads = [*(text[: found.start()] for found in re.finditer(_SEPARATOR, text)), text]
        longest = max(map(len, filter(os.path.lexists, heads)), default=0)
        for head in heads:
            if len(head) >= longest and (moved := self._moved_text(head)):
                return moved + text.removeprefix(head)
        return text

    def _moved_text(self, text: str) -> str | None:
        try:
            moved = self.moved(text)
        except (OSError, RuntimeError):  # too long for a path, or a loop of links
            return None
        return None if moved == Path(text) else f"{moved}{os.sep * text.endswith(os.sep)}"
