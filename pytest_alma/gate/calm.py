"""One pair's rounds, less those in which another process took the CPU.

A burst of load slows a turn by tens of percent, and seldom both turns of a round alike. The scheduler says which
turns it hit, so no round is ever set aside for what its timings show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import stdev
from typing import NamedTuple

from .. import clock, statistics
from ..measure.turns import mirrored_turns, round_of
from ..observations import Turn
from ..results import Round
from ..settings import Settings

# A process's own bias outweighs what further rounds would add, so the time goes into further pairs.
MOST_ROUNDS = 24
PATIENCE = 3.0
_LEAST_ROUNDS = 6
_PAIR_SECONDS = 1.5
_PRECISE = 0.007
# Undisturbed turns wait for under 1% of their length, and those beside a busy process for about half.
_DISTURBED = 0.05


class _Taken(NamedTuple):
    turns: Sequence[Turn]
    seconds: float

    @property
    def disturbed(self) -> list[bool]:
        return [turn.waited > _DISTURBED for turn in self.turns]


def take_rounds(sides: Sequence[Callable[[], Turn]], settings: Settings) -> tuple[list[Round], list[float]]:
    """Up to PATIENCE seconds of disturbed rounds come on top of `max_time`. Under constant load, all rounds count."""
    taken: list[_Taken] = []
    turns = mirrored_turns(sides)
    while True:
        for _ in range(2):
            start = clock.now()
            taken.append(_Taken(next(turns), clock.now() - start))
        kept = _calm(taken)
        calm_seconds = sum(one.seconds for one in kept)
        if calm_seconds >= settings.max_time or _enough([round_of(*one.turns) for one in kept]):
            break
        if sum(one.seconds for one in taken) - calm_seconds >= PATIENCE:
            break
    if len(kept) < min(_LEAST_ROUNDS, max(2, len(taken) / 8)):
        kept = taken
    return [round_of(*one.turns) for one in kept], [latency for one in kept for latency in one.turns[0].latencies]


def _calm(taken: Sequence[_Taken]) -> list[_Taken]:
    first, second = (sum(one.disturbed == alone for one in taken) for alone in ([True, False], [False, True]))
    # Other processes hit both sides equally often. A side that waits alone waits for its own threads.
    is_own_doing = abs(first - second) > 2 * math.sqrt(first + second)
    return [one for one in taken if not (all if is_own_doing else any)(one.disturbed)]


def _enough(rounds: Sequence[Round]) -> bool:
    if len(rounds) < _LEAST_ROUNDS:
        return False
    seconds = sum(one.seconds + (one.reference_seconds or 0) for one in rounds)
    precise = len(rounds) >= MOST_ROUNDS / 2 and stdev(statistics.log_ratios(rounds)) <= _PRECISE * len(rounds) ** 0.5
    return precise or len(rounds) >= MOST_ROUNDS or seconds >= _PAIR_SECONDS
