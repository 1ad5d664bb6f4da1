"""What one fresh worker showed about one job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import AlmaError
from ..jobs.job import Job
from ..probes import Probe
from ..results import Latency, Round, statistics
from ..results.cautions import Caution
from ..worker.observations import (
    BuildReport,
    Check,
    Loaded,
    Served,
    Turn,
)


@dataclass(frozen=True)
class Timing:
    """`turns` are those that count. Turns at the same position on the sides of one measurement were neighbours.

    `slow_calls` counts the calls that the model needed to reach its speed. `all_turns` has the disturbed ones too.
    """

    turns: tuple[Turn, ...]
    timer: str
    machine_speed: float
    cautions: tuple[Caution, ...]
    slow_calls: int = 0
    all_turns: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class Traffic:
    """The `runs` of requests that arrived on their own. `capacity` and `time_per_call` come from the turns."""

    capacity: float
    time_per_call: Latency
    reported: Served
    runs: tuple[Served, ...]
    expected: dict[str, float]
    cautions: tuple[Caution, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """What was not asked for, or not reached, is None. `error` is set on the side that ended it all.

    `found` holds each probe's answer, which `probe.of(measurement)` reads.
    """

    job: Job
    loaded: Loaded | None = None
    facts: BuildReport | None = None
    check: Check | None = None
    timing: Timing | None = None
    traffic: Traffic | None = None
    found: Mapping[Probe[Any], Any] = field(default_factory=dict)
    error: AlmaError | None = None

    def rounds(self, reference: Measurement | None = None) -> tuple[Round, ...]:
        own = self.timing.turns if self.timing else ()
        return as_rounds(own, reference.timing.turns if reference and reference.timing else None)

    def phases(self) -> dict[str, list[float]]:
        """The seconds of each part of each timed call."""
        turns = self.timing.turns if self.timing else ()
        return {
            name: [one for turn in turns for one in turn.phases[name]] for name in (turns[0].phases if turns else ())
        }

    def latency_of(self, phase: str, *, since_arrival: bool = False) -> Latency | None:
        """Under a request rate it is that of the requests, for which the turns must never stand in."""
        seconds = None if self.job.settings.request_rate else self.phases().get(phase)
        if self.traffic and (served := self.traffic.reported).latencies:
            seconds = served.phases.get(phase)
            seconds = served.since_arrival(seconds) if seconds and since_arrival else seconds
        return statistics.latency(seconds) if seconds else None

    def phase_rounds(self, name: str, reference: Measurement) -> tuple[Round, ...]:
        """The rounds as they would be if the calls were this part alone. Empty if a side lacks it."""
        if not (self.timing and reference.timing and all(name in side.phases() for side in (self, reference))):
            return ()
        pairs = zip(self.timing.turns, reference.timing.turns, strict=True)
        parts = ((own.phases[name], theirs.phases[name]) for own, theirs in pairs)
        ours, others = self.job.batches_per_call, reference.job.batches_per_call
        return tuple(Round(ours * len(a), max(sum(a), 1e-9), others * len(b), max(sum(b), 1e-9)) for a, b in parts)


def as_rounds(own: Sequence[Turn], reference: Sequence[Turn] | None = None) -> tuple[Round, ...]:
    if reference is None:
        return tuple(Round(turn.samples, turn.seconds) for turn in own)
    return tuple(Round(a.samples, a.seconds, b.samples, b.seconds) for a, b in zip(own, reference, strict=True))


def raise_any_error(measurements: Sequence[Measurement]) -> None:
    for measurement in measurements:
        if measurement.error:
            raise measurement.error
