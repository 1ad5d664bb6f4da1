"""A short run ends before a long queue has formed, so alone it would keep within almost any limit."""

from __future__ import annotations

from collections.abc import Mapping

from ...results import figures, queueing
from ...results.figures import Figure
from ...settings import Settings
from ...worker.observations import Served

_LIMITED = (figures.P99, figures.P99_TO_FIRST_TOKEN)


def ends(served: Served) -> dict[Figure, list[float]]:
    """For each latency that a limit can name, how far into each call it ends."""
    found = zip(_LIMITED, (served.services, served.phases.get("prompt")), strict=True)
    return {figure: seconds for figure, seconds in found if seconds}


def expected(served: Served, callers: int) -> dict[str, float]:
    """By the figure's name. Empty for a run that has enough calls to speak for itself."""
    if not served.latencies or served.calls >= queueing.calls_needed(served.load):
        return {}
    return {
        figure.name: queueing.long_run_p99(served.services, served.rate, callers, until)
        for figure, until in ends(served).items()
    }


def misses(expected: Mapping[str, float], settings: Settings) -> list[str]:
    return [
        f"{figure.label} would reach about {figure.show(value)} in a longer run, above {figure.limit}={limit:.12g}"
        for figure in _LIMITED
        if (value := expected.get(figure.name)) and (limit := getattr(settings, str(figure.limit))) and value > limit
    ]
