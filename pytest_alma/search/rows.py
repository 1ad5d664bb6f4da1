"""One test's results as the rows of a table: in order, and with names that tell them apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..results import Result
from ..results.units import counted
from ..settings import SWEEP_LABELS
from .places import device_type, placement, threads_allowed, usual
from .references import Reference, at_common_speed, references


@dataclass(frozen=True)
class Row:
    """`result` is as measured, and `shown` is the same at the machine speed of the rows that share its `reference`.

    `label` tells the row from the others of its test. Only a timed result with right outputs has a `rank`.
    """

    result: Result
    shown: Result
    reference: Reference | None
    label: str
    rank: int | None

    @property
    def throughput(self) -> float:
        return self.shown.throughput or 0

    @property
    def is_rescaled(self) -> bool:
        return self.shown is not self.result


def is_timed(result: Result) -> bool:
    return result.status in ("success", "failed") and (result.throughput or 0) > 0


def rows_of(results: Sequence[Result]) -> tuple[Row, ...]:
    """Fastest first. Within a group, that is the order of the speed-ups."""
    rows = [
        (result, at_common_speed(result, reference), reference, label)
        for result, reference, label in zip(results, references(results), _labels(results), strict=True)
    ]
    rows.sort(key=lambda row: _order(row[1]))
    return tuple(Row(*row, place if is_timed(row[0]) else None) for place, row in enumerate(rows, start=1))


def usual_device(results: Sequence[Result]) -> str | None:
    """The kind that most rows ran on. Of equals it is not the CPU, on which a GPU test's CPU-only rows run."""
    return usual(sorted((device_type(r) for r in _measured(results)), key=lambda kind: (kind == "cpu", kind)))


def _order(shown: Result) -> tuple[float, float, str]:
    if not is_timed(shown):
        return 0, 0, shown.nodeid
    return -(shown.throughput or 0), -(shown.speedup or 0), shown.nodeid


def _measured(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if is_timed(result) or result.status == "success"]


def _value(result: Result, setting: str) -> object:
    """As the user set it."""
    if setting != "request_rate":
        return getattr(result, setting)
    if result.arrivals and result.arrivals.searched:
        return "auto"
    return f"{result.request_rate:g}" if result.request_rate else None


def _labels(results: Sequence[Result]) -> list[str]:
    """The conversion's name, behind the values that the test sweeps, and before what else sets the row apart."""
    swept = [name for name in SWEEP_LABELS if len({_value(r, name) for r in results} - {None}) > 1]
    if any((r.processes or 1) > 1 for r in results) and "processes" not in swept:
        swept.append("processes")
    threaded = len({threads_allowed(r) for r in _measured(results)} - {None}) > 1
    merged = len({r.nodeid for r in results}) < len(results)
    device = usual_device(results)

    def label(result: Result) -> str:
        parts = [f"{SWEEP_LABELS[name]}{value}" for name in swept if (value := _value(result, name)) is not None]
        place = []
        if merged:
            place.append(placement(result))
        elif _measured([result]):
            if result.device and device_type(result) != device:
                place.append(result.device)
            if threaded and (threads := threads_allowed(result)):
                place.append(counted(threads, "thread"))
        name = "-".join([*parts, result.conversion])
        return f"{name} ({', '.join(place)})" if place else name

    return list(map(label, results))
