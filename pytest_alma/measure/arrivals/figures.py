"""A result's figures under arriving requests, and what to say of a rate that is too high."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...results import Arrivals, Latency, RateRun, Result, figures, queueing, statistics, units
from ...results.figures import Figure
from ...settings import Settings
from ...worker.observations import Served
from ..measurement import Measurement

_LIMITED = (figures.P99, figures.P99_TO_FIRST_TOKEN)


def of(measurement: Measurement) -> dict[str, Any]:
    """They replace the latencies of the turns, which hold no waiting and must never stand in for these."""
    settings, traffic = measurement.job.settings, measurement.traffic
    if settings.request_rate is None:
        return {}
    fields: dict[str, Any] = {"latency": None, "latency_by_shape": {}}
    if traffic is None:
        return fields
    runs = tuple(map(_run, traffic.runs))
    return fields | {
        "latency": latency(traffic.reported),
        "request_rate": traffic.reported.rate,
        "arrivals": Arrivals(
            traffic.capacity,
            _brief(traffic.time_per_call),
            runs,
            settings.request_rate == "auto",
            settings.max_latency,
            traffic.expected,
        ),
    }


def latency(served: Served) -> Latency | None:
    return statistics.latency(served.latencies) if served.latencies else None


def overload(result: Result) -> str | None:
    """A miss with or without a limit on latency, since the test asked for a figure that does not exist."""
    if result.arrivals is None or result.request_rate is None or result.latency:
        return None
    capacity = result.request_rate / figures.load(result)
    return (
        f"{units.requests(result.request_rate)} is beyond the capacity of about {units.number(capacity)} calls/s,"
        " so the queue would grow without end. Lower request_rate, or set it to auto"
    )


def _run(served: Served) -> RateRun:
    found = latency(served)
    return RateRun(served.rate, served.calls, served.load, found and _brief(found), served.stood_still)


def _brief(found: Latency) -> Latency:
    return replace(found, quantiles=())


def ends(served: Served) -> dict[Figure, list[float]]:
    """For each latency that a limit can name, how far into each call it ends."""
    found = zip(_LIMITED, (served.services, served.phases.get("prompt")), strict=True)
    return {figure: seconds for figure, seconds in found if seconds}


def long_run(served: Served, callers: int) -> dict[str, float]:
    """By the figure's name, the 99th percentiles of a long, simulated run. Empty if this one has enough calls.

    A short run ends before a long queue has formed, so alone it would keep within almost any limit.
    """
    if not served.latencies or served.calls >= queueing.calls_needed(served.load):
        return {}
    return {
        figure.name: queueing.long_run_p99(served.services, served.rate, callers, until)
        for figure, until in ends(served).items()
    }


def long_run_misses(expected: Mapping[str, float], settings: Settings) -> list[str]:
    return [
        f"{figure.label} would reach about {figure.show(value)} in a longer run, above {figure.limit}={limit:.12g}"
        for figure in _LIMITED
        if (value := expected.get(figure.name)) and (limit := getattr(settings, str(figure.limit))) and value > limit
    ]
