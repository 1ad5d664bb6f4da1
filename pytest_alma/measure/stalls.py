"""Find the rare, long calls of a model, which an average over typical turns leaves out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..worker.observations import CpuUsage, Turn

# How many times as long as its neighbours a turn must take. One that waited for a CPU is slow for other reasons too.
_STALLED, _STALLED_AFTER_WAITING = 1.4, 3
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Stalls:
    """`count` turns out of `calls` calls stalled. They lost `seconds`, which is `share` of all the time."""

    calls: int
    count: int = 0
    seconds: float = 0.0
    share: float = 0.0

    @property
    def period(self) -> int:
        """The calls from one stall to the next."""
        return round(self.calls / max(self.count, 1))


def found_in(turns: Sequence[Turn]) -> Stalls:
    """Each turn is held against its neighbours, so that a change in the machine's speed is no stall."""
    usages = [turn.cpu_usage for turn in turns if turn.cpu_usage.calls]
    paces = [_own_seconds(cpu_usage) / cpu_usage.calls for cpu_usage in usages]
    lost = []
    for index, cpu_usage in enumerate(usages):
        # Just below the median, since every second turn may stall.
        nearby = sorted(paces[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1])
        usual = nearby[max(0, len(nearby) // 2 - 1)]
        if paces[index] > usual * (_STALLED_AFTER_WAITING if cpu_usage.waited > cpu_usage.seconds / 20 else _STALLED):
            lost.append((paces[index] - usual) * cpu_usage.calls)
    total = sum(map(_own_seconds, usages))
    return Stalls(
        sum(cpu_usage.calls for cpu_usage in usages), len(lost), sum(lost), sum(lost) / total if lost else 0.0
    )


def overall_pace(turns: Sequence[Turn]) -> float:
    """Seconds per call, with every call and every stall counted."""
    return sum(turn.cpu_usage.seconds for turn in turns) / sum(turn.cpu_usage.calls for turn in turns)


def _own_seconds(cpu_usage: CpuUsage) -> float:
    # Threads that wait at the same time are counted twice, so no more than two thirds are taken off.
    return max(cpu_usage.seconds - cpu_usage.waited, cpu_usage.seconds / 3)
