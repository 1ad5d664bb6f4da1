"""Make the absolute paths in options and variables lead to the ref's files, as relative ones do."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from . import places
from .redirect import Redirect

_SEPARATOR = rf"""[=,;'"\s{re.escape(os.pathsep)}]"""
# After a separator or a short flag, or as the path of a URL such as sqlite:////data/runs.db.
_START = re.compile(rf"(?:(?<={_SEPARATOR})|(?<=^-\w)|(?<=\s-\w)|(?<=//))(?=/[^/])")
# These place programs. Imports are redirected by other means.
_LEFT_ALONE = re.compile(r"HOME|PATH|_|LD_PRELOAD|(PYTHON|GIT_).*")


class PathTranslator:
    """A path moves whether or not it exists, since it may name a file that the test is going to write."""

    def __init__(self, redirect: Redirect) -> None:
        self._redirect = redirect

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value if _LEFT_ALONE.fullmatch(name) or places.COMMON_VARIABLES.fullmatch(name) else self.word(value)
            for name, value in environment.items()
        }

    def word(self, word: str) -> str:
        return "".join(map(self._piece, _START.split(word)))

    def _piece(self, text: str) -> str:
        """The text starts with its only path, which may end at any separator."""
        if not os.path.isabs(text):
            return text
        heads = [*(text[: found.start()] for found in re.finditer(_SEPARATOR, text)), text]
        longest = max(map(len, filter(os.path.lexists, heads)), default=0)
        for head in heads:
            if len(head) >= longest and (moved := self._moved(head)):
                return moved + text.removeprefix(head)
        return text

    def _moved(self, text: str) -> str | None:
        try:
            moved = self._redirect.moved(text)
        except (OSError, RuntimeError):  # too long for a path, or a loop of links
            return None
        return None if moved == Path(text) else f"{moved}{os.sep * text.endswith(os.sep)}"
