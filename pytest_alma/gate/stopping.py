"""When a gated item's own measurement stops: not before it had the chance to stall."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..measure import stalls
from ..measure.rounds import Taken
from ..measure.stability import UntilStable
from ..measure.stalls import Stalls
from ..settings import Settings

WATCHED_CALLS = 500
_RECURRING = 3
_ROUGH = 0.04
_SPEED_LIMITS = ("min_throughput", "min_speedup", "max_latency", "max_time_to_first_token", "request_rate")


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
