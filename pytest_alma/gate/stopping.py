"""When timing stops: an item's own, not before it had the chance to stall, and that of a pair of processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

from ..measure import stalls
from ..measure.measurement import as_rounds
from ..measure.rounds import LEAST_ROUNDS, Taken, Until, by_side
from ..measure.stability import UntilStable
from ..measure.stalls import Stalls
from ..results import statistics
from ..settings import Settings

WATCHED_CALLS = 500
_RECURRING = 3
_ROUGH = 0.04
_SPEED_LIMITS = ("min_throughput", "min_speedup", "max_latency", "max_time_to_first_token", "request_rate")
# A process's own bias outweighs what further rounds would add, so the time goes into further pairs.
MOST_ROUNDS = 24
_PAIR_SECONDS = 1.5
_PRECISE = 0.007


def matter(found: Stalls, limit: float) -> bool:
    return found.share >= max(limit / 2, 0.01)


class UntilWatched(UntilStable):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stalls = Stalls(0)

    def undisturbed(self, taken: Sequence[Taken], foreign_seconds: float) -> Sequence[Taken]:
        self._stalls = stalls.found_in([one.turns[0] for one in taken])
        return super().undisturbed(taken, foreign_seconds)

    def enough(self, rounds: Sequence[Taken], *, late: bool) -> Sequence[Taken] | None:
        found = self._stalls
        # The model's stalls come again, and one of the machine's soon stops mattering.
        in_doubt = matter(found, self._settings.max_regression) and found.count < _RECURRING
        return super().enough(rounds, late=late) if late or (found.calls >= WATCHED_CALLS and not in_doubt) else None


class UntilRoughlyWatched(UntilWatched):
    """Where pairs of processes give the verdict, the item's own figures may be rough. Its result says if they are."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (settings.min_throughput, settings.min_speedup) == (None, None):
            self.throughput_precision, self.speedup_precision = math.inf, _ROUGH


class UntilRough(UntilStable):
    """For an item that will need no pairs. One with a limit on its speed is timed as it is without the gate."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not any(getattr(settings, name) is not None for name in _SPEED_LIMITS):
            self.throughput_precision, self.speedup_precision = math.inf, _ROUGH


@dataclass
class UntilPrecise(Until):
    """For two sides that run nearly the same code. A burst of load seldom slows both alike, so it is waited out.

    Each side makes `least_calls` calls, and gives `least_latencies` latencies, if `max_time` allows.
    """

    max_time: float
    precision: float = _PRECISE
    most_rounds: int = MOST_ROUNDS
    least_calls: int = 0
    least_latencies: int = 0
    hurried = True

    @classmethod
    def at_first(cls, max_time: float, limit: float) -> UntilPrecise:
        """Enough to clear an item that is nowhere near its limit."""
        return cls(max_time, max(_PRECISE, limit / 5), MOST_ROUNDS // 2)

    def undisturbed(self, taken: Sequence[Taken], foreign_seconds: float) -> Sequence[Taken]:
        first, second = (sum(one.disturbed == alone for one in taken) for alone in ([True, False], [False, True]))
        # Other processes hit both sides equally often. A side that waits alone waits for its own threads.
        is_own_doing = abs(first - second) > 2 * math.sqrt(first + second)
        return [one for one in taken if not (all if is_own_doing else any)(one.disturbed)]

    def enough(self, rounds: Sequence[Taken], *, late: bool) -> Sequence[Taken] | None:
        return rounds if late or self._suffice(rounds) else None

    def _suffice(self, rounds: Sequence[Taken]) -> bool:
        count = len(rounds)
        if count < LEAST_ROUNDS:
            return False
        for side in by_side(rounds):
            calls, latencies = sum(turn.cpu_usage.calls for turn in side), sum(len(turn.latencies) for turn in side)
            if calls < self.least_calls or latencies < self.least_latencies:
                return False
        if count >= self.most_rounds or sum(turn.seconds for one in rounds for turn in one.turns) >= _PAIR_SECONDS:
            return True
        ratios = statistics.log_ratios(as_rounds(*by_side(rounds)))
        return count >= self.most_rounds / 2 and stdev(ratios) <= self.precision * count**0.5
