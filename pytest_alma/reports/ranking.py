"""The table behind every report: each test's results in order, and which of them to ship."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..results import DEFAULT_ERROR_BUDGET, Result
from .text import counted


@dataclass(frozen=True)
class Row:
    """`label` tells the row from the others of its test. Only a timed result with right outputs has a `rank`."""

    result: Result
    label: str
    rank: int | None = None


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
        return [row for row in self.rows if not row.rank and row.result.status == "success"]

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


def is_timed(result: Result) -> bool:
    return result.status in ("success", "failed") and (result.throughput or 0) > 0


def error_budget(result: Result) -> float:
    return DEFAULT_ERROR_BUDGET if result.error_budget is None else result.error_budget


def objection(result: Result) -> str | None:
    """Why a timed result cannot be recommended."""
    if result.status != "success":
        return "it failed"
    if result.fell_back:
        return "it fell back to eager"
    if result.output_error is None:
        return None if result.conversion == "EAGER" else "its outputs were not checked"
    if result.output_error > error_budget(result):
        return f"its error is above {error_budget(result):g}"
    return None


def hardware(result: Result) -> str:
    machine = result.machine
    return ", ".join(filter(None, [machine.cpu, machine.gpu])) if machine else "unknown machine"


def placement(result: Result, *, with_host: bool = True) -> str:
    """What tells two results of one item apart."""
    threads = counted(result.threads, "thread") if result.threads else None
    host = result.machine.host if result.machine and with_host else None
    return ", ".join(filter(None, [host, result.device, threads, hardware(result)]))


def best_trade_offs(ranking: Ranking) -> list[Row]:
    """The rows that no other row beats in both speed and output error."""
    found, least = [], math.inf
    for row in ranking.timed:
        error = row.result.output_error
        if error is not None and error < least and row.result.status == "success" and not row.result.fell_back:
            found.append(row)
            least = error
    return found


def _rank(test: str, results: Sequence[Result]) -> Ranking:
    ordered = sorted(results, key=lambda r: (-(r.throughput or 0) * is_timed(r), not is_timed(r), r.nodeid))
    rows = tuple(
        Row(result, label, place if is_timed(result) else None)
        for place, (result, label) in enumerate(zip(ordered, _labels(ordered), strict=True), start=1)
    )
    eligible = [row for row in rows if row.rank and not objection(row.result)]
    ties = tuple(row for row in eligible[1:] if _overlap(eligible[0].result, row.result))
    return Ranking(test, rows, eligible[0] if eligible else None, ties)


def _labels(results: Sequence[Result]) -> list[str]:
    """The conversion's name, behind the values that the test sweeps. Merged files may need the machine too."""
    sized = len({r.batch_size for r in results} - {None}) > 1
    loaded = len({r.callers for r in results} - {None}) > 1
    labels = [
        f"bs{r.batch_size}-" * (sized and r.batch_size is not None)
        + f"callers{r.callers}-" * (loaded and r.callers is not None)
        + r.conversion
        for r in results
    ]
    if len({r.nodeid for r in results}) == len(results):
        return labels
    return [f"{label} ({placement(r)})" for label, r in zip(labels, results, strict=True)]


def _overlap(faster: Result, slower: Result) -> bool:
    low = faster.throughput_interval.low if faster.throughput_interval else faster.throughput
    high = slower.throughput_interval.high if slower.throughput_interval else slower.throughput
    return low is not None and high is not None and high >= low
