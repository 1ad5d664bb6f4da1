"""The table of a call's parts, each with its own speed-up, and of a generation's quality."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..results import Result, figures, units
from .columns import MISSING, optional
from .rows import Row

_HEADINGS = {"prompt": "first token", "decoding": "per token"}
_QUALITY = {"agreement": figures.TOKEN_AGREEMENT, "KL": figures.KL_DIVERGENCE}
_TIMES = "By phase: the median time of each part of a call, and that part's own speed-up."
_WITHOUT_QUEUE = "No phase includes the wait in the queue."
_AGREEMENT = "Agreement: the share of next tokens that are eager's. KL: the divergence from eager's probabilities."


class Table(NamedTuple):
    """`cells` holds those of each of the `rows`."""

    title: str
    headings: list[str]
    rows: Sequence[Row]
    cells: list[list[str]]


def table(rows: Sequence[Row]) -> Table | None:
    names = list(dict.fromkeys(name for row in rows for name in row.shown.phases))
    quality = {text: one for text, one in _QUALITY.items() if any(one.of(row.result) is not None for row in rows)}
    if not (names or quality):
        return None

    def cells(result: Result) -> list[str]:
        timed = [cell for name in names for cell in _cells(result, name)]
        return [*timed, *(optional(metric.show, metric.of(result)) for metric in quality.values())]

    headings = [heading for name in names for heading in (_HEADINGS.get(name, name), "speed-up")]
    return Table("by phase" if names else "quality", [*headings, *quality], rows, [cells(row.shown) for row in rows])


def legend(results: Sequence[Result]) -> list[str]:
    said = [_TIMES] if any(result.phases for result in results) else []
    said += [_WITHOUT_QUEUE] if any(result.phases and result.arrivals for result in results) else []
    return [*said, _AGREEMENT] if any(result.token_agreement is not None for result in results) else said


def flat_values(result: Result) -> dict[str, float | None]:
    """For the flat formats."""
    found = {"token_agreement": result.token_agreement, "kl_divergence": result.kl_divergence}
    for name in ("time_to_first_token", "time_per_token"):
        latency = getattr(result, name)
        found |= {f"{name}_{part}": latency and getattr(latency, part) for part in ("p50", "p99")}
    for name in ("forward", "backward", "optimizer"):
        found[f"{name}_p50"] = result.phases[name].latency.p50 if name in result.phases else None
    for name in ("prompt", "decoding", "forward", "backward", "optimizer"):
        found[f"{name}_speedup"] = result.phases[name].speedup if name in result.phases else None
    return found


def _cells(result: Result, name: str) -> list[str]:
    if (phase := result.phases.get(name)) is None:
        return [MISSING, MISSING]
    return [units.duration(phase.latency.p50), optional(units.ratio, phase.speedup)]
