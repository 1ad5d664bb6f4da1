"""Where a worker is, from the stacks that it logs when asked."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..system import source

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = os.path.dirname(os.path.dirname(__file__))
# Where a rank blocks until the others come. DDP waits at the end of the backward pass.
_WAITING = re.compile(r"[/\\]torch[/\\](distributed|nn[/\\]parallel|autograd|cuda|_ops\.py)")


class Place(NamedTuple):
    words: str
    is_waiting: bool


def last_place(log: str) -> Place:
    """That of the main thread, which is logged last. A process that is stopped logs nothing."""
    _, found, stack = log.rpartition("(most recent call first):\n")
    frames = _FRAME.findall(stack) if found else []
    if not frames:
        return Place("silent", is_waiting=False)
    others = (_OURS, *source.library_folders())
    file, line, function = next((frame for frame in frames if not frame[0].startswith(others)), frames[0])
    return Place(f"in {function} at {os.path.basename(file)}:{line}", bool(_WAITING.search(frames[0][0])))
