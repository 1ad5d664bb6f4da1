"""The schedule on which requests arrive, and what follows from it for a queue."""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Sequence
from itertools import accumulate

from . import statistics

# Every run gets the same draw, so a calm or a bursty one would bias them all. This one gives the queues that theory
# expects, at any usual length, which a test checks.
_SEED = 95
# With fewer, there is more than a 1% chance that not one call was beyond the true 99th percentile.
TAIL_CALLS = 459
# A queue takes about 1 / (1 - load)^2 calls to forget its past, and a run must hold this many such spans.
_SPANS = 50
_LONG_RUN = 20_000


def schedule(rate: float, count: int) -> list[float]:
    """The seconds at which `count` requests arrive: a Poisson process, scaled so that it has exactly this rate."""
    draw = random.Random(_SEED).random
    times = list(accumulate(-math.log1p(-draw()) for _ in range(count)))
    scale = count / rate / times[-1]
    return [time * scale for time in times]


def mix(kinds: int, count: int) -> list[int]:
    """Which input each request has. Each is as frequent as the others, and two slow ones can follow each other."""
    order = [index % kinds for index in range(count)]
    random.Random(_SEED).shuffle(order)
    return order


def calls_needed(load: float) -> int:
    """How many calls support a 99th percentile. `load` is the share of the callers' time that they take."""
    return max(TAIL_CALLS, round(_SPANS / (1 - min(load, 0.99)) ** 2))


def latencies(arrivals: Sequence[float], services: Sequence[float], callers: int) -> list[float]:
    """From arrival to end, if the calls take these times and each goes to the first caller that is free."""
    free, found = [0.0] * callers, []
    for arrival, service in zip(arrivals, services, strict=True):
        end = max(arrival, free[0]) + service
        heapq.heapreplace(free, end)
        found.append(end - arrival)
    return found


def long_run_p99(services: Sequence[float], rate: float, callers: int, until: Sequence[float] = ()) -> float:
    """What calls of these lengths would come to at this rate, given the time for long queues to form.

    With `until`, latency ends so many seconds into each call.
    """
    order, ends = mix(len(services), max(_LONG_RUN, len(services))), until or services
    whole = latencies(schedule(rate, len(order)), [services[call] for call in order], callers)
    found = (latency - services[call] + ends[call] for call, latency in zip(order, whole, strict=True))
    return statistics.percentile(sorted(found), 0.99)
