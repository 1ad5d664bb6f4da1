"""A short run ends before a long queue has formed, so alone it would keep within almost any limit."""

from __future__ import annotations

from collections.abc import Mapping

from ...results import metrics, queueing
from ...results.metrics import Metric
from ...settings import Settings
from ...worker.observations import Served

_LIMITED = (metrics.P99, metrics.P99_TO_FIRST_TOKEN)


def ends(served: Served) -> dict[Metric, list[float]]:
    """For each latency that a limit can name, how far into each call it ends."""
    found = zip(_LIMITED, (served.services, served.phases.get("prompt")), strict=True)
    return {metric: seconds for metric, seconds in found if seconds}


def expected(served: Served, callers: int) -> dict[str, float]:
    """By the metric's name. Empty for a run that has enough calls to speak for itself."""
    if not served.latencies or served.calls >= queueing.calls_needed(served.load):
        return {}
    return {
        metric.name: queueing.long_run_p99(served.services, served.rate, callers, until)
        for metric, until in ends(served).items()
    }


def misses(figures: Mapping[str, float], settings: Settings) -> list[str]:
    return [
        f"{metric.label} would reach about {metric.show(value)} in a longer run, above {metric.limit}={limit:.12g}"
        for metric in _LIMITED
        if (value := figures.get(metric.name)) and (limit := getattr(settings, str(metric.limit))) and value > limit
    ]
