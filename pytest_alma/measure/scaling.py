"""What several ranks gain over one, and what each of them costs."""

from __future__ import annotations

from itertools import zip_longest
from statistics import fmean
from typing import Any

from ..results import Interval, Rank, statistics
from .measurement import Measurement


def figures(candidate: Measurement, one_rank: Measurement | None) -> dict[str, Any]:
    """A result's fields about its ranks. There are none for a conversion that does not spread the model."""
    job = candidate.job
    if not job.has_ranks:
        return {}
    found: dict[str, Any] = {"eager_threads": job.settings.threads}
    count, shares = job.settings.processes, candidate.communication
    if candidate.timing and count == 1:
        found["scaling_efficiency"] = 1.0
    elif rounds := one_rank and candidate.rounds(one_rank):
        bounds = statistics.speedup_interval(rounds)
        found["scaling_efficiency"] = statistics.speedup(rounds) / count
        found["scaling_efficiency_interval"] = bounds and Interval(bounds.low / count, bounds.high / count)
    if candidate.memory:
        each = zip_longest(job.devices, candidate.memory.ranks, shares)
        found["ranks"] = tuple(Rank(device, memory.host, memory.device, share) for device, memory, share in each)
    return found | {"communication_share": fmean(shares) if shares else None}
