"""A line that says what a long benchmark is doing."""

from __future__ import annotations

import sys
from collections.abc import Callable

# On a terminal: save the cursor, turn wrapping off, write, turn it on, and go back. Then erase to the right.
_IN_PLACE = "\x1b7\x1b[?7l {}\x1b[K\x1b[?7h\x1b8"
_ERASE = "\x1b[K"


def to_stderr(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


class ProgressLine:
    """Rewritten each second on a terminal. In a log, a new line after 10 seconds and then every 30."""

    def __init__(self, label: str, write: Callable[[str], None], *, in_place: bool) -> None:
        self._label = label
        self._write = write
        self._in_place = in_place
        self._due = 2.0 if in_place else 10.0
        self._shown = False

    def show(self, phase: str, seconds: float) -> None:
        if seconds < self._due:
            return
        text = f"{self._label}: {phase} ({seconds:.0f} s)"
        if self._in_place:
            self._write(_IN_PLACE.format(text))
        else:
            self._write(f"{text}\n" if self._shown else f"\n{text}\n")
        self._due = seconds + (1 if self._in_place else 30)
        self._shown = True

    def clear(self) -> None:
        if self._shown and self._in_place:
            self._write(_ERASE)
