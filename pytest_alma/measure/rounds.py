"""Take turns, round after round, until a stopping rule has what it needs.

Rounds in which another process took the CPU are set aside. The scheduler says which turns had to wait, so no round is
ever set aside for what its timings show.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from ..system import clock
from ..worker.observations import Turn

# A turn this many times as fast as every earlier one shows that those belonged to the warm-up.
_STEP = 1.5
# The seconds of disturbed rounds that may come on top of `max_time`.
PATIENCE = 3.0
LEAST_ROUNDS = 6
# Undisturbed turns wait for under 1% of their length, and those beside a busy process for about half.
_DISTURBED = 0.05

Item = TypeVar("Item")
Sides = Sequence[Callable[[], Turn]]


class Taken(NamedTuple):
    """One round: a turn of each side, and the time that it took in all."""

    turns: Sequence[Turn]
    seconds: float

    @property
    def disturbed(self) -> list[bool]:
        return [turn.waited > _DISTURBED for turn in self.turns]


class Until(ABC):
    """Which rounds count, and when there are enough. `max_time` is the budget for undisturbed ones.

    A `hurried` rule is for sides that run nearly the same code, and so are equally warm after a brief warm-up.
    """

    max_time: float
    hurried = False

    @abstractmethod
    def undisturbed(self, taken: Sequence[Taken], foreign_seconds: float) -> Sequence[Taken]:
        """`foreign_seconds` is the CPU time that other processes took meanwhile."""

    @abstractmethod
    def enough(self, rounds: Sequence[Taken], *, late: bool) -> Sequence[Taken] | None:
        """The rounds to report, or None to go on. `late` says that the budget is spent."""


def take_rounds(
    sides: Sides, until: Until, foreign_seconds: Callable[[], float] = lambda: 0.0, *, still_warming: bool = False
) -> list[list[Turn]]:
    """Each side's turns in the rounds that count. If `still_warming`, all starts anew when a side steps up."""
    taken: list[Taken] = []
    rounds = _mirrored_rounds(sides)
    while True:
        # Judging takes longer as rounds add up, so it is done ever less often.
        taken += islice(rounds, 2 * (1 + len(taken) // 64))
        if still_warming:
            del taken[: max(map(_slow_start, by_side(taken)))]
        kept = until.undisturbed(taken, foreign_seconds())
        out_of_patience = seconds_of(taken) - seconds_of(kept) >= PATIENCE
        late = seconds_of(taken if out_of_patience else kept) >= until.max_time
        if out_of_patience or late:
            kept = or_all(kept, taken)
        if final := until.enough(kept, late=late):
            return by_side(final)


def by_side(rounds: Sequence[Taken]) -> list[list[Turn]]:
    return [list(turns) for turns in zip(*(one.turns for one in rounds), strict=True)]


def _slow_start(turns: Sequence[Turn]) -> int:
    """The number of leading turns that were all far slower than the next."""
    start, best = 0, turns[0].pace
    for index, turn in enumerate(turns):
        if turn.pace * _STEP < best:
            start = index
        best = min(best, turn.pace)
    return start


def _mirrored_rounds(sides: Sides) -> Iterator[Taken]:
    for order in mirrored(sides):
        start = clock.now()
        turns = {side: side() for side in order}
        yield Taken([turns[side] for side in sides], clock.now() - start)


def mirrored(
    sides: Sequence[Item], seconds: float = math.inf, *, least: int = 1, most: int = sys.maxsize
) -> Iterator[Sequence[Item]]:
    """The sides of each round in the order ABC, CBA, so that no side always follows another."""
    start = clock.now()
    for number in range(most):
        if number >= least and clock.now() - start > seconds:
            return
        yield sides[::-1] if number % 2 else sides


def seconds_of(rounds: Sequence[Taken]) -> float:
    return sum(one.seconds for one in rounds)


def without_foreign_waits(taken: Sequence[Taken], foreign_seconds: float) -> Sequence[Taken]:
    """`foreign_seconds` is the CPU time of other processes. Waits that it cannot explain are the model's own."""
    waited = sum(turn.waited * turn.seconds for one in taken if any(one.disturbed) for turn in one.turns)
    return [one for one in taken if not any(one.disturbed)] if foreign_seconds >= waited / 2 else taken


def or_all(calm: Sequence[Taken], taken: Sequence[Taken]) -> Sequence[Taken]:
    """Under constant load, too few rounds are calm, and all of them count."""
    return calm if len(calm) >= min(LEAST_ROUNDS, max(2, len(taken) / 8)) else taken
