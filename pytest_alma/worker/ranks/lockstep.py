"""Keep the ranks' calls in step where each would decide their number by its own clock or memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..timing.timers import Thunk, WallTimer
from .team import Team


class SharedTimer(WallTimer):
    """A stretch takes as long as on the slowest rank, and fails on all if it fails on one."""

    def __init__(self, synchronize: Callable[[], None] | None, team: Team) -> None:
        super().__init__(synchronize)
        self._team = team

    def stretch(self, thunks: Sequence[Thunk]) -> float:
        seconds = math.inf
        self._team.largest(0)
        try:
            seconds = super().stretch(thunks)
        finally:
            seconds = self._team.largest(seconds)
        if seconds == math.inf:
            raise RuntimeError("the call failed on another rank")
        return seconds


@contextmanager
def calls_for_all(make_calls: Callable[[int], object], team: Team) -> Iterator[Callable[[int], int]]:
    """Each rank asks for as many calls as it likes. One that has had enough goes on until all have."""

    def shared(count: int) -> int:
        if count := round(team.largest(count)):
            make_calls(count)
        return count

    yield shared
    while shared(0):
        pass
