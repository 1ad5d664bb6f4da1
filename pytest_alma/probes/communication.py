"""How much of a call each rank spends in communicating, and what several ranks gain over one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ..results import Interval, Rank, statistics
from ..worker.ranks import collectives
from . import Probe
from .memory import MEMORY

if TYPE_CHECKING:
    from ..measure.measurement import Measurement
    from ..processes.workers import Worker
    from ..worker.ranks.side import RankSide

# Long enough that the ranks' uneven start hardly counts as communication.
_PROFILED_SECONDS = 0.3


def _share(side: RankSide) -> float:
    pacer = side.pacer
    with side.runnable.guarded():
        count = pacer.calls_in(min(_PROFILED_SECONDS, side.job.settings.max_time))
        pacer.make_calls(1)  # this worker was stopped
        with patch.object(pacer, "timer", collectives.MarkingTimer(side.runnable.synchronize)):
            return collectives.share_of_time(lambda: pacer.call_as_a_program_would(count), side.team)


def _take(workers: Sequence[Worker]) -> list[list[float]]:
    return [workers[0].run_on_ranks(_share)]  # type: ignore[arg-type]


COMMUNICATION = Probe("profiling communication", _take, alone=True)


def figures(candidate: Measurement, one_rank: Measurement | None) -> dict[str, Any]:
    """A result's fields about its ranks. There are none for a conversion that does not spread the model."""
    job = candidate.job
    if not job.has_ranks:
        return {}
    found: dict[str, Any] = {"eager_threads": job.settings.threads}
    count, shares = job.settings.processes, COMMUNICATION.of(candidate) or []
    if candidate.timing and count == 1:
        found["scaling_efficiency"] = 1.0
    elif rounds := one_rank and candidate.rounds(one_rank):
        bounds = statistics.speedup_interval(rounds)
        found["scaling_efficiency"] = statistics.speedup(rounds) / count
        found["scaling_efficiency_interval"] = bounds and Interval(bounds.low / count, bounds.high / count)
    if peaks := MEMORY.of(candidate):
        each = zip_longest(job.devices, peaks.ranks, shares)
        found["ranks"] = tuple(Rank(device, memory.host, memory.device, share) for device, memory, share in each)
    return found | {"communication_share": fmean(shares) if shares else None}
