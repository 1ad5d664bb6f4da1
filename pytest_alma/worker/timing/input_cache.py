"""Notice a model that remembers its inputs, and so answers a repeated one without doing its work."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import median

from ...errors import UsageError
from ...jobs.calls import Call
from ...jobs.variation import varied
from .timers import Request, WallTimer

# On a busy machine one repeated call may be quick by luck, so nearly all must be. Load may still hit a few.
_TRIALS, _UNLUCKY = 12, 2
# A new input may cost this much more for reasons of the hardware alone.
_FACTOR = 1.25
_SECONDS = 50e-6
_DRAWS = 6


@dataclass(frozen=True)
class Cache:
    """The shortest call on a new input, and the shortest on one that came just before."""

    miss: float
    hit: float

    def require_misses(self, latencies: list[float]) -> None:
        """A short list of ids has few orders, so the cache may come to know them all."""
        if self.miss > 4 * self.hit and median(latencies) < self.miss / 3:
            raise UsageError(
                "the model has a cache that answers repeated inputs without the work, and these inputs cannot be"
                " varied enough to get past it. Turn the cache off, or benchmark the function behind it."
            )


def found(request: Request, timer: WallTimer) -> Cache | None:
    """Call on a new input and then on the same again, for as long as the first call is always the slower."""
    miss, hits, seen = math.inf, [], set[str]()
    for _ in range(_TRIALS):
        try:
            new = replace(request, call=_unseen(request.call, seen))
            miss = min(miss, timer.stretch([new.ready()]))
            repr(varied(request.call))  # the same pause as before the first call, in which threads may fall asleep
            hits.append(timer.stretch([new.ready()]))
        except Exception:
            return None  # the model may accept only the user's own values
        if miss < _FACTOR * min(hits) + _SECONDS:
            return None
    return Cache(miss, min(hits)) if miss >= _FACTOR * sorted(hits)[-1 - _UNLUCKY] + _SECONDS else None


def _unseen(call: Call, seen: set[str]) -> Call:
    """A short list of ids has so few orders that one may be drawn twice."""
    seen.add(repr(call))
    for _ in range(_DRAWS):
        new = varied(call)
        if (text := repr(new)) not in seen:
            break
    seen.add(text)
    return new
