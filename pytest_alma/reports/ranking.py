"""The table behind every report: each test's results in order, and which of them to ship."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..results import Result, fitness, metrics
from ..results.fitness import error_budget  # noqa: F401
from ..results.metrics import Metric
from . import request_rates
from .rows import Row, rows_of
from .ties import are_tied


@dataclass(frozen=True)
class Ranking:
    test: str
    rows: tuple[Row, ...]
    best: Row | None
    ties: tuple[Row, ...]

    @property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row.rank]

    @property
    def checked_only(self) -> list[Row]:
        untimed = [row for row in self.rows if not row.rank]
        return [row for row in untimed if row.result.status == "success" or fitness.misses_metric_limit(row.result)]

    @property
    def measured(self) -> list[Row]:
        return self.timed + self.checked_only

    @property
    def contenders(self) -> list[Row]:
        """The rows that a reader has to choose among."""
        return [self.best, *self.ties] if self.best else []

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.result.status in ("failed", "error")]

    @property
    def skips(self) -> dict[str, list[Row]]:
        by_reason: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.result.status == "skipped":
                by_reason.setdefault(row.result.reason or "no reason given", []).append(row)
        return by_reason


def rankings(results: Iterable[Result]) -> list[Ranking]:
    """One for each test, ordered by id, since xdist delivers results in any order."""
    by_test: dict[str, list[Result]] = {}
    for result in results:
        by_test.setdefault(result.test or result.nodeid, []).append(result)
    return [_rank(test, by_test[test]) for test in sorted(by_test)]


def best_trade_offs(ranking: Ranking, quality: Metric = metrics.OUTPUT_ERROR) -> list[Row]:
    """The rows that no other row beats in both speed and quality."""
    found, best = [], None
    for row in ranking.timed:
        value = quality.of(row.result)
        if value is None or row.result.status != "success" or row.result.fell_back:
            continue
        if best is None or quality.is_worse(best, than=value):
            found.append(row)
            best = value
    return found


def _rank(test: str, results: Sequence[Result]) -> Ranking:
    rows = rows_of(results)
    eligible = request_rates.at_their_highest([row for row in rows if row.rank and not fitness.objection(row.result)])
    ties = tuple(row for row in eligible[1:] if are_tied(eligible[0], row))
    return Ranking(test, rows, eligible[0] if eligible else None, ties)
