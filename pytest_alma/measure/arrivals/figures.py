"""A result's figures under arriving requests, and what to say of a rate beyond capacity."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...results import Arrivals, Latency, RateRun, Result, figures, statistics, units
from ...worker.observations import Served
from ..measurement import Measurement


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
