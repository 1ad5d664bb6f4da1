"""What the reader of a latency under arriving requests should know about its run."""

from __future__ import annotations

import math

from ...results import queueing, statistics, units
from ...results.cautions import NOTE, QUESTIONABLE, Caution
from ...search.rate_search import HIGHEST
from ...worker.observations import Served

# As a share of the latency.
_NOTABLE = 0.1


def about(served: Served, expected_p99: float | None) -> list[Caution]:
    """A run has an `expected_p99` if it was too short."""
    if not served.latencies:
        return []
    found, in_all = [], sum(served.latencies)
    if expected_p99:
        found.append(Caution(QUESTIONABLE, _too_few(served, expected_p99)))
    if served.stood_still > _NOTABLE * in_all:
        delay = units.duration(served.stood_still / served.calls)
        found.append(Caution(NOTE, f"latency leaves out {delay} per call for waking a caller and preparing its input"))
    if served.held_up > _NOTABLE * in_all:
        delay = units.duration(served.held_up / served.calls)
        text = (
            f"latency includes {delay} per call in which a free caller waited for the GIL or a core, while others ran"
        )
        found.append(Caution(NOTE, text))
    return found


def _too_few(served: Served, expected: float) -> str:
    text = f"{served.calls:,} calls are too few for a 99th percentile"
    if served.load > HIGHEST:
        return f"{text} at {served.load:.0%} load, and too few to rule out an overload: lower request_rate"
    needed = queueing.calls_needed(served.load)
    seconds = math.ceil(1.05 * needed / served.rate)
    text += f", which needs {needed:,} at {served.load:.0%} load: raise max_time to {seconds:,} s"
    if expected > (1 + _NOTABLE) * statistics.latency(served.latencies).p99:
        return f"{text}, and expect about {units.duration(expected)}"
    return text
