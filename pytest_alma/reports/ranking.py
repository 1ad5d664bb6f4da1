"""The table behind every report: each test's results in order, and which of them to ship."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..results import DEFAULT_ERROR_BUDGET, Result, metrics
from ..results.metrics import Metric
from . import request_rates, task_metric, wording
from .rows import Row, rows_of
from .ties import are_tied

DEFAULT_AGREEMENT = 0.95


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
        return [row for row in untimed if row.result.status == "success" or task_metric.misses_limit(row.result)]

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


def error_budget(result: Result) -> float | None:
    """None where a limit on the user's metric decides instead, or a generation's agreement."""
    if result.metric_limit is not None or result.token_agreement is not None:
        return None
    return DEFAULT_ERROR_BUDGET if result.error_budget is None else result.error_budget


def objection(result: Result) -> str | None:
    """Why a timed result cannot be recommended."""
    if task_metric.misses_limit(result):
        return f"its metric is below {result.metric_limit:g}"
    if result.status != "success":
        return "it failed"
    if result.fell_back:
        return "it fell back to eager"
    if result.token_agreement is not None and result.metric_limit is None:
        least = DEFAULT_AGREEMENT if result.agreement_limit is None else result.agreement_limit
        return f"its token agreement is below {least:g}" if result.token_agreement < least else None
    if (budget := error_budget(result)) is None:
        return "its metric was not measured" if result.metric is None else None
    if result.output_error is None:
        return None if result.conversion == "EAGER" else "its outputs were not checked"
    if result.output_error > budget:
        return f"its error{wording.in_worst_output(result)} is above {budget:g}"
    return None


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
    eligible = request_rates.at_their_highest([row for row in rows if row.rank and not objection(row.result)])
    ties = tuple(row for row in eligible[1:] if are_tied(eligible[0], row))
    return Ranking(test, rows, eligible[0] if eligible else None, ties)
