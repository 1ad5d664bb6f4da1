"""What the reader of a latency under arriving requests should know about its run."""

from __future__ import annotations

import math

from ...results import queueing, statistics, units
from ...results.cautions import NOTE, QUESTIONABLE, Caution
from ...worker.observations import Served

# As a share of the latency.
_NOTABLE = 0.1


def about(served: Served, callers: int) -> list[Caution]:
    if not served.latencies:
        return []
    found, in_all = [], sum(served.latencies)
    if served.calls < (needed := queueing.calls_needed(served.load)):
        found.append(Caution(QUESTIONABLE, _too_few(served, callers, needed)))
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


def _too_few(served: Served, callers: int, needed: int) -> str:
    text = (
        f"{units.counted(served.calls, 'call')} are too few for a 99th percentile, which needs {needed:,} at"
        f" {served.load:.0%} load: raise max_time to {math.ceil(1.05 * needed / served.rate):,} s"
    )
    expected = queueing.long_run_p99(served.services, served.rate, callers)
    if expected > (1 + _NOTABLE) * statistics.latency(served.latencies).p99:
        return f"{text}, and expect about {units.duration(expected)}"
    return text
