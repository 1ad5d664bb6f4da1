"""Rows that took turns with the same eager model, put on one scale.

Each row is timed at another moment, and a machine's speed moves. A speed-up does not move with it, since both of
its sides do. So a row is shown at its speed-up times the eager throughput that its whole group saw.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from ..results import Latency, Phase, Result, figures
from .places import device_type, hardware, threads_allowed

# Eager's throughput in two stretches of time differs by at least this much, however well the looks at it agree.
LEAST_DRIFT = math.log(1.05)
# What one look alone cannot rule out.
UNSEEN_DRIFT = math.log(1.10)


@dataclass(frozen=True, eq=False)
class Reference:
    """The eager model, as the rows of one group saw it. Each figure is the median of theirs.

    `drift` is the log of how far its throughput moved between them.
    `load` is p50 times throughput, which the machine's speed does not change.
    `phases` has the time of each part of a call.
    """

    throughput: float
    load: float | None
    drift: float
    looks: int
    cpu: str | None
    machine_speed: float | None
    peak_memory: int | None
    peak_device_memory: int | None
    phases: dict[str, float]


def references(results: Sequence[Result]) -> list[Reference | None]:
    """For each result, the one that its group shares. None for a result that has no speed-up."""
    groups: dict[Hashable, list[Result]] = {}
    for result in filter(_is_paired, results):
        groups.setdefault(_conditions(result), []).append(result)
    pooled = {conditions: _pooled(group) for conditions, group in groups.items()}
    return [pooled[_conditions(result)] if _is_paired(result) else None for result in results]


def at_common_speed(result: Result, reference: Reference | None) -> Result:
    """The result as the reports for people show it. Limits, gates and data files use the measured one."""
    if reference is None or reference.looks == 1:
        return result
    throughput = (result.speedup or 1) * reference.throughput
    # The wait in a queue does not follow the machine's speed in proportion, so it is shown as measured.
    factor = 1 if result.arrivals else _latency_factor(result, throughput, reference)
    parts = {name: _phase_factor(phase, reference.phases.get(name)) or factor for name, phase in result.phases.items()}
    to_first = 1 if result.arrivals else parts.get("prompt", factor)
    return replace(
        result,
        throughput=throughput,
        throughput_interval=None,
        latency=result.latency and _scaled(result.latency, factor),
        latency_by_shape={shape: _scaled(latency, factor) for shape, latency in result.latency_by_shape.items()},
        phases={name: replace(one, latency=_scaled(one.latency, parts[name])) for name, one in result.phases.items()},
        time_to_first_token=result.time_to_first_token and _scaled(result.time_to_first_token, to_first),
        eager_peak_memory=reference.peak_memory,
        eager_peak_device_memory=reference.peak_device_memory,
    )


def drift_between(one: Reference | None, other: Reference | None) -> float:
    """The log of the ratio that the machine alone may have put between two groups."""
    drifts = [each.drift if each else UNSEEN_DRIFT for each in (one, other)]
    # Each group can be steady in itself, and yet have run in a slow stretch.
    if one and other and one.cpu == other.cpu and one.machine_speed and other.machine_speed:
        drifts.append(abs(math.log(one.machine_speed / other.machine_speed)))
    return max(drifts)


def eager_throughput(result: Result) -> float | None:
    """Over all the turns that eager took beside this result."""
    rounds = result.rounds or ()
    samples, seconds = sum(r.reference_samples or 0 for r in rounds), sum(r.reference_seconds or 0 for r in rounds)
    return samples / seconds if seconds and _is_sane(samples / seconds) else None


def reference_device(result: Result) -> str:
    """XLA's reference is torch on the CPU. Like GPUs of one machine count as one."""
    return "cpu" if device_type(result) == "xla" else device_type(result)


def _conditions(result: Result) -> Hashable:
    work = result.batch_size, result.inputs, result.callers or 1
    return work, reference_device(result), threads_allowed(result), hardware(result)


def _is_paired(result: Result) -> bool:
    return result.status in ("success", "failed") and _is_sane(result.throughput) and _is_sane(result.speedup)


def _is_sane(value: float | None) -> bool:
    """A file may hold any number, and products of these stay finite."""
    return value is not None and 1e-30 < value < 1e30


def _pooled(group: Sequence[Result]) -> Reference:
    looks = sorted(map(_look, group))
    # Among many rows, one burst says little about their median.
    cut = len(looks) // 10
    spread = math.log(looks[-1 - cut] / looks[cut])
    # Where eager has a row, a ratio to it must be one that the reader can check.
    eager = [result for result in group if result.conversion == "EAGER"]
    return Reference(
        throughput=median(looks),
        load=_middle(map(_load, group)),
        drift=max(spread, LEAST_DRIFT) if len(looks) > 1 else UNSEEN_DRIFT,
        looks=len(looks),
        cpu=group[0].machine.cpu if group[0].machine else None,
        machine_speed=_middle(result.machine_speed for result in group),
        peak_memory=_bytes(r.peak_memory for r in eager) or _bytes(r.eager_peak_memory for r in group),
        peak_device_memory=_bytes(r.peak_device_memory for r in eager)
        or _bytes(r.eager_peak_device_memory for r in group),
        phases=_eager_phases(group),
    )


def _eager_phases(group: Sequence[Result]) -> dict[str, float]:
    looks: dict[str, list[float]] = {}
    for name, phase in (item for result in group for item in result.phases.items()):
        looks.setdefault(name, []).append(phase.latency.p50 * (phase.speedup or 0))
    return {name: seconds for name, seen in looks.items() if (seconds := _middle(seen))}


def _phase_factor(phase: Phase, eager_seconds: float | None) -> float | None:
    """What makes its time eager's over its own speed-up. The machine need not slow all parts of a call alike."""
    look = phase.latency.p50 * (phase.speedup or 0)
    return eager_seconds / look if eager_seconds and _is_sane(look) else None


def _look(result: Result) -> float:
    """A baseline has no rounds, so eager's throughput is inferred there."""
    return eager_throughput(result) or (result.throughput or 0) / (result.speedup or 1)


def _load(result: Result) -> float:
    latency = figures.time_per_call(result)
    return latency.p50 * (result.throughput or 0) / _batches_per_call(result, latency) if latency else 0


def _batches_per_call(result: Result, latency: Latency) -> int:
    """Ranks either share one batch or have one each, and only the samples of a call tell which."""
    ranks, batch_size = result.processes or 1, result.batch_size or math.inf
    return ranks if ranks > 1 and latency.mean * (result.throughput or 0) > batch_size * math.sqrt(ranks) else 1


def _latency_factor(result: Result, throughput: float, reference: Reference) -> float:
    """As much of the throughput's correction as brings p50 into line with the other rows.

    A slow stretch lengthens every call. A burst lowers throughput too, but leaves the median call as it was.
    """
    whole = (result.throughput or 0) / throughput
    if not reference.load or not _is_sane(_load(result)):
        return 1
    return median([1, whole, whole * reference.load / _load(result)])


def _scaled(latency: Latency, factor: float) -> Latency:
    """A tail need not shrink on a faster machine, so p99 is never made better than it was measured."""
    quantiles = tuple(factor * quantile for quantile in latency.quantiles)
    p99 = max(factor, 1) * latency.p99
    return Latency(factor * latency.mean, factor * latency.p50, factor * latency.p90, p99, quantiles)


def _middle(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value and _is_sane(value)]
    return median(known) if known else None


def _bytes(values: Iterable[int | None]) -> int | None:
    middle = _middle(values)
    return round(middle) if middle else None
