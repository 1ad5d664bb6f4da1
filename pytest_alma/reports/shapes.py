"""The input shapes that a test's rows were measured on. Nothing here is escaped yet."""

from __future__ import annotations

from dataclasses import dataclass

from ..results import units
from ..search.ranking import Ranking
from ..search.rows import Row
from .columns import MISSING


@dataclass(frozen=True)
class Inputs:
    """`rows` were all measured on `shapes`. Where each shape was timed, the quickest comes first."""

    title: str
    shapes: list[str]
    rows: list[Row]

    @property
    def timed_by_shape(self) -> list[Row]:
        return [row for row in self.rows if row.shown.latency_by_shape] if len(self.shapes) > 1 else []


def inputs(ranking: Ranking) -> list[Inputs]:
    """One for the test, or one for each set of rows if they differ, as in a sweep of batch sizes."""
    groups: dict[frozenset[str], list[Row]] = {}
    for row in sorted(ranking.measured, key=lambda row: row.result.batch_size or 0):
        if any(row.result.inputs):
            groups.setdefault(frozenset(row.result.inputs), []).append(row)
    sizes = [{row.result.batch_size for row in rows} for rows in groups.values()]
    by_size = all(len(each) == 1 for each in sizes) and len(set().union(*sizes) - {None}) == len(groups)

    def title(rows: list[Row]) -> str:
        if len(groups) == 1:
            return "Input shapes"
        if by_size:
            return f"Input shapes at batch size {rows[0].result.batch_size}"
        return f"Input shapes of {', '.join(row.label for row in rows)}"

    return [Inputs(title(rows), _ordered(rows), rows) for rows in groups.values()]


def spread(shapes: list[str], most: int) -> list[str]:
    """At even steps, with the first and the last."""
    if len(shapes) <= most:
        return shapes
    return [shapes[round(step * (len(shapes) - 1) / (most - 1))] for step in range(most)]


def median(row: Row, shape: str) -> str:
    latency = row.shown.latency_by_shape.get(shape)
    return units.duration(latency.p50) if latency else MISSING


def _ordered(rows: list[Row]) -> list[str]:
    def total(shape: str) -> float:
        return sum(latency.p50 for row in rows if (latency := row.shown.latency_by_shape.get(shape)))

    return sorted(dict.fromkeys(rows[0].result.inputs), key=total)
